"""`keepsight calibrate`."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import track

from keepsight.cli.options import (
    DeviceOption,
    LostBelowOption,
    ModelOption,
    RuntimeOption,
    WeightsOption,
    settings_from,
)
from keepsight.errors import WeightsError


def calibrate(
    videos: Annotated[
        Path, typer.Argument(help="Labelled sequences, in any layout that `eval` reads.")
    ],
    out: Annotated[Path, typer.Option(help="The weights file to write.", dir_okay=False)],
    model: ModelOption = None,
    weights: WeightsOption = None,
    runtime: RuntimeOption = None,
    device: DeviceOption = None,
    lost_below: LostBelowOption = None,
) -> None:
    """Fit TACT's auto search score to your footage, by making its targets vanish and return."""
    settings = settings_from(
        model=model, weights=weights, runtime=runtime, device=device, lost_below=lost_below
    )
    import numpy as np

    from keepsight.datasets.sequences import find_sequences
    from keepsight.models.common.weights import read_tensors, write_weights
    from keepsight.models.loading import load_tracker
    from keepsight.models.registry import find_model
    from keepsight.training import score

    found = find_model(settings.model[0], settings.weights)
    if (before := found.manifest.calibration) is None:
        raise WeightsError(
            f"{found.weights} is not a TACT model from `keepsight train`, and keeps its own score"
        )
    sequences = find_sequences(videos)
    plain = replace(found, manifest=found.manifest.model_copy(update={"calibration": score.PLAIN}))
    tracker = load_tracker(plain, settings.model_copy(update={"lost_below": None}))
    observed = score.observe(tracker, sequences)
    rows = np.concatenate(list(track(observed, "tracking", len(sequences))))
    fitted = score.fit(
        rows, before.lost_below if settings.lost_below is None else settings.lost_below
    )
    earlier = *found.manifest.earlier_files, found.digest
    manifest = found.manifest.model_copy(update={"calibration": fitted, "earlier_files": earlier})
    write_weights(out, read_tensors(found.weights), manifest)
    typer.echo(f"Calibrated on {len(rows)} frames. Use the result with: --weights {out}")
