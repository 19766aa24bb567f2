"""Scores as a table, as JSON and as a success plot."""

import json
import logging
from collections.abc import Mapping, Sequence
from pathlib import Path

from keepsight.evaluation.metrics import OVERLAPS, Comparison, success_curve, summarise

logger = logging.getLogger(__name__)

_HEADINGS = ("AUC", "P", "Pnorm", "AO", "SR50", "SR75", "TPR", "TNR", "MaxGM", "Wrong", "Miss")


def report(names: Sequence[str], runs: Mapping[str, Sequence[Comparison]], folder: Path) -> str:
    """Write `scores.json` and `success.png`, and give the table. The first run is the main one."""
    main, *others = runs
    each = {name: summarise([one]) for name, one in zip(names, runs[main], strict=True)}
    overall = {run: summarise(comparisons) for run, comparisons in runs.items()}
    scores = {"version": 1, "overall": overall[main], "sequences": each}
    (folder / "scores.json").write_text(json.dumps(scores, indent=1), "utf-8")
    _plot(runs, folder / "success.png")

    totals = [(f"all {len(names)}", overall[main]), *((run, overall[run]) for run in others)]
    width = max(len(name) for name in ("sequence", *each, *dict(totals)))

    def line(name: str, figures: Mapping[str, float | None]) -> str:
        cells = ("-" if figure is None else f"{figure:.3f}" for figure in figures.values())
        return name.ljust(width) + "".join(cell.rjust(6) for cell in cells)

    heading = "sequence".ljust(width) + "".join(cell.rjust(6) for cell in _HEADINGS)
    rows = [line(*row) for row in each.items()]
    return "\n".join([heading, *rows, "-" * len(heading), *(line(*row) for row in totals)])


def _plot(runs: Mapping[str, Sequence[Comparison]], path: Path) -> None:
    try:
        from matplotlib.figure import Figure
    except ImportError:
        logger.warning("no success plot was drawn: it needs `pip install matplotlib`")
        return
    figure = Figure((5.5, 4.2), layout="constrained")
    axes = figure.add_subplot(
        title="Success", xlabel="Overlap threshold", ylabel="Share of frames above it"
    )
    axes.set(xlim=(0, 1), ylim=(0, 1))
    axes.grid(alpha=0.3)
    for name, comparisons in runs.items():
        curve = success_curve(comparisons)
        label = f"[{curve.mean():.3f}] {name}".replace("$", r"\$")
        axes.plot(OVERLAPS, curve, linewidth=2, label=label)
    axes.legend(loc="lower left")
    figure.savefig(path, dpi=150)
