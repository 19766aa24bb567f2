"""How TACT is trained."""

from pathlib import Path

import torch
from torch import Tensor

from keepsight.export.quantise import Ranges
from keepsight.models.stored import save_network
from keepsight.models.tact.architecture import ARCHITECTURES
from keepsight.models.tact.checkpoints import load_network
from keepsight.models.tact.network import Tact
from keepsight.models.weights import Calibration, Manifest
from keepsight.training.course import Course
from keepsight.training.optimiser import make_optimisers
from keepsight.training.recipe import Recipe
from keepsight.training.replay import Pairs
from keepsight.training.scenes import STAGES, SceneMaker
from keepsight.training.tact.losses import measure
from keepsight.training.tact.start import start_as_matched_filter

_CONTEXT_FROM = 0.75
"""The share of the run that passes before the context module joins: the paper's first phase."""


class TactCourse(Course):
    """Everything but the trunk learns, in one phase."""

    stages, scene_maker = STAGES, SceneMaker
    network: Tact

    def __init__(self, recipe: Recipe, *, resumed: bool) -> None:
        super().__init__(recipe)
        architecture = ARCHITECTURES[recipe.model]
        if recipe.weights and not resumed:
            network = load_network(architecture, recipe.weights)
        else:
            network = Tact(architecture, pretrained=not resumed)
        self.network = self.checkpointed = network.to(recipe.device)
        self.backbone = network.backbone
        network.requires_grad_(True).backbone.requires_grad_(False)
        for layer in (network.backbone.layer3, network.backbone.layer4):
            layer.requires_grad_(True)
        self.optimisers = make_optimisers(network, recipe.rate)

    def trunk(self, image: Tensor) -> list[Tensor]:
        """See `Course.trunk`."""
        return self.network.backbone.trunk(image)

    def initialise(self, levels: list[Tensor]) -> None:
        """See `Course.initialise`."""
        start_as_matched_filter(self.network, levels)

    def measure(self, pairs: Pairs, step: int, generator: torch.Generator) -> dict[str, Tensor]:
        """See `Course.measure`."""
        # Weights that are being fine-tuned have their context module already.
        with_context = bool(self.recipe.weights) or step >= _CONTEXT_FROM * self.recipe.steps
        return measure(self.network, pairs, with_context=with_context, generator=generator)

    def write(self, path: Path, ranges: Ranges | None) -> None:
        """See `Course.write`."""
        manifest = Manifest(
            model=self.recipe.model,
            lost_below=0.4,
            calibration=Calibration(),
            ranges=ranges,
            notice=self.recipe.notice,
        )
        save_network(self.network, path, manifest)
