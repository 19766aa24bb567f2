"""The load generator. It runs in processes of its own, so that it shares no GIL with the server.

It speaks the two protocols directly, with requests that are serialised beforehand, because on a
small machine whatever it spends is taken from the server.
"""

import asyncio
import json
import math
import multiprocessing
import os
import random
import re
from collections.abc import AsyncIterator, Awaitable, Callable
from concurrent.futures import ProcessPoolExecutor
from contextlib import AsyncExitStack, asynccontextmanager, closing
from dataclasses import dataclass
from functools import cache
from itertools import count
from multiprocessing.synchronize import Barrier
from time import perf_counter
from typing import Literal, NamedTuple
from urllib.parse import urlencode, urlsplit

import grpc

from keepsight.benchmark.footage import Clip, clip
from keepsight.benchmark.timing import Lap
from keepsight.errors import FullError, UnavailableError, error_named
from keepsight.frames import Frame
from keepsight.v1 import tracker_pb2 as pb
from keepsight.v1 import wire

Transport = Literal["gRPC", "REST"]

_TRACK, _CLOSE = (f"/{wire.SERVICE}/{method}" for method in ("Track", "CloseSession"))


@dataclass(frozen=True)
class Load:
    """Some identical streams."""

    transport: Transport = "gRPC"
    size: str = "720p"
    targets: int = 1
    streams: int = 1
    in_flight: int = 1
    """The frames that a stream may have unanswered."""
    fps: float | None = None
    """Frames fall due at this rate, answered or not. Without it, each goes once there is room."""
    patience_s: float | None = None
    """How long after the last frame fell due the unanswered ones are given up."""


class Link(NamedTuple):
    """An open session."""

    send: Callable[[int], Awaitable[None]]
    """Sends the frame with that number."""
    receive: Callable[[], Awaitable[object]]
    """Waits for the next result, and raises if it is a refusal."""


class LoadGenerator:
    """Worker processes that open their sessions and then start together."""

    def __init__(self, workers: int = max(1, (os.cpu_count() or 1) // 4)) -> None:
        context = multiprocessing.get_context("spawn")
        self._workers = workers
        self._pool = ProcessPoolExecutor(workers, context, _keep, (context.Barrier(workers),))

    def run(self, address: str, load: Load, seconds: float) -> Lap:
        """Put `load` on the gRPC `host:port` or the REST root at `address`."""
        shares = [
            self._pool.submit(
                _work, address, load, range(first, load.streams, self._workers), seconds
            )
            for first in range(self._workers)
        ]
        return _together([share.result() for share in shares])

    def close(self) -> None:
        """End the workers."""
        self._pool.shutdown(cancel_futures=True)


async def drive(
    link: Link,
    load: Load,
    seconds: float,
    phase: float = 0,
    clock: Callable[[], float] = perf_counter,
) -> Lap:
    """Run one stream, `phase` of a frame interval behind the start.

    A paced frame's latency counts from when it fell due, so a stall is charged to every frame that
    it held up, and not only to the one that was in flight.
    """
    start, room = clock(), asyncio.Semaphore(load.in_flight)
    planned = max(1, round(seconds * load.fps)) if load.fps else 0
    sent: asyncio.Queue[float | None] = asyncio.Queue()
    latencies: list[float] = []

    async def send() -> None:
        for number in range(planned) if load.fps else count():
            await room.acquire()
            due = start + (number + phase) / load.fps if load.fps else clock()
            if load.fps:
                await asyncio.sleep(due - clock())
            elif number and due - start >= seconds:
                break
            sent.put_nowait(due)
            await link.send(number + 1)
        sent.put_nowait(None)

    async def receive() -> None:
        while (due := await sent.get()) is not None:
            await link.receive()
            latencies.append(clock() - due)
            room.release()

    halves = asyncio.create_task(send()), asyncio.create_task(receive())
    try:
        async with asyncio.timeout(load.patience_s and seconds + load.patience_s):
            await asyncio.gather(*halves)
    except (TimeoutError, FullError):
        if not load.fps:  # Paced streams overload the server on purpose.
            raise
    finally:
        for half in halves:
            half.cancel()
    unanswered = [math.inf] * (planned - len(latencies))
    return Lap(len(latencies), clock() - start, latencies + unanswered)


_start: Barrier
"""Set in each worker."""


def _keep(barrier: Barrier) -> None:
    global _start
    _start = barrier


def _work(address: str, load: Load, streams: range, seconds: float) -> Lap:
    async def run() -> Lap:
        connect = _grpc if load.transport == "gRPC" else _rest
        footage = clip(load.size, load.targets)
        async with AsyncExitStack() as sessions:
            try:
                links = [
                    await sessions.enter_async_context(connect(address, footage)) for _ in streams
                ]
            finally:
                _start.wait()
            # Cameras are not in step with one another.
            phases = [random.Random(stream).random() for stream in streams]
            return _together(
                await asyncio.gather(
                    *(
                        drive(link, load, seconds, at)
                        for link, at in zip(links, phases, strict=True)
                    )
                )
            )

    try:
        return asyncio.run(run())
    except (grpc.aio.AioRpcError, EOFError, OSError) as error:
        raise UnavailableError(f"the server failed under load: {error}") from None


def _together(laps: list[Lap]) -> Lap:
    return Lap(
        sum(lap.frames for lap in laps),
        max((lap.seconds for lap in laps), default=0),
        [latency for lap in laps for latency in lap.latencies_s],
    )


@asynccontextmanager
async def _grpc(address: str, footage: Clip) -> AsyncIterator[Link]:
    # A connection of its own, as a camera has, and never through a proxy.
    options = [("grpc.use_local_subchannel_pool", 1), ("grpc.enable_http_proxy", 0)]
    async with grpc.aio.insecure_channel(address, options) as channel:
        call: grpc.aio.StreamStreamCall[bytes, bytes] = channel.stream_stream(_TRACK)()
        requests = _requests(footage.jpegs)

        async def receive() -> str:
            if not isinstance(data := await call.read(), bytes):
                raise EOFError("it ended the stream")
            response = pb.TrackResponse.FromString(data)
            if response.HasField("error"):
                raise error_named(response.error.code, response.error.message)
            return response.session

        await call.write(
            wire.pack_frame(Frame(footage.jpegs[0], footage.boxes)).SerializeToString()
        )
        close = pb.CloseSessionRequest(session=await receive())
        yield Link(lambda number: call.write(requests[number % len(requests)]), receive)
        call.cancel()
        await channel.unary_unary(_CLOSE, pb.CloseSessionRequest.SerializeToString)(close)


@cache
def _requests(jpegs: tuple[bytes, ...]) -> list[bytes]:
    return [wire.pack_frame(Frame(jpeg)).SerializeToString() for jpeg in jpegs]


@asynccontextmanager
async def _rest(url: str, footage: Clip) -> AsyncIterator[Link]:
    jpegs = footage.jpegs
    async with _http(url) as (request, response):
        boxes = urlencode([("box", ",".join(map(str, box))) for box in footage.boxes])
        await request(f"POST /track?{boxes}", jpegs[0])
        session = json.loads(await response())["session"]
        line = f"POST /track?session={session}"
        yield Link(lambda number: request(line, jpegs[number % len(jpegs)]), response)
    # The first connection may have been given up with a frame unanswered.
    async with _http(url) as (request, response):
        await request(f"DELETE /sessions/{session}", b"")
        await response()


@asynccontextmanager
async def _http(
    url: str,
) -> AsyncIterator[tuple[Callable[[str, bytes], Awaitable[None]], Callable[[], Awaitable[bytes]]]]:
    server = urlsplit(url)
    reader, writer = await asyncio.open_connection(server.hostname, server.port)

    async def request(line: str, body: bytes) -> None:
        head = f"{line} HTTP/1.1\r\nHost: {server.netloc}\r\nContent-Length: {len(body)}\r\n\r\n"
        writer.write(head.encode() + body)
        await writer.drain()

    async def response() -> bytes:
        head = await reader.readuntil(b"\r\n\r\n")
        length = re.search(rb"(?i)content-length: (\d+)", head)
        body = await reader.readexactly(int(length[1]) if length else 0)
        if not head.startswith(b"HTTP/1.1 2"):
            problem = json.loads(body)
            raise error_named(problem["code"], problem["detail"])
        return body

    with closing(writer):
        yield request, response
