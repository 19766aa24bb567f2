"""Each benchmark's folders, laid out as it ships, read here and by the got10k toolkit."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
from footage import box_in, true_box, write_labels, write_pictures, write_video

from keepsight.datasets.sequences import find_sequences
from keepsight.errors import InvalidInputError

pytestmark = pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::SyntaxWarning")


def touch(folder, count, name="{:04d}.jpg", first=1):
    folder.mkdir(parents=True, exist_ok=True)
    for number in range(first, first + count):
        (folder / name.format(number)).touch()


def assert_same_as_toolkit(sequences, dataset):
    assert sorted(each.name for each in sequences) == sorted(dataset.seq_names)
    for sequence in sequences:
        files, truth = dataset[sequence.name][:2]
        assert sequence.source == list(map(Path, files))
        np.testing.assert_array_equal(sequence.truth, truth)


def absent(sequence):
    return np.flatnonzero(np.isnan(sequence.truth[:, 0])).tolist()


def test_otb(tmp_path):
    from got10k.datasets import OTB

    for name, pictures, labels in [("David", 770, 471), ("Football1", 81, 74), ("Car4", 5, 5)]:
        touch(tmp_path / name / "img", pictures)
        write_labels(tmp_path / name / "groundtruth_rect.txt", range(labels), separator="\t")
    for name, first in [("Jogging", 1), ("Human4", 247)]:
        touch(tmp_path / name / "img", 4, first=first)
        write_labels(tmp_path / name / "groundtruth_rect.2.txt", range(10, 14))
    write_labels(tmp_path / "Jogging/groundtruth_rect.1.txt", range(4))
    (tmp_path / "Human4/groundtruth_rect.1.txt").touch()

    assert_same_as_toolkit(find_sequences(tmp_path), OTB(str(tmp_path), download=False))


def test_uav123_in_full(tmp_path):
    from got10k import datasets

    tables = json.loads(Path(datasets.__file__).with_name("uav123.json").read_text())
    # Every video that is in parts, and some that are not, but only a part's first frames.
    chosen = {
        name: part for name, part in tables["UAV123"].items() if "_" in name or "bike" in name
    }
    for name, part in chosen.items():
        write_labels(tmp_path / f"anno/UAV123/{name}.txt", range(3), absent=[1], nothing="NaN")
        (tmp_path / "anno/UAV123/att").mkdir(exist_ok=True)
        (tmp_path / f"anno/UAV123/att/{name}.txt").write_text("0,1,0,0,1,0,0,0,1,1,0,0")
        touch(
            tmp_path / "data_seq/UAV123" / part["folder_name"], 3, "{:06d}.jpg", part["start_frame"]
        )
    write_labels(tmp_path / "anno/UAV20L/bike1.txt", range(2))

    sequences = find_sequences(tmp_path)
    assert {each.name for each in sequences} == set(chosen)
    for sequence in sequences:
        part = chosen[sequence.name]
        folder = tmp_path / "data_seq/UAV123" / part["folder_name"]
        assert sequence.source == [folder / f"{part['start_frame'] + n:06d}.jpg" for n in range(3)]
        assert absent(sequence) == [1]
    assert [len(each.truth) for each in find_sequences(tmp_path / "anno/UAV20L")] == [2]


def test_uav123_at_ten_frames_a_second(tmp_path):
    write_labels(tmp_path / "anno/UAV123_10fps/bird1_2.txt", range(2))
    touch(tmp_path / "data_seq/UAV123_10fps/bird1", 12, "{:06d}.jpg", 255)
    (sequence,) = find_sequences(tmp_path)
    assert [file.name for file in sequence.source] == ["000259.jpg", "000260.jpg"]


def test_lasot(tmp_path):
    for name in ("bear-2", "bear-10"):
        folder = tmp_path / "bear" / name
        touch(folder / "img", 5, "{:08d}.jpg")
        write_labels(folder / "groundtruth.txt", range(5))
        (folder / "full_occlusion.txt").write_text("0,1,0,0,0")
        (folder / "out_of_view.txt").write_text("0,0,0,1,0\n")
        (folder / "nlp.txt").write_text("a bear")
    assert [(s.name, absent(s)) for s in find_sequences(tmp_path)] == [
        ("bear-2", [1, 3]),
        ("bear-10", [1, 3]),
    ]
    assert [each.name for each in find_sequences(tmp_path, ["bear-10"])] == ["bear-10"]
    with pytest.raises(InvalidInputError, match="no sequence named bear-3"):
        find_sequences(tmp_path, ["bear-3"])


def test_got10k_passes_over_its_unlabelled_test_set(tmp_path, caplog):
    folder = tmp_path / "val/GOT-10k_Val_000001"
    touch(folder, 4, "{:08d}.jpg")
    write_labels(folder / "groundtruth.txt", range(4))
    (folder / "absence.label").write_text("0\n1\n0\n0\n")
    (folder / "cover.label").write_text("8\n0\n0\n3\n")
    touch(tmp_path / "test/GOT-10k_Test_000001", 4, "{:08d}.jpg")
    write_labels(tmp_path / "test/GOT-10k_Test_000001/groundtruth.txt", range(1))
    assert [(s.name, absent(s)) for s in find_sequences(tmp_path)] == [(folder.name, [1, 2])]
    assert "passed over 1 sequences" in caplog.text


@pytest.mark.parametrize("pictures", ["color", "."])
def test_vot(tmp_path, pictures):
    write_pictures(tmp_path / "ball" / pictures, 2, "{:08d}.jpg")
    (tmp_path / "ball/groundtruth.txt").write_text("8,20,28,20,28,36,8,36\n" + "nan," * 7 + "nan\n")
    (sequence,) = find_sequences(tmp_path)
    assert tuple(sequence.truth[0]) == box_in(next(sequence.frames())) == true_box(0)
    assert absent(sequence) == [1]


def test_linked_folders_and_repeated_names(tmp_path):
    for split in ("a", "b"):
        write_labels(tmp_path / "real" / split / "car/groundtruth.txt", range(2))
        touch(tmp_path / "real" / split / "car", 2)
    (tmp_path / "links").mkdir()
    (tmp_path / "links/mine").symlink_to(tmp_path / "real/a/car")
    assert [each.name for each in find_sequences(tmp_path / "real")] == ["a-car", "b-car"]
    assert [each.name for each in find_sequences(tmp_path / "links")] == ["mine"]


@pytest.mark.parametrize("frames", [3, 5])
@pytest.mark.parametrize("video", [True, False])
def test_frames_and_labels_must_be_as_many(tmp_path, frames, video):
    write_labels(tmp_path / "groundtruth.txt", range(4))
    write_video(tmp_path / "video.mp4", frames) if video else write_pictures(tmp_path, frames)
    with pytest.raises(InvalidInputError, match=f"{frames} frames but 4 labels"):
        list(find_sequences(tmp_path)[0].frames())


def test_pictures_are_read_without_pyav_or_grpc(tmp_path):
    write_labels(write_pictures(tmp_path, 3) / "groundtruth.txt", range(3))
    code = (
        "import sys, pathlib; sys.modules.update(av=None, grpc=None)\n"
        "from keepsight.datasets.sequences import find_sequences\n"
        "print(len(list(find_sequences(pathlib.Path(sys.argv[1]))[0].frames())))"
    )
    assert subprocess.check_output([sys.executable, "-c", code, tmp_path], text=True) == "3\n"
