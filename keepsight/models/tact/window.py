"""The graphs that `auto` search adds: find the target in a window, fit its box, and learn."""

import torch
from torch import Tensor

from keepsight.models.common import online_filter
from keepsight.models.common.spec import Tensors
from keepsight.models.tact.architecture import CELL, FILTER_CHANNELS, WINDOW
from keepsight.models.tact.network import Tact


def locate(
    network: Tact,
    search: Tensor,
    pyramid: Tensor,
    kernel: Tensor,
    context_boxes: Tensor | None = None,
) -> Tensors:
    """What TACT's first stage and the online filter each make of every cell."""
    proposals = network.propose(search, pyramid, WINDOW)
    if context_boxes is None:
        context_boxes = network.context_boxes(proposals)
    return {
        "cell_log_odds": proposals.log_odds,
        "cell_boxes": proposals.boxes,
        "response": online_filter.respond(kernel, sample(network, search)).flatten(1),
        "context": network.context(proposals, context_boxes),
        "context_boxes": context_boxes,
    }


def fit(
    network: Tact, search: Tensor, context: Tensor, target: Tensor, patch: Tensor, box: Tensor
) -> Tensors:
    """A tight box from a rough one, and the log-odds that it holds the first frame's target."""
    if network.aligner is not None:
        box = network.aligner(search, patch, box[:, None]).box
    log_odds, refined = network.refine(search, target, box[:, None], context)
    return {"fitted": refined[:, 0] if network.aligner is None else box, "log_odds": log_odds}


def learn(
    network: Tact,
    query: Tensor,
    search: Tensor,
    box: Tensor,
    shares: Tensor,
    first_pyramid: Tensor,
    first_patch: Tensor,
    pyramid: Tensor,
    patch: Tensor,
    kernel: Tensor,
    samples: Tensor,
    slot: Tensor,
    boxes: Tensor,
    weights: Tensor,
) -> Tensors:
    """Take in one window, where the target is at `box`.

    The templates become a mix, by `shares` [B, 2, 3], of the first, the current and this window's.
    The window's sample replaces the one marked in `slot` [B, M], and the filter is refitted to the
    samples' `boxes` [B, M, 4] and `weights` [B, M].
    """
    pyramids = torch.stack([first_pyramid, pyramid, network.pyramid(query, box)], 1)
    patches = torch.stack([first_patch, patch, network.patch(query, box)], 1)
    packed = online_filter.replace(samples, slot, sample(network, search))
    return {
        "next_pyramid": (shares[:, :1] @ pyramids.flatten(2)).reshape(pyramid.shape),
        "next_patch": (shares[:, 1:] @ patches.flatten(2)).reshape(patch.shape),
        "next_kernel": online_filter.fit(kernel, packed, in_cells(boxes), weights),
        "next_samples": packed.to(torch.uint8),
    }


def in_cells(boxes: Tensor) -> Tensor:
    """The middles [..., 2] of boxes, on the online filter's map."""
    return (boxes[..., :2] + boxes[..., 2:] - CELL) / (2 * CELL)


def sample(network: Tact, search: Tensor) -> Tensor:
    """A search map as the online filter takes it, [B, 1, C, H, W]."""
    return online_filter.pack(network.coarse(search)[:, :FILTER_CHANNELS])[:, None]
