"""Sizes that both trackers' states depend on. Imports no torch."""

PATCH = 8
"""Side of the target's patch that the aligner matches."""

HISTOGRAM = (75, 3)
"""The bins of a target's colours, and the parts that each has its own."""
