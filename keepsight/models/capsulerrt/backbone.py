"""VGG-16's conv4 and conv5, frozen."""

import logging
from typing import Any

import timm
import torch
from safetensors import safe_open
from torch import Tensor, nn

from keepsight.errors import WeightsError
from keepsight.models.capsulerrt.architecture import VGG
from keepsight.models.common.layers import Standardise

log = logging.getLogger(__name__)

_CONV4_END = 23


class Vgg(nn.Module):
    """RGB uint8 [B, H, W, 3] to conv5_3's and conv4_3's maps."""

    def __init__(self) -> None:
        super().__init__()
        self.standardise = Standardise()
        with torch.device("meta"):  # Its classifier, which is dropped, would take 500 MB.
            whole: Any = timm.create_model("vgg16")
        self.features = whole.features[:-1].to_empty(device="cpu").requires_grad_(False)

    def load_imagenet(self) -> None:
        """Take the hub's weights, which are downloaded on first use."""
        log.info("reading %s; its first use downloads 553 MB", VGG.repository)
        try:
            path = VGG.download()
        except Exception as error:
            # The hub's client lets through whatever its HTTP library raises.
            raise WeightsError(
                f"capsulerrt needs {VGG.repository} from the Hugging Face hub, which failed: "
                f"{error} For an offline host, see `keepsight fetch --model capsulerrt`"
            ) from error
        with safe_open(path, "pt") as file:
            self.load_state_dict({name: file.get_tensor(name) for name in self.state_dict()})

    def forward(self, image: Tensor) -> list[Tensor]:
        maps = self.standardise(image)
        for number, layer in enumerate(self.features):
            if number == _CONV4_END:
                conv4 = maps
            maps = layer(maps)
        return [maps, conv4]
