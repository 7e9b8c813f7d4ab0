"""Takes one pod of a ContainerProvider from its status, whatever that is, to its end."""

import asyncio
import math
import time
from asyncio import FIRST_COMPLETED
from collections.abc import Collection
from contextlib import aclosing
from signal import SIGKILL, SIGTERM
from typing import Any, Protocol

from . import api, logs
from .errors import log, publishable
from .pod import HeldPod, Run
from .store import Store

LAUNCH_GRACE_SECONDS = 10
"""How long a launch gets to finish at shutdown, or to unwind once it is cancelled."""

_SIGNAL_RETRY_SECONDS = 1
_FIRST_WAIT_RETRY_SECONDS = 0.1
_LONGEST_WAIT_RETRY_SECONDS = 10

# The most that a termination message takes from the log, as under a kubelet.
_TAIL_LINES = 80
_TAIL_BYTES = 2048


class ContainerRuntime(logs.LogSource, Protocol):
    """What a `Lifecycle` needs of its provider. `ContainerProvider` describes each part."""

    capabilities: Collection[api.Capability]
    restart_backoff: float
    launch_is_idempotent: bool

    async def launch(self, run: Run) -> None: ...

    async def wait(self, run: Run) -> int | None: ...

    async def signal(self, run: Run, number: int) -> None: ...


class CrashLoop:
    """The back-off of one container.

    Its first restart is immediate. The second waits `base`, and each further one twice as long, up to 30 times `base`.
    A run that lasts 60 times `base` resets it.
    """

    def __init__(self, base: float) -> None:
        self._base = base
        self._next = 0.0

    def after_run(self, seconds: float) -> float:
        """Counts an exit after a run of this length, and returns the wait before the next start."""
        wait = 0.0 if seconds >= 60 * self._base else self._next
        self._next = min(max(2 * wait, self._base), 30 * self._base)
        return wait


class Lifecycle:
    """A task that runs one pod's containers. Times are those of `time.time`, and `math.inf` means never."""

    def __init__(self, provider: ContainerRuntime, store: Store, pod: HeldPod) -> None:
        self._provider = provider
        self._store = store
        self._pod = pod
        self._kill_at = math.inf if pod.kill_at is None else pod.kill_at
        # It resolves, and is replaced, whenever the spec or the time of the kill changes.
        self._changed: asyncio.Future[None] = asyncio.get_running_loop().create_future()
        self._saving = asyncio.Lock()
        self._launches: set[asyncio.Task[None]] = set()
        self.task = asyncio.create_task(self._run_pod())
        """Ends once the pod has stopped."""

    def wake(self) -> None:
        """Says that the spec has changed."""
        self._changed.set_result(None)
        self._changed = asyncio.get_running_loop().create_future()

    def stop_by(self, kill_at: float) -> None:
        """Stops the pod, and kills it at this time unless that is already due sooner."""
        self._kill_at = min(self._kill_at, kill_at)
        self.wake()

    async def detach(self) -> None:
        """Leaves the pod as it is. A launch may finish: cut short, it would cost a run-once pod its only run."""
        self.task.cancel()
        await asyncio.wait([self.task, *self._launches], timeout=LAUNCH_GRACE_SECONDS)

    # The order of containers, and their restarts.

    @property
    def _stopping(self) -> bool:
        return self._kill_at < math.inf

    async def _run_pod(self) -> None:
        pod = self._pod
        if pod.status.stopped:
            return
        if await self._run_init_containers():
            await asyncio.gather(*(self._run_container(each.name, init=False) for each in pod.spec.containers))
        pod.stopped()
        await self._save()

    async def _run_init_containers(self) -> bool:
        """Runs them one after the other, and says whether all succeeded."""
        names = [container.name for container in self._pod.spec.init_containers]
        for name in names:
            if not await self._run_container(name, init=True):
                return False
        return True

    async def _run_container(self, name: str, init: bool) -> bool:
        """Returns once the container will not run again, and says whether it succeeded."""
        pod = self._pod
        status = pod.container(name)
        crashes = CrashLoop(self._provider.restart_backoff)
        stopped_for_new_image = False
        while True:
            run = Run(pod, name, status.restart_count)
            if status.HasField("running"):
                stopped_for_new_image = await self._supervise(run)

            has_run = status.HasField("terminated") or status.HasField("last_termination")
            next_run = Run(pod, name, run.number + 1 if has_run else run.number)
            if self._store.run_directory(next_run).exists():
                await self._resume_launch(next_run)
                continue

            if status.HasField("terminated") and not stopped_for_new_image:
                ended = status.terminated
                if self._stopping or not self._restarts(ended.exit_code, init):
                    return ended.exit_code == 0
                length = ended.finished_at.seconds - ended.started_at.seconds
                await self._back_off(run, crashes.after_run(length))

            if self._stopping:
                if has_run and not status.HasField("terminated"):
                    self._end_back_off(name)
                return False

            await self._launch_shielded(next_run)
            stopped_for_new_image = False

    def _restarts(self, exit_code: int, init: bool) -> bool:
        policy = self._pod.spec.restart_policy
        if policy == api.RESTART_POLICY_NEVER:
            return False
        if init or policy == api.RESTART_POLICY_ON_FAILURE:
            return exit_code != 0
        return True

    def _has_new_image(self, run: Run) -> bool:
        """Whether a revision has changed the run's image. A run-once pod keeps the image that it started with."""
        if self._pod.spec.restart_policy == api.RESTART_POLICY_NEVER:
            return False
        return self._pod.container(run.name).image != run.container.image

    async def _back_off(self, run: Run, seconds: float) -> None:
        """Waits before a restart. The pod's stop cuts the wait short, and so does a new image."""
        if seconds:
            self._pod.waiting(run.name, "CrashLoopBackOff", f"back-off {seconds:g}s restarting container {run.name}")
        until = time.monotonic() + seconds
        while not self._stopping and not self._has_new_image(run):
            left = until - time.monotonic()
            if left <= 0:
                return
            await asyncio.wait([self._changed], timeout=left)

    def _end_back_off(self, name: str) -> None:
        """Shows a container that was stopped while it waited to restart as ended, with its last exit code."""
        with self._pod.report():
            status = self._pod.container(name)
            status.terminated.CopyFrom(status.last_termination)
            status.ClearField("last_termination")

    # The start of a run.

    async def _resume_launch(self, run: Run) -> None:
        """Takes up a run that an earlier process was launching. It may exist, so `wait` decides what became of it."""
        image = run.container.image
        if self._provider.launch_is_idempotent and not self._stopping:
            try:
                await self._launch_until_killed(run)
            except Exception as error:
                log.warning("the run may exist all the same: %s", publishable(error, f"launching {run.id} again"))
        self._pod.running(run.name, image)
        await self._save()

    async def _launch_shielded(self, run: Run) -> None:
        """Launches in a task of its own, which `detach` waits for and does not cancel."""
        launch = asyncio.create_task(self._launch(run))
        self._launches.add(launch)
        launch.add_done_callback(self._launches.discard)
        await asyncio.shield(launch)

    async def _launch(self, run: Run) -> None:
        """Launches a run, and reports it as running or else as failed."""
        image = run.container.image
        is_on_record = False
        try:
            await asyncio.to_thread(self._store.claim, run)
            is_on_record = True
            # A revision may have arrived meanwhile.
            image = run.container.image
            launched = await self._launch_until_killed(run)
        except Exception as error:
            message = str(publishable(error, f"launching {run.id}"))
            if is_on_record:
                # The launch may have taken effect all the same, and must not run beside the next.
                await self._kill(run)
            self._pod.running(run.name, image)
            self._pod.terminated(run.name, 128, "StartError", message)
        else:
            if launched:
                self._pod.running(run.name, image)
            else:
                await self._kill(run)
                self._pod.running(run.name, image)
                self._pod.terminated(run.name, 137, message="the pod was killed while this container was starting")
        await self._save()

    async def _launch_until_killed(self, run: Run) -> bool:
        """Calls the provider's `launch`, and raises what that raises. Returns False if the pod's kill came first."""
        launch = asyncio.create_task(self._provider.launch(run))
        try:
            while not launch.done():
                left = self._kill_at - time.time()
                if left <= 0:
                    break
                timeout = None if left == math.inf else left
                await asyncio.wait([launch, self._changed], timeout=timeout, return_when=FIRST_COMPLETED)
        finally:
            launch.cancel()

        # A cancelled launch gets time to unwind, so that the signal comes after whatever it has started.
        await asyncio.wait([launch], timeout=LAUNCH_GRACE_SECONDS)
        if not launch.done() or launch.cancelled():
            return False
        launch.result()
        return True

    # The end of a run.

    async def _kill(self, run: Run) -> None:
        """Returns once nothing of a run is left. Signalling one that never started may fail, so `wait` decides."""
        is_sent = await self._signal(run, SIGKILL)
        exited = asyncio.create_task(self._wait(run))
        try:
            while True:
                done, _ = await asyncio.wait([exited], timeout=_SIGNAL_RETRY_SECONDS)
                if done:
                    return
                if not is_sent:
                    is_sent = await self._signal(run, SIGKILL)
        finally:
            exited.cancel()

    async def _supervise(self, run: Run) -> bool:
        """Waits for the run's end and reports it. Says whether the run was stopped for a new image."""
        exited = asyncio.create_task(self._wait(run))
        try:
            stopped_for_new_image = await self._signal_when_due(run, exited)
        finally:
            exited.cancel()

        code = exited.result()
        if code is None:
            self._pod.terminated(run.name, 137, "ContainerStatusUnknown", "the back end has no trace of this run")
        else:
            message = await self._termination_message(run) if code != 0 else ""
            self._pod.terminated(run.name, code, message=message)
        await self._save()
        return stopped_for_new_image

    async def _signal_when_due(self, run: Run, exited: asyncio.Task[int | None]) -> bool:
        """Until the run exits: sends SIGTERM once it is to stop, and SIGKILL when its grace period ends.

        Says whether a new image was a cause to stop it.
        """
        replace_by = math.inf
        last_sent: int | None = None
        while not exited.done():
            if replace_by == math.inf and self._has_new_image(run):
                grace = self._pod.spec.termination_grace_period.ToNanoseconds() / 1e9
                replace_by = time.time() + grace
            left = min(self._kill_at, replace_by) - time.time()
            timeout = left if 0 < left < math.inf else None
            # The future is taken before the signal is awaited, so that a change meanwhile is not missed.
            changed = self._changed

            due = _signal_due(left)
            if due is not None and last_sent not in (due, SIGKILL):
                if await self._signal(run, due):
                    last_sent = due
                    continue
                timeout = _SIGNAL_RETRY_SECONDS

            either: list[asyncio.Future[Any]] = [exited, changed]
            await asyncio.wait(either, timeout=timeout, return_when=FIRST_COMPLETED)
        return replace_by < math.inf

    async def _wait(self, run: Run) -> int | None:
        """Calls the provider's `wait` until it answers, with a back-off after each error."""
        delay = _FIRST_WAIT_RETRY_SECONDS
        while True:
            try:
                return await self._provider.wait(run)
            except Exception as error:
                log.warning("will try again: %s", publishable(error, f"waiting for {run.id}"))
            await asyncio.sleep(delay)
            delay = min(2 * delay, _LONGEST_WAIT_RETRY_SECONDS)

    async def _signal(self, run: Run, number: int) -> bool:
        """Calls the provider's `signal` once, and says whether that succeeded."""
        try:
            await self._provider.signal(run, number)
        except Exception as error:
            log.warning("will try again: %s", publishable(error, f"signalling {run.id}"))
            return False
        return True

    async def _termination_message(self, run: Run) -> str:
        """The end of a failed run's log, if its container asks for that."""
        if not run.container.termination_message_from_logs or api.CAPABILITY_LOGS not in self._provider.capabilities:
            return ""
        request = api.LogsRequest(tail_lines=_TAIL_LINES)
        tail = b""
        try:
            async with aclosing(logs.read(self._provider, run, request)) as output:
                async for data in output:
                    tail = (tail + data)[-_TAIL_BYTES:]
        except Exception as error:
            log.warning("no termination message: %s", publishable(error, f"reading the log of {run.id}"))
        return tail.decode(errors="ignore")

    async def _save(self) -> None:
        async with self._saving:
            try:
                await asyncio.to_thread(self._store.save_status, self._pod.uid, self._pod.status.SerializeToString())
            except OSError as error:
                # The pod can go on, since it is a run's directory, not the status, that keeps it from starting twice.
                log.error("cannot record the status of pod %s: %s", self._pod.uid, error.strerror)


def _signal_due(seconds_to_kill: float) -> int | None:
    """The signal that a run should have had by now, if any."""
    if seconds_to_kill == math.inf:
        return None
    return SIGTERM if seconds_to_kill > 0 else SIGKILL
