"""CapsuleRRT's losses: on the filter's response, on the decoder's, and for distillation."""

from typing import NamedTuple

import torch
from torch import Tensor

from keepsight.models.capsulerrt.architecture import CELLS, FILTER_CHANNELS, FILTER_TAPS, STRIDE
from keepsight.models.capsulerrt.compression import misalignment
from keepsight.models.capsulerrt.head import Head
from keepsight.models.capsulerrt.network import CapsuleRrt, enlarged, in_cells, on_target, sample
from keepsight.models.capsulerrt.routing import Capsules
from keepsight.models.common import online_filter
from keepsight.models.common.ops import overlap
from keepsight.training.box_losses import alignment_losses, jitter, weighted_mean
from keepsight.training.replay import Pairs

_LABEL_WIDTH = 0.1
_TILE, _PRIOR_TILE = 10, 6
"""Routing is the same at every place, so it learns on tiles with sides of this many cells."""
_AROUND_TARGET_SHARE = 0.6


class Filtered(NamedTuple):
    """Pairs' fused maps, and a filter's responses to them, when it is fitted to the query."""

    query: Tensor
    search: Tensor
    on_query: Tensor
    on_search: Tensor


class Decoded(NamedTuple):
    """What a head makes of a tile of each search area."""

    layers: list[Capsules]
    response: Tensor


def shrinkage(response: Tensor, label: Tensor) -> Tensor:
    """The shrinkage loss (Lu et al., 2018) at each pixel: easy ones count for next to nothing."""
    error = (response - label).abs()
    return label.exp() * error.square() * (10 * (error - 0.2)).sigmoid()


def filter_pairs(
    network: CapsuleRrt, pairs: Pairs, practised: torch.Generator | None = None
) -> Filtered:
    """Gradients pass through the fit, so the features learn to suit the filter.

    A served filter has also learned recent frames, and so peaks twice as high on its target. With
    `practised`, some filters take a share of one fitted to the search area, near the target.
    Without that, capsules learn to take any weak peak for the target.
    """
    query, search = (network.fusion(levels[:2]) for levels in (pairs.query, pairs.search))
    blank, whole = query.new_zeros(len(query), FILTER_TAPS, FILTER_CHANNELS), query.new_ones(1, 1)
    kernel = online_filter.fit(blank, sample(query), in_cells(pairs.query_box)[:, None], whole)
    on_query = online_filter.respond(kernel, sample(query))
    if practised:
        share = (0.65 * torch.rand(len(query), 1, 1, generator=practised) - 0.1).relu()
        share = share.to(query.device) * (pairs.box[:, 2, None, None] > 0)
        near = jitter(pairs.box, torch.tensor([0.06]), pairs.canvas, practised)
        recent = online_filter.fit(blank, sample(search), in_cells(near), whole)
        kernel = (1 - share / 2) * kernel + share * recent
    return Filtered(query, search, on_query, online_filter.respond(kernel, sample(search)))


def feature_losses(
    network: CapsuleRrt, pairs: Pairs, generator: torch.Generator
) -> dict[str, Tensor]:
    """For the fusion and the aligner."""
    found = filter_pairs(network, pairs)
    patch = network.patch(found.query, pairs.query_box)
    return {
        **response_losses(enlarged(found.on_search), pairs.box),
        **alignment_losses(network.aligner, found.search, patch, pairs, generator),
    }


def choose_tiles(pairs: Pairs, found: Filtered, generator: torch.Generator) -> Tensor:
    """The first cell [B, 2] of a tile of each search area: round the target or a distractor."""
    count, device = len(pairs.box), pairs.box.device
    distractors = found.on_search * (on_target(pairs.box, found.on_search) < 0.01)
    best = distractors.flatten(1).argmax(1)
    chance, offset = torch.rand(count, 3, generator=generator).to(device).split([1, 2], 1)
    is_target = (pairs.box[:, 2:3] > 0) & (chance < _AROUND_TARGET_SHARE)
    distractor = torch.stack([best % CELLS, best // CELLS], 1)
    return _tiles_round(
        torch.where(is_target, in_cells(pairs.box), distractor) + 4 * (offset - 0.5), _TILE
    )


def decode_tiles(head: Head, pairs: Pairs, found: Filtered, tiles: Tensor) -> Decoded:
    """Run the head as the tracker does, on the tiles alone."""
    prior = None
    if head.architecture.has("prior"):
        with torch.no_grad():
            alone = pairs.query[2][:, -3:].repeat(1, 8, 1, 1)
            first = head.primary(found.query, found.on_query, alone)
            own = _tiles_round(in_cells(pairs.query_box), _PRIOR_TILE)
            routed = head.route(Capsules(*(_cut(each, own, _PRIOR_TILE) for each in first)), None)
            prior = head.summarise(
                routed, _cut(on_target(pairs.query_box, found.query), own, _PRIOR_TILE)
            )
    whole = head.primary(found.search, found.on_search, pairs.search[2])
    primary = Capsules(*(_cut(each, tiles) for each in whole))
    routed = head.route(primary, prior)
    correction = head.decoder(routed[-1], _cut(found.on_search, tiles))
    return Decoded(
        [primary, *routed],
        _cut(enlarged(found.on_search), STRIDE * tiles, STRIDE * _TILE) + correction,
    )


def response_losses(
    response: Tensor, box: Tensor, tiles: Tensor | None = None
) -> dict[str, Tensor]:
    """How far responses [B, H, W] are from a Gaussian on each `box`, which is 0 if absent."""
    present = box[:, 2] > 0
    if tiles is not None:
        box = box - STRIDE * tiles.repeat(1, 2)
    middle, size = (box[:, :2] + box[:, 2:]) / 2, box[:, 2:] - box[:, :2]
    width = _LABEL_WIDTH * size.prod(1).sqrt().clamp(min=32)[:, None, None, None]
    label = online_filter.gaussian(middle[:, None] - 0.5, response, width)[:, 0]
    label = (label * present[:, None, None]).flatten(1)
    in_view = label.amax(1) > 0.9
    # The shrinkage loss is nearly blind to a peak that is a few pixels off.
    sharpened = (12 * response).flatten(1).log_softmax(1)
    wanted = label**4 / (label**4).sum(1, keepdim=True).clamp(min=1e-6)
    best = sharpened.argmax(1)
    peak = torch.stack([best % response.shape[2], best // response.shape[2]], 1) + 0.5
    return {
        "shrinkage": shrinkage(response.flatten(1), label).sum(1).mean() / 60,
        "peak": 0.3 * weighted_mean(-(wanted * sharpened).sum(1), in_view),
        "peak_iou": weighted_mean(overlap(box + (peak - middle).repeat(1, 2), box), in_view),
    }


def distillation_losses(short: Decoded, wide: Decoded) -> dict[str, Tensor]:
    """Equation 6's two alignment terms."""
    layers = map(misalignment, short.layers, wide.layers)
    return {
        "align_capsules": torch.stack([*layers]).mean(),
        "align_decoder": (short.response - wide.response).square().sum((1, 2)).mean() / 60,
    }


def _tiles_round(cells: Tensor, side: int) -> Tensor:
    # Even, so that capsule pooling joins the same cells as on the whole map.
    return (2 * ((cells - (side - 1) / 2) / 2).round()).clamp(0, CELLS - side).long()


def _cut(maps: Tensor, tiles: Tensor, side: int = _TILE) -> Tensor:
    rows = zip(maps, tiles.tolist(), strict=True)
    return torch.stack([each[..., y : y + side, x : x + side] for each, (x, y) in rows])
