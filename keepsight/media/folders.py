"""Folders of pictures, as frames."""

import os
import re
from pathlib import Path

from keepsight.boxes import Pixels
from keepsight.errors import BadFrameError
from keepsight.frames import SUFFIXES, decode


def natural_order(name: str) -> tuple[list[str | int], str]:
    """A sort key that puts `frame2` before `frame10`."""
    parts = re.split(r"(\d+)", name.casefold())
    return [int(part) if at % 2 else part for at, part in enumerate(parts)], name


def list_pictures(folder: Path) -> list[Path]:
    """The pictures directly in a folder, in natural order, without hidden ones like `._1.jpg`."""
    with os.scandir(folder) as entries:
        names = [entry.name for entry in entries]
    names = [name for name in names if name.lower().endswith(SUFFIXES) and name[0] != "."]
    return [folder / name for name in sorted(names, key=natural_order)]


def read_picture(path: Path) -> Pixels:
    """A picture's file as an upright RGB frame."""
    try:
        return decode(path.read_bytes())
    except BadFrameError as error:
        raise BadFrameError(f"{path}: {error}") from None
