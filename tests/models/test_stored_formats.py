"""Users keep weights files and states. If one of these fails, raise the format and migrate."""

import zlib

import pytest

from keepsight.models.capsulerrt.architecture import Architecture
from keepsight.models.capsulerrt.network import CapsuleRrt
from keepsight.models.common import weights
from keepsight.models.common.stored import save_network
from keepsight.models.tact.architecture import ARCHITECTURES
from keepsight.models.tact.network import Tact
from keepsight.trackers import states
from keepsight.trackers.capsulerrt import follower, tracker
from keepsight.trackers.tact.coasting import Anchor
from keepsight.trackers.tact.layouts import layouts
from keepsight.trackers.tact.look_alike import LookAlike
from keepsight.trackers.tact.track import Track


@pytest.mark.parametrize(
    ("name", "checksum"),
    [
        ("tact", 384365862),
        ("tact-18", 360015092),
        ("tact-50", 3628885680),
        ("capsulerrt", 1663797096),
    ],
)
def test_a_weights_file_holds_the_tensors_of_its_format(tmp_path, name, checksum):
    manifest = weights.Manifest(model=name, lost_below=0)
    is_tact = name in ARCHITECTURES
    network = Tact(ARCHITECTURES[name]) if is_tact else CapsuleRrt(Architecture()).learned
    save_network(network, tmp_path / "weights", manifest)
    shapes = sorted((key, a.shape) for key, a in weights.read_tensors(tmp_path / "weights").items())
    assert (weights.FORMAT, zlib.crc32(repr(shapes).encode())) == (1, checksum)


def test_a_state_holds_the_arrays_of_its_format():
    full, auto = (
        {name: (kind.__name__, *shape) for name, (kind, shape) in layout.items()}
        for layout in layouts(ARCHITECTURES["tact"])
    )
    pyramid, target, patch = (("float32", 128, *rest) for rest in ([115], [5, 5], [8, 8]))
    assert states.FORMAT == 2
    assert full == {"pyramid": pyramid, "target": target}
    assert auto == {
        **dict.fromkeys(["pyramid", "first_pyramid", "frame_pyramid"], pyramid),
        **dict.fromkeys(["target", "frame_target"], target),
        **dict.fromkeys(["patch", "first_patch"], patch),
        "kernel": ("float32", 25, 128),
        "samples": ("uint8", 20, 128, 12, 12),
        "boxes": ("float32", 20, 4),
        "track": ("float64", 11),
        "look_alike": ("float64", 3),
        "glimpse": ("float32", 44, 44),
        "anchor": ("float64", 7),
    }
    assert " ".join(Track._fields + LookAlike._fields + Anchor._fields) == (
        "x y width height first_aspect belief doubted until_search until_lesson lessons "
        "usual_log_odds x y confidence x y width height evidence target_log_odds frames_left"
    )


def test_a_capsulerrt_state_holds_the_arrays_of_its_format():
    layout = tracker.layout(Architecture())
    assert {name: (kind.__name__, *shape) for name, (kind, shape) in layout.items()} == {
        "clip": ("uint8", 24, 96, 96),
        "prior": ("float32", 34, 8),
        **dict.fromkeys(["patch", "first_patch"], ("float32", 128, 8, 8)),
        "kernel": ("float32", 81, 64),
        "samples": ("uint8", 18, 64, 24, 24),
        "boxes": ("float32", 18, 4),
        "track": ("float64", 8),
    }
    assert " ".join(follower.Track._fields) == "x y width height first_aspect frames doubted kept"
