"""Takes one pod of a ContainerProvider from its status, whatever that is, to its end."""

import asyncio
import math
import time
from asyncio import FIRST_COMPLETED
from collections.abc import Awaitable, Callable
from contextlib import aclosing
from signal import SIGKILL, SIGTERM
from typing import TYPE_CHECKING, Any, TypeVar

from . import api, logs
from .errors import log, publishable
from .pod import HeldPod, Run
from .store import Store

if TYPE_CHECKING:
    from .containers import ContainerProvider

LAUNCH_GRACE_SECONDS = 10

R = TypeVar("R")


class CrashLoop:
    """No wait at first, then `base`, doubling up to 30 times that. Running for 60 times `base` starts over."""

    def __init__(self, base: float) -> None:
        self._base = base
        self._next = 0.0

    def after_run(self, seconds: float) -> float:
        wait = 0.0 if seconds >= 60 * self._base else self._next
        self._next = min(max(2 * wait, self._base), 30 * self._base)
        return wait


class Lifecycle:
    def __init__(self, provider: "ContainerProvider", store: Store, pod: HeldPod) -> None:
        self._provider, self._store, self._pod = provider, store, pod
        self._kill_at = math.inf if pod.kill_at is None else pod.kill_at
        self._changed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._saving = asyncio.Lock()
        self._launches: set[asyncio.Task[None]] = set()
        self.task = asyncio.create_task(self._run_pod())

    def wake(self) -> None:
        """Says that the spec has changed."""
        self._changed.set_result(None)
        self._changed = asyncio.get_running_loop().create_future()

    def stop_by(self, kill_at: float) -> None:
        self._kill_at = min(self._kill_at, kill_at)
        self.wake()

    async def detach(self) -> None:
        """Leaves the pod as it is. A launch may finish: cut short, it would cost a run-once pod its only run."""
        self.task.cancel()
        await asyncio.wait([self.task, *self._launches], timeout=LAUNCH_GRACE_SECONDS)

    @property
    def _stopping(self) -> bool:
        return self._kill_at < math.inf

    async def _run_pod(self) -> None:
        pod = self._pod
        if pod.status.stopped:
            return
        for name in [container.name for container in pod.spec.init_containers]:
            if not await self._run_container(name, init=True):
                break
        else:
            await asyncio.gather(*(self._run_container(each.name, init=False) for each in pod.spec.containers))
        pod.stopped()
        await self._save()

    async def _run_container(self, name: str, init: bool) -> bool:
        """Returns once it will not run again, and says whether it ended well."""
        pod, status = self._pod, self._pod.container(name)
        crashes = CrashLoop(self._provider.restart_backoff)
        replaced = False
        while True:
            run = Run(pod, name, status.restart_count)
            if status.HasField("running"):
                replaced = await self._supervise(run)
            ran = status.HasField("terminated") or status.HasField("last_termination")
            following = Run(pod, name, run.number + ran)
            if self._store.run_directory(following).exists():
                # An earlier process was launching it.
                pod.running(name, following.container.image)
                continue
            if status.HasField("terminated") and not replaced:
                ended = status.terminated
                if self._stopping or not self._restarts(ended.exit_code, init):
                    return ended.exit_code == 0
                await self._back_off(run, crashes.after_run(ended.finished_at.seconds - ended.started_at.seconds))
            if self._stopping:
                if ran and not status.HasField("terminated"):
                    self._end_back_off(name)
                return False
            launch = asyncio.create_task(self._launch(following))
            self._launches.add(launch)
            launch.add_done_callback(self._launches.discard)
            await asyncio.shield(launch)
            replaced = False

    def _restarts(self, exit_code: int, init: bool) -> bool:
        policy = self._pod.spec.restart_policy
        if policy == api.RESTART_POLICY_NEVER:
            return False
        return exit_code != 0 or not (init or policy == api.RESTART_POLICY_ON_FAILURE)

    def _outdated(self, run: Run) -> bool:
        """A run-once pod keeps the image that it started with."""
        once = self._pod.spec.restart_policy == api.RESTART_POLICY_NEVER
        return not once and self._pod.container(run.name).image != run.container.image

    async def _back_off(self, run: Run, seconds: float) -> None:
        if seconds:
            self._pod.waiting(run.name, "CrashLoopBackOff", f"back-off {seconds:g}s restarting container {run.name}")
        until = time.monotonic() + seconds
        while (left := until - time.monotonic()) > 0 and not self._stopping and not self._outdated(run):
            await asyncio.wait([self._changed], timeout=left)

    def _end_back_off(self, name: str) -> None:
        """The last exit code is the container's for good."""
        with self._pod.report():
            status = self._pod.container(name)
            status.terminated.CopyFrom(status.last_termination)
            status.ClearField("last_termination")

    async def _launch(self, run: Run) -> None:
        image, claimed = run.container.image, False
        try:
            await asyncio.to_thread(self._store.claim, run)
            image, claimed = run.container.image, True
            launched = await self._launch_until_killed(run)
        except Exception as error:
            message = str(publishable(error, f"launching {run.id}"))
            if claimed:
                # The launch may have taken effect all the same, and must not run beside the next.
                await self._kill(run)
            self._pod.running(run.name, image)
            self._pod.terminated(run.name, 128, "StartError", message)
        else:
            if not launched:
                await self._kill(run)
            self._pod.running(run.name, image)
            if not launched:
                self._pod.terminated(run.name, 137, message="the pod was killed while this container was starting")
        await self._save()

    async def _launch_until_killed(self, run: Run) -> bool:
        """Returns False if the pod's kill came first."""
        launch = asyncio.create_task(self._provider.launch(run))
        try:
            while not launch.done() and (left := self._kill_at - time.time()) > 0:
                either = [launch, self._changed]
                await asyncio.wait(either, timeout=left if left < math.inf else None, return_when=FIRST_COMPLETED)
        finally:
            launch.cancel()
        # It unwinds first, so that the signal comes after whatever it has started.
        await asyncio.wait([launch], timeout=LAUNCH_GRACE_SECONDS)
        if not launch.done() or launch.cancelled():
            return False
        launch.result()
        return True

    async def _kill(self, run: Run) -> None:
        """Returns once nothing of a run is left. Signalling one that never started may fail, so `wait` decides."""
        sent = await self._signal(run, SIGKILL)
        exited = asyncio.create_task(_persist(lambda: self._provider.wait(run), f"waiting for {run.id}"))
        try:
            while not (await asyncio.wait([exited], timeout=1))[0]:
                sent = sent or await self._signal(run, SIGKILL)
        finally:
            exited.cancel()

    async def _supervise(self, run: Run) -> bool:
        """Reports the run's end, and says whether it was ended for a new image."""
        exited = asyncio.create_task(_persist(lambda: self._provider.wait(run), f"waiting for {run.id}"))
        replace_by, sent = math.inf, None
        try:
            while not exited.done():
                if replace_by == math.inf and self._outdated(run):
                    replace_by = time.time() + self._pod.spec.termination_grace_period.ToNanoseconds() / 1e9
                left = min(self._kill_at, replace_by) - time.time()
                due = None if left == math.inf else SIGTERM if left > 0 else SIGKILL
                changed, timeout = self._changed, left if 0 < left < math.inf else None
                if due is not None and sent not in (due, SIGKILL):
                    if await self._signal(run, due):
                        sent = due
                        continue
                    timeout = 1
                either: list[asyncio.Future[Any]] = [exited, changed]
                await asyncio.wait(either, timeout=timeout, return_when=FIRST_COMPLETED)
        finally:
            exited.cancel()
        if (code := exited.result()) is None:
            self._pod.terminated(run.name, 137, "ContainerStatusUnknown", "the back end has no trace of this run")
        else:
            self._pod.terminated(run.name, code, message=await self._last_words(run) if code else "")
        await self._save()
        return replace_by < math.inf

    async def _signal(self, run: Run, number: int) -> bool:
        try:
            await self._provider.signal(run, number)
        except Exception as error:
            log.warning("will try again: %s", publishable(error, f"signalling {run.id}"))
            return False
        return True

    async def _last_words(self, run: Run) -> str:
        if not run.container.termination_message_from_logs or api.CAPABILITY_LOGS not in self._provider.capabilities:
            return ""
        end = b""
        try:
            async with aclosing(logs.read(self._provider, run, api.LogsRequest(tail_lines=80))) as output:
                async for data in output:
                    end = (end + data)[-2048:]
        except Exception as error:
            log.warning("no termination message: %s", publishable(error, f"reading the log of {run.id}"))
        return end.decode(errors="ignore")

    async def _save(self) -> None:
        async with self._saving:
            try:
                await asyncio.to_thread(self._store.save_status, self._pod.uid, self._pod.status.SerializeToString())
            except OSError as error:
                # A run's directory, not this, is what keeps it from starting twice.
                log.error("cannot record the status of pod %s: %s", self._pod.uid, error.strerror)


async def _persist(attempt: Callable[[], Awaitable[R]], doing: str) -> R:
    delay = 0.1
    while True:
        try:
            return await attempt()
        except Exception as error:
            log.warning("will try again: %s", publishable(error, doing))
        await asyncio.sleep(delay)
        delay = min(2 * delay, 10)
