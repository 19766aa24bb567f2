"""CapsuleRRT cut into graphs: once per search area, once per target, and to learn online."""

from functools import cache, partial

import torch
from torch import Tensor
from torch.nn import functional as F

from keepsight.models.capsulerrt.architecture import (
    AREA,
    CLIP,
    FILTER_CHANNELS,
    FILTER_SAMPLES,
    FILTER_TAPS,
    VIEWS,
)
from keepsight.models.capsulerrt.network import (
    CapsuleRrt,
    clip_frame,
    enlarged,
    in_cells,
    on_target,
    sample,
)
from keepsight.models.common import examples, online_filter
from keepsight.models.common.spec import ExportSpec, Graph, Tensors


def extract(network: CapsuleRrt, image: Tensor) -> Tensors:
    """The fused map of a search area, and the area as a frame of T-Caps' buffer."""
    return {"features": network.fusion(network.vgg(image)), "frame": clip_frame(image)}


def augment(_: CapsuleRrt, image: Tensor) -> Tensors:
    """The first search area in each of `VIEWS`."""
    pixels = image.float().permute(0, 3, 1, 2)
    steps = (torch.arange(AREA[0], device=image.device) + 0.5) * 2 / AREA[0] - 1
    y, x = torch.meshgrid(steps, steps, indexing="ij")
    views = {}
    for number, ((a, b), (c, d)) in enumerate(VIEWS):
        source = torch.stack([d * x - b * y, a * y - c * x], -1) / (a * d - b * c)
        grid = source.expand(len(image), -1, -1, -1)
        drawn = F.grid_sample(pixels, grid, padding_mode="border", align_corners=False)
        views[f"view{number}"] = drawn.permute(0, 2, 3, 1).round().to(torch.uint8)
    return views


def remember(_: CapsuleRrt, features: Tensor, samples: Tensor, slot: Tensor) -> Tensors:
    """Keep a search area for the next update, in place of the one marked in `slot` [B, M]."""
    return {"next_samples": online_filter.replace(samples, slot, sample(features)).to(torch.uint8)}


def adapt(
    _: CapsuleRrt, kernel: Tensor, samples: Tensor, boxes: Tensor, weights: Tensor
) -> Tensors:
    """Refit the target's own filter to the kept areas, which have it at `boxes` [B, M, 4]."""
    return {"next_kernel": online_filter.fit(kernel, samples, in_cells(boxes), weights)}


def enrol(
    network: CapsuleRrt,
    features: Tensor,
    box: Tensor,
    frame: Tensor | None = None,
    kernel: Tensor | None = None,
) -> Tensors:
    """What else a target keeps of its first frame, once its filter has been fitted."""
    known = {"patch": network.patch(features, box)}
    if frame is not None:
        clip = frame.repeat(1, CLIP[0] // 3, 1, 1)
        known["clip"] = clip.to(torch.uint8)
        if kernel is not None and (head := network.head):
            filtered = online_filter.respond(kernel, sample(features))
            routed = head.route(head.primary(features, filtered, clip), None)
            known["prior"] = head.summarise(routed, on_target(box, features))
    return known


def locate(
    network: CapsuleRrt,
    features: Tensor,
    kernel: Tensor,
    frame: Tensor | None = None,
    clip: Tensor | None = None,
    prior: Tensor | None = None,
) -> Tensors:
    """The response at every pixel of a search area, and T-Caps' buffer with that area in it."""
    filtered = online_filter.respond(kernel, sample(features))
    found = {"response": enlarged(filtered)}
    if frame is not None and clip is not None:
        clip = torch.cat([clip.float()[:, 3:], frame], 1)
        found["next_clip"] = clip.to(torch.uint8)
    if head := network.head:
        regression = head.route(head.primary(features, filtered, clip), prior)[-1]
        found["response"] = found["response"] + head.decoder(regression, filtered)
    return found


def measure(
    network: CapsuleRrt, features: Tensor, first_patch: Tensor, patch: Tensor, box: Tensor
) -> Tensors:
    """The target's box near the rough `box`, and its patch with a little of how it looks there."""
    fitted = network.aligner(features, patch, box[:, None]).box
    blended = 0.18 * first_patch + 0.7 * patch + 0.12 * network.patch(features, fitted)
    return {"fitted": fitted, "next_patch": blended}


def spec(network: CapsuleRrt) -> ExportSpec:
    """The graphs that serve `network`."""
    graph = partial(Graph.of, known=cache(partial(_probe, network)))
    memory = network.architecture.memory
    graphs = {
        "extract": graph(extract, low_precision=True),
        "augment": graph(augment),
        "remember": graph(remember),
        "adapt": graph(adapt),
        "enrol": graph(enrol, also=("frame", "kernel")[: len(memory)]),
        "locate": graph(locate, also=("frame", *memory) if memory else ()),
        "measure": graph(measure),
    }
    return ExportSpec(network, graphs, network.vgg)


@torch.no_grad()
def _probe(network: CapsuleRrt) -> Tensors:
    """Every input that a graph takes, as a real run would give it."""
    image, box = examples.pictures(AREA)
    seen = extract(network, image)
    first = torch.eye(FILTER_SAMPLES)[:1].repeat(len(box), 1)
    kept = {
        "samples": sample(seen["features"]).repeat(1, FILTER_SAMPLES, 1, 1, 1).to(torch.uint8),
        "boxes": box[:, None].repeat(1, FILTER_SAMPLES, 1),
        "weights": first,
    }
    blank = torch.zeros(len(box), FILTER_TAPS, FILTER_CHANNELS)
    kernel = adapt(network, blank, **kept)["next_kernel"]
    guided = kernel if network.architecture.has("prior") else None
    known = {**seen, **kept, **enrol(network, box=box, kernel=guided, **seen)}
    known |= {"image": image, "box": box, "kernel": kernel, "slot": first.roll(1, 1)}
    # With the target marked in a second area too, the filter has something left to learn.
    known["weights"] = (first + known["slot"]) / 2
    known["samples"][:, 1] = known["samples"][:, 1].roll(1, 0)
    # Another row's, so that mixing up two inputs shows.
    return known | {"first_patch": known["patch"].roll(1, 0), "clip": known["clip"].roll(1, 0)}
