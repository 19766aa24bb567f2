"""TACT as research code runs it: eager fp32 PyTorch, with torchvision's RoIAlign and NMS."""

import torch
from torch import Tensor, nn
from torchvision import ops


def use_torchvision_ops(network: nn.Module) -> None:
    """Make one network call torchvision's kernels, which cannot be exported."""
    for module in network.modules():
        if hasattr(module, "roi_align"):
            vars(module).update(roi_align=roi_align, suppress=suppress)


def roi_align(features: Tensor, boxes: Tensor, size: int, stride: int) -> Tensor:
    """`models.ops.roi_align`, by torchvision."""
    pooled: Tensor = ops.roi_align(features, list(boxes), size, 1 / stride)
    return pooled.reshape(*boxes.shape[:2], *pooled.shape[1:])


def suppress(boxes: Tensor, scores: Tensor, threshold: float, keep: int) -> Tensor:
    """`models.ops.suppress`, by torchvision."""
    rank = torch.arange(keep, device=boxes.device)
    kept = (ops.nms(*row, threshold) for row in zip(boxes, scores, strict=True))
    return torch.stack([indices[rank.clamp(max=len(indices) - 1)] for indices in kept])
