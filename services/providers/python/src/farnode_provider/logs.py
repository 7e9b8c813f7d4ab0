"""Applies the options of a Logs call, such as follow and tail, to a provider's plain output."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing
from typing import Protocol

from . import api
from .errors import FailedPrecondition
from .pod import HeldPod, Run
from .provider import Output

FOLLOW_SECONDS = 0.1
_LINE = re.compile(rb"[^\n]*\n|[^\n]+")


class LogSource(Protocol):
    """The part of a `Provider` that logs are read through."""

    def logs(self, run: Run, position: int) -> AsyncGenerator[Output, None]: ...


def run_of(pod: HeldPod, name: str, previous: bool) -> Run:
    """The run whose log is asked for. Raises `FailedPrecondition` if there has been none."""
    container = pod.container(name)
    which = f"container {name!r} in pod {pod.spec.name!r}"
    in_a_run = container.WhichOneof("state") in ("running", "terminated")
    if not container.HasField("last_termination"):
        if previous:
            raise FailedPrecondition(f"previous terminated {which} not found")
        if not in_a_run:
            raise FailedPrecondition(f"{which} is waiting to start: {container.waiting.reason or 'ContainerCreating'}")

    # While a container waits to restart, its last run is both the newest and the previous one.
    number = container.restart_count
    if previous and in_a_run:
        number = max(0, number - 1)
    return Run(pod, name, number)


async def read(provider: LogSource, run: Run, request: api.LogsRequest) -> AsyncGenerator[bytes, None]:
    """Yields the part of a run's log that the request asks for."""
    skip = 0
    if request.HasField("tail_lines"):
        skip = max(0, await _count_lines(provider, run) - request.tail_lines)
    renderer = _Renderer(request, skip)
    async with aclosing(_outputs(provider, run, request.follow)) as outputs:
        async for output in outputs:
            if data := renderer.render(output):
                yield data


async def _outputs(provider: LogSource, run: Run, follow: bool) -> AsyncGenerator[Output, None]:
    position = 0
    while run.pod.listed:
        # This is decided before the read, so that the last read comes after the run's last output.
        more = follow and run.active
        async with aclosing(provider.logs(run, position)) as outputs:
            async for output in outputs:
                position = output.position
                yield output
                # Skipping through a long log must not hold up other calls.
                await asyncio.sleep(0)
        if not more:
            return
        await asyncio.sleep(FOLLOW_SECONDS)


async def _count_lines(provider: LogSource, run: Run) -> int:
    """How many lines the log has now, an unfinished one included."""
    lines = 0
    unfinished = False
    async with aclosing(_outputs(provider, run, follow=False)) as outputs:
        async for output in outputs:
            if output.data:
                lines += output.data.count(b"\n")
                unfinished = not output.data.endswith(b"\n")
    return lines + 1 if unfinished else lines


class _Renderer:
    """Applies tail, since and timestamps. A line is shown or hidden whole, and has the time of its first byte."""

    def __init__(self, request: api.LogsRequest, skip: int) -> None:
        self._skip = skip
        self._since = request.since.ToNanoseconds()
        self._timestamps = request.timestamps
        self._mid_line = False
        self._showing = False

    def render(self, output: Output) -> bytes:
        stamp = _stamp(output.time_ns) if self._timestamps else b""
        parts = []
        for line in _LINE.findall(output.data):
            if not self._mid_line:
                self._showing = self._skip <= 0 and output.time_ns >= self._since
                self._skip -= 1
            if self._showing:
                parts.append(line if self._mid_line else stamp + line)
            self._mid_line = not line.endswith(b"\n")
        return b"".join(parts)


def _stamp(time_ns: int) -> bytes:
    seconds, nanos = divmod(time_ns, 10**9)
    return f"{time.strftime('%Y-%m-%dT%H:%M:%S', time.gmtime(seconds))}.{nanos:09}Z ".encode()
