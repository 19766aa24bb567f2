"""What light, lenses and codecs do to a picture."""

import cv2
import numpy as np

from keepsight.boxes import Pixels
from keepsight.datasets.corpus import read_picture


def relight(picture: Pixels, strength: float, rng: np.random.Generator) -> Pixels:
    """Change exposure, white balance, contrast and gamma."""
    gain = np.exp(strength * (rng.normal(0, 0.2) + rng.normal(0, 0.05, 3)))
    gamma = np.exp(strength * rng.normal(0, 0.2))
    haze = min(0.5, abs(strength * rng.normal(0, 0.1)))
    levels = np.linspace(0, 1, 256)[:, None, None] ** gamma * gain * (1 - haze) + haze / 2
    return np.asarray(cv2.LUT(picture, (levels.clip(0, 1) * 255 + 0.5).astype(np.uint8)), np.uint8)


def degrade(picture: Pixels, *, grey: bool, softness: float, rng: np.random.Generator) -> Pixels:
    """Pass the picture through a camera whose pixels are `softness` times as large."""
    size = picture.shape[1::-1]
    shot: cv2.typing.MatLike = relight(picture, 2.5 if rng.random() < 0.1 else 0.8, rng)
    if grey:
        shot = cv2.cvtColor(cv2.cvtColor(shot, cv2.COLOR_RGB2GRAY), cv2.COLOR_GRAY2RGB)
    if rng.random() < 0.15:
        reach = rng.integers(2, 9)
        step = np.round(reach * np.cos(rng.uniform(0, np.pi) + np.array([0, np.pi / 2])))
        streak = np.zeros((2 * reach + 1, 2 * reach + 1), np.float32)
        cv2.line(
            streak, (reach - step).astype(int).tolist(), (reach + step).astype(int).tolist(), 1
        )
        shot = cv2.filter2D(shot, -1, streak / streak.sum())
    if softness > 1:
        shot = cv2.resize(
            shot, None, fx=1 / softness, fy=1 / softness, interpolation=cv2.INTER_AREA
        )
    if rng.random() < 0.5:
        quality = [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(35, 90))]
        shot = read_picture(cv2.imencode(".jpg", shot, quality)[1].tobytes(), cv2.IMREAD_COLOR_BGR)
    return np.asarray(cv2.resize(shot, size), np.uint8)
