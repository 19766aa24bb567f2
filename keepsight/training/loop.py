"""The training run: schedule, validation, checkpoints and the weights that it leaves."""

import logging
import time
from collections import defaultdict
from collections.abc import Callable
from pathlib import Path

import cv2
import numpy as np
import torch

from keepsight.errors import InvalidInputError
from keepsight.export.quantise import Ranges, calibrate
from keepsight.models.tact.architecture import ARCHITECTURES
from keepsight.training.capsulerrt.course import CapsuleCourse
from keepsight.training.course import Course, total
from keepsight.training.data import Corpus
from keepsight.training.feed import Feed
from keepsight.training.recipe import Recipe
from keepsight.training.replay import Pairs
from keepsight.training.tact.course import TactCourse
from keepsight.training.trunk import FrozenTrunk

log = logging.getLogger(__name__)

_CHECKPOINT_FORMAT = 1


class Run:
    """A training run, new or picked up from `recipe.out`."""

    def __init__(self, recipe: Recipe, training: Corpus, validation: Corpus) -> None:
        self._recipe = recipe
        self._checkpoint = recipe.out / "checkpoint.pt"
        recipe.out.mkdir(parents=True, exist_ok=True)
        torch.manual_seed(recipe.seed)
        cv2.setNumThreads(1)
        saved = torch.load(self._checkpoint, "cpu") if self._checkpoint.exists() else None
        if saved and (saved["format"], saved["model"]) != (_CHECKPOINT_FORMAT, recipe.model):
            raise InvalidInputError(f"{recipe.out} holds a run of {saved['model']}; change --out")
        course: Course = (
            TactCourse(recipe, resumed=bool(saved))
            if recipe.model in ARCHITECTURES
            else CapsuleCourse(recipe)
        )
        self.course, self._feed = course, Feed(course, training, recipe.seed)
        self.step: int = saved["step"] if saved else 0
        if saved:
            if saved["network"].keys() != course.checkpointed.state_dict().keys():
                raise InvalidInputError(f"{recipe.out} holds a run with other parts; change --out")
            course.checkpointed.load_state_dict(saved["network"])
            for optimiser, state in zip(course.optimisers, saved["optimisers"], strict=True):
                optimiser.load_state_dict(state)
        elif not recipe.weights:
            with torch.no_grad():
                course.initialise(course.backbone(torch.cat(self._feed.views(24, stage=0))))
        self._trunk = FrozenTrunk(course.network, course.trunk, self._calibrate())
        scenes = recipe.validation_scenes if validation.stills or validation.videos else 0
        self._validation = Feed(course, validation, seed=0).fixed_batches(self._trunk, scenes)

    def train(self, on_step: Callable[[int], None] = lambda _: None) -> Path:
        """Run to the last step, and return the weights file."""
        recipe = self._recipe
        batches, saved_at = self._feed.batches(self._trunk, self.step), time.monotonic()
        while self.step < recipe.steps:
            self._learn(next(batches))
            self.step += 1
            on_step(self.step)
            if self._validation and (
                self.step % recipe.validate_every == 0 or self.step == recipe.steps
            ):
                figures = "  ".join(
                    f"{name} {value:.3f}" for name, value in self.validate().items()
                )
                log.info("step %d of %d, held-out pairs: %s", self.step, recipe.steps, figures)
            if time.monotonic() - saved_at > recipe.save_every_s:
                self.save()
                saved_at = time.monotonic()
        return self.save()

    @torch.no_grad()
    def validate(self) -> dict[str, float]:
        """The mean losses and overlaps on held-out scenes."""
        seen, last_step = defaultdict(list), max(0, self.step - 1)
        for pairs in self._validation:
            measured = self.course.measure(pairs, last_step, torch.Generator().manual_seed(0))
            for name, value in measured.items():
                seen[name].append(value.item())
        return {name: float(np.mean(values)) for name, values in seen.items()}

    def save(self) -> Path:
        """Write the checkpoint and weights that can be served, and return the latter's path."""
        recipe = self._recipe
        state = {
            "format": _CHECKPOINT_FORMAT,
            "model": recipe.model,
            "step": self.step,
            "network": self.course.checkpointed.state_dict(),
            "optimisers": [optimiser.state_dict() for optimiser in self.course.optimisers],
        }
        torch.save(state, partial := self._checkpoint.with_suffix(".partial"))
        partial.replace(self._checkpoint)
        path = recipe.out / f"{recipe.model}.safetensors"
        self.course.write(path, self._calibrate() if self.step >= recipe.steps else None)
        return path

    def _learn(self, pairs: Pairs) -> None:
        course, phase = self.course, self.course.phase(self.step)
        # A short warm-up, then a straight line down to zero.
        done = self.step - phase.start
        share = min((done + 1) / 100, 1, 1.25 * (1 - done / len(phase)))
        course.prepare(pairs, self.step)
        total(course.measure(pairs, self.step, torch.Generator().manual_seed(self.step))).backward()
        torch.nn.utils.clip_grad_norm_(course.checkpointed.parameters(), 5, error_if_nonfinite=True)
        for optimiser in course.optimisers:
            for group in optimiser.param_groups:
                group["lr"] = share * group["peak"]
            optimiser.step()
            optimiser.zero_grad()

    def _calibrate(self) -> Ranges:
        course = self.course
        views = self._feed.views(12, stage=len(course.stages) // 2)
        return calibrate(course.network, course.backbone, views)
