"""JPEG decoding on the GPU, in batches. Whatever it declines is decoded, or refused, on the CPU."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor

import cv2
import numpy as np
import torch

from keepsight.boxes import Pixels
from keepsight.frames import jpeg_segments
from keepsight.runtime.crops import Picture
from keepsight.runtime.device import DeviceEngine
from keepsight.runtime.gpu import Gpu

log = logging.getLogger(__name__)

_BASELINE_FRAME, _HUFFMAN_TABLE, _SCAN = 0xC0, 0xC4, 0xDA
# Quantisation tables, restart interval, JFIF, colour profile and comment. EXIF may rotate the
# picture and Adobe's segment may change its colours, and nvJPEG's result would show neither.
_HARMLESS = {0xDB, 0xDD, 0xE0, 0xE2, 0xFE}
# Each component's number and sampling, for YCbCr in 4:4:4, 4:2:2 and 4:2:0.
_LAYOUTS = {(b"\x01\x02\x03", bytes([luma, 0x11, 0x11])) for luma in (0x11, 0x21, 0x22)}

_END, _FILLER = b"\xff\xd9", bytes(range(1, 255))

_MOST_MEAN_DIFFERENCE = 3.0
_TRIAL_THREADS, _TRIAL_FRAMES = 16, 128


def is_plain_jpeg(data: bytes) -> bool:
    """Whether this is a baseline colour JPEG with its end mark, which decoders read alike."""
    has_tables = False
    frames: list[bool] = []
    for marker, body in jpeg_segments(data):
        if marker == _SCAN:
            return has_tables and frames == [True] and data.endswith(_END)
        if marker == _BASELINE_FRAME:
            sized = any(body[1:3]) and any(body[3:5])
            frames.append(sized and body[0] == 8 and (body[6::3], body[7::3]) in _LAYOUTS)
        elif marker == _HUFFMAN_TABLE:
            has_tables = True
        elif marker not in _HARMLESS:
            break
    return False


class JpegDecoder:
    """Decodes for many threads at once: whatever arrives during one batch forms the next."""

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu
        self._waiting: deque[tuple[bytes, Future[Picture | None]]] = deque()
        self._thread = ThreadPoolExecutor(1, "gpu-jpeg")

    def __call__(self, data: bytes) -> Picture | None:
        """The frame on the device, or `None` to leave this file to the CPU."""
        if not is_plain_jpeg(data):
            return None
        frame: Future[Picture | None] = Future()
        self._waiting.append((data, frame))
        self._thread.submit(self._drain)
        return frame.result()

    def _drain(self) -> None:
        if batch := [self._waiting.popleft() for _ in range(len(self._waiting))]:
            files, futures = zip(*batch, strict=True)
            for future, frame in zip(futures, self._decode(files), strict=True):
                future.set_result(frame)

    def _decode(self, files: Sequence[bytes]) -> Sequence[Picture | None]:
        try:
            # Deprecated, so a later torchvision may lack it.
            from torchvision.io import ImageReadMode, decode_jpeg

            # A file that was cut short and then given its end mark may decode without complaint.
            # Only a whole one ignores bytes put before that mark, so each is decoded both ways.
            versions = [*files, *(data[: -len(_END)] + _FILLER + _END for data in files)]
            tensors = [torch.frombuffer(bytearray(data), dtype=torch.uint8) for data in versions]
            # nvJPEG's hardware ignores stream order, so it needs a stream with nothing queued.
            with self._gpu.stream("decode"):
                planes = decode_jpeg(tensors, ImageReadMode.RGB, self._gpu.device)
                return [
                    Picture(frame.flatten(1).T.contiguous(), frame.shape[2], frame.shape[1])
                    if torch.equal(frame, again)
                    else None
                    for frame, again in zip(planes, planes[len(files) :], strict=False)
                ]
        except Exception as error:  # Threads are waiting, and the CPU is a way out of any failure.
            log.debug("the GPU did not decode %d JPEG files: %s", len(files), error)
        # One bad file fails the whole call.
        return [None] if len(files) == 1 else [self._decode([file])[0] for file in files]


def choose_decoder(engine: DeviceEngine, sample: Pixels, *, even_if_slower: bool) -> None:
    """Have `engine` decode JPEG files, if it gets `sample` right and is faster than the CPU."""
    data = cv2.imencode(".jpg", cv2.cvtColor(sample, cv2.COLOR_RGB2BGR))[1].tobytes()

    def on_cpu(data: bytes) -> Picture:
        pixels = cv2.imdecode(np.frombuffer(data, np.uint8), cv2.IMREAD_COLOR_RGB)
        return engine.upload(np.asarray(pixels))

    on_gpu = JpegDecoder(engine.gpu)
    if (frame := on_gpu(data)) is None:
        log.warning("JPEG is decoded on the CPU: torchvision cannot decode it on this GPU")
        return
    found, expected = (engine.download(each).astype(np.int16) for each in (frame, on_cpu(data)))
    if np.abs(found - expected).mean() > _MOST_MEAN_DIFFERENCE:
        log.warning("JPEG is decoded on the CPU: the GPU's pixels differ from the CPU's")
        return
    if on_gpu(data[: len(data) // 2] + _END) is not None:
        log.warning("JPEG is decoded on the CPU: the GPU does not notice a truncated file")
        return
    gpu_rate, cpu_rate = (_frames_per_s(decode, data) for decode in (on_gpu, on_cpu))
    if chosen := even_if_slower or gpu_rate > cpu_rate:
        engine.jpeg_decoder = on_gpu
    log.info(
        "JPEG is decoded on the %s (frames/s at %dp: GPU %.0f, CPU %.0f)",
        *("GPU" if chosen else "CPU", len(sample), gpu_rate, cpu_rate),
    )


def _frames_per_s(decode: Callable[[bytes], object], data: bytes) -> float:
    with ThreadPoolExecutor(max(_TRIAL_THREADS, os.cpu_count() or 1)) as threads:
        for _ in range(2):  # The first round starts the threads and fills the memory pools.
            start = time.perf_counter()
            deque(threads.map(decode, [data] * _TRIAL_FRAMES), maxlen=0)
        return _TRIAL_FRAMES / (time.perf_counter() - start)
