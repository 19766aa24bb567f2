"""One target through a `Tracker`, with no server round it."""

import numpy as np

from keepsight.boxes import Box, overlap
from keepsight.tracking.base import Job


def start(tracker, frame, box, search="auto"):
    return tracker.step([Job(tracker.prepare(frame), search, open=[Box(*box)])])[0][0].state


def follow(tracker, state, frames, search="auto", gap=1.0):
    sightings = []
    for frame in frames:
        [[sighting]] = tracker.step([Job(tracker.prepare(frame), search, [state], gap=gap)])
        sightings.append(sighting)
        state = sighting.state
    return sightings


def overlaps(sightings, truth):
    return overlap(np.array([each.box or [np.nan] * 4 for each in sightings]), np.array(truth))


def answers(sightings):
    return [each[1:] for each in sightings]
