"""CapsuleRRT as pure tensor functions. The target's state is an argument, never an attribute.

Boxes are `x0, y0, x1, y1` in pixels of the search area.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from keepsight.models.capsulerrt.architecture import FILTER_CHANNELS, STRIDE, WIDTH, Architecture
from keepsight.models.capsulerrt.backbone import Vgg
from keepsight.models.capsulerrt.head import Head
from keepsight.models.common import online_filter
from keepsight.models.common.aligner import PATCH_MARGIN, Aligner, grow
from keepsight.models.common.layers import Projection
from keepsight.models.common.model import Model
from keepsight.models.common.sizes import PATCH
from keepsight.models.common.stored import load_tensors


class CapsuleRrt(nn.Module):
    """Relationships-aware regression tracking via capsules (Ma and Wu, CVPR 2021)."""

    def __init__(self, architecture: Architecture) -> None:
        super().__init__()
        self.architecture = architecture
        self.vgg = Vgg()
        # Steps between conv5's cells would pull the response towards them.
        self.fusion = Projection([512, 512], WIDTH, "bilinear")
        self.aligner = Aligner(WIDTH)
        self.head = Head(architecture) if architecture.has("s-caps") else None
        self.eval()

    @property
    def learned(self) -> nn.Module:
        """What a weights file holds: all but the VGG."""
        return nn.ModuleDict({name: part for name, part in self.named_children() if name != "vgg"})

    def patch(self, features: Tensor, box: Tensor) -> Tensor:
        """The target in `box` [B, 4] with a little of its surroundings, for the aligner."""
        boxes = grow(box, PATCH_MARGIN)[:, None]
        return self.aligner.roi_align(features, boxes, PATCH, STRIDE)[:, 0]


def load_network(model: Model) -> CapsuleRrt:
    """The network with the model's weights, on the hub's VGG-16."""
    network = CapsuleRrt(Architecture.up_to(model.manifest.parts)).requires_grad_(False)
    load_tensors(network.learned, model.weights, model.name)
    network.vgg.load_imagenet()
    return network


def sample(features: Tensor) -> Tensor:
    """A fused map as the online filter takes it, [B, 1, C, H, W]."""
    return online_filter.pack(features[:, :FILTER_CHANNELS])[:, None]


def in_cells(boxes: Tensor) -> Tensor:
    """The middles [..., 2] of boxes, on the feature map."""
    return (boxes[..., :2] + boxes[..., 2:] - STRIDE) / (2 * STRIDE)


def on_target(box: Tensor, like: Tensor) -> Tensor:
    """Weights [B, 1, H, W] that fall away from the middle of `box`, on the map `like`."""
    return online_filter.gaussian(in_cells(box)[:, None], like, 1.5)


def enlarged(filtered: Tensor) -> Tensor:
    """The filter's response [B, 1, H, W] at every pixel, with its peak between cells."""
    side = filtered.shape[-1]
    cells = torch.arange(side, device=filtered.device, dtype=filtered.dtype)
    pixels = torch.arange(side * STRIDE, device=filtered.device, dtype=filtered.dtype)
    spread = (-2 * (((pixels + 0.5) / STRIDE - 0.5)[:, None] - cells).square()).softmax(1)
    return spread @ filtered[:, 0] @ spread.T


def clip_frame(image: Tensor) -> Tensor:
    """Search areas, uint8 [B, H, W, 3], as frames [B, 3, H/2, W/2] of T-Caps' buffer."""
    return (F.avg_pool2d(image.float().permute(0, 3, 1, 2), 2) + 0.625).floor()
