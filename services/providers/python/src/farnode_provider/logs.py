"""The options of Logs, over a provider's plain output."""

import asyncio
import re
import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from . import api
from .errors import FailedPrecondition
from .pod import HeldPod, Run
from .provider import Output, Provider

FOLLOW_SECONDS = 0.1
_LINE = re.compile(rb"[^\n]*\n|[^\n]+")


def run_of(pod: HeldPod, name: str, previous: bool) -> Run:
    container = pod.container(name)
    which = f"container {name!r} in pod {pod.spec.name!r}"
    in_a_run = container.WhichOneof("state") in ("running", "terminated")
    if not container.HasField("last_termination"):
        if previous:
            raise FailedPrecondition(f"previous terminated {which} not found")
        if not in_a_run:
            raise FailedPrecondition(f"{which} is waiting to start: {container.waiting.reason or 'ContainerCreating'}")
    # While it waits to restart, its last run is both the newest and the previous one.
    return Run(pod, name, max(0, container.restart_count - (previous and in_a_run)))


async def read(provider: Provider, run: Run, request: api.LogsRequest) -> AsyncGenerator[bytes, None]:
    skip = max(0, await _count_lines(provider, run) - request.tail_lines) if request.HasField("tail_lines") else 0
    renderer = _Renderer(request, skip)
    async with aclosing(_outputs(provider, run, request.follow)) as outputs:
        async for output in outputs:
            if data := renderer.render(output):
                yield data


async def _outputs(provider: Provider, run: Run, follow: bool) -> AsyncGenerator[Output, None]:
    position = 0
    while run.pod.listed:
        # Decided before the read, so that the last read comes after the run's last output.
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


async def _count_lines(provider: Provider, run: Run) -> int:
    """An unfinished line counts."""
    lines, unfinished = 0, False
    async with aclosing(_outputs(provider, run, follow=False)) as outputs:
        async for output in outputs:
            if output.data:
                lines, unfinished = lines + output.data.count(b"\n"), not output.data.endswith(b"\n")
    return lines + unfinished


class _Renderer:
    """A line is shown or hidden whole, and has the time of its first byte."""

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
