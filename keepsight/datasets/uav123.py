"""UAV123's layout: `anno/<set>/<name>.txt`, with the frames under `data_seq/`."""

from pathlib import Path

from keepsight.errors import InvalidInputError
from keepsight.media.folders import list_pictures

# `car1_2` is the second part of the video `car1`. These are the frames, from 1 and at 30 frames/s,
# where the parts after the first begin.
_LATER_STARTS = {
    "bird1": (775, 1573),
    "car1": (751, 1627),
    "car6": (487, 1807, 2953, 3925),
    "car8": (1357,),
    "car16": (415,),
    "group1": (1333, 2515, 3925),
    "group2": (907, 1771),
    "group3": (1567, 2827, 4369),
    "person2": (1189,),
    "person4": (1501,),
    "person5": (877,),
    "person7": (1249,),
    "person8": (1075,),
    "person12": (601,),
    "person14": (847, 1813),
    "person17": (1501,),
    "person19": (1243, 2791),
    "truck4": (577,),
    "uav1": (1555, 2473),
}


def label_files(folder: Path) -> list[Path]:
    """The labels, if this is the data set's root or one of its sets, such as `anno/UAV20L`."""
    for labels in (folder, folder / "anno/UAV123", folder / "anno/UAV123_10fps"):
        fits = labels.parent.name == "anno" and (labels.parents[1] / "data_seq").is_dir()
        if fits and (files := sorted(labels.glob("[!.]*.txt"))):
            return files
    return []


def frames_from_start(labels: Path) -> list[Path]:
    """The frames from a sequence's first to the end of its video, which may be past its last."""
    slow = labels.parent.name.endswith("10fps")
    videos = labels.parents[2] / "data_seq" / ("UAV123_10fps" if slow else "UAV123")
    if (videos / labels.stem).is_dir():
        return list_pictures(videos / labels.stem)
    video, _, part = labels.stem.rpartition("_")
    starts = {str(at): first for at, first in enumerate((1, *_LATER_STARTS.get(video, ())), 1)}
    if part not in starts or not (videos / video).is_dir():
        raise InvalidInputError(f"{labels} has no folder of frames in {videos}")
    first = (starts[part] - 1) // (3 if slow else 1) + 1
    return [file for file in list_pictures(videos / video) if file.stem >= f"{first:06d}"]
