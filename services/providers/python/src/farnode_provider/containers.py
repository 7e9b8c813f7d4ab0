"""What an author implements, container by container."""

import asyncio
import time
from abc import ABC, abstractmethod
from argparse import Namespace
from collections.abc import Collection, Sequence
from pathlib import Path

from . import api
from .errors import InvalidArgument
from .flags import Flags
from .lifecycle import Lifecycle
from .pod import HeldPod, Run, containers_of
from .provider import Provider
from .store import Store


class ContainerProvider(Provider, ABC):
    """A back end that can launch, await and signal one container.

    Restart policies, init containers, grace periods and image changes are done for it. Pods are recorded in
    `--state-dir`, and after a restart `wait` is called again for each run that had not ended.
    """

    capabilities: Collection[api.Capability] = (
        api.CAPABILITY_PODS,
        api.CAPABILITY_DURABLE,
        api.CAPABILITY_ENVIRONMENT,
        api.CAPABILITY_INIT_CONTAINERS,
        api.CAPABILITY_LOGS,
    )
    pod_ips: Sequence[str] = ()
    """The addresses of every pod. For addresses of its own, call `pod.set_ips` in `admit`."""
    restart_backoff = 10.0
    """The first wait between restarts, in seconds."""

    def __init__(self, options: Namespace) -> None:
        super().__init__(options)
        self._store = Store(options.state_dir)
        self._lifecycles: dict[str, Lifecycle] = {}

    def directory(self, run: Run) -> Path:
        """A private directory for a run. It lasts until the run after the next, or until the pod is removed."""
        return self._store.run_directory(run)

    # To override.

    async def admit(self, pod: HeldPod) -> None:
        """Comes before a new pod is recorded. Raise `InvalidArgument` or `ResourceExhausted` to refuse it."""

    @abstractmethod
    async def launch(self, run: Run) -> None:
        """Starts a run, and returns once it is under way. Never called twice for a run. An error fails the run.

        It is cancelled if the pod's grace period ends first. After that or an error, the run gets SIGKILL and `wait`.
        """

    @abstractmethod
    async def wait(self, run: Run) -> int | None:
        """Waits for a run to end. Returns its exit code, or None if the back end has no trace of it.

        An earlier process may have launched it, or died just before it could. After an error it is called again.
        """

    @abstractmethod
    async def signal(self, run: Run, number: int) -> None:
        """Sends SIGTERM or SIGKILL to a run, which may have ended or never begun. After an error it is called again."""

    # Provider's methods, in terms of those.

    @classmethod
    def add_flags(cls, flags: Flags) -> None:
        flags.add("--state-dir", "where pods are recorded", type=Path, required=True)

    async def recover(self) -> None:
        for pod in await asyncio.to_thread(self._store.open):
            pod.set_ips(list(pod.status.ips) or self.pod_ips)
            self.adopt(pod)
            self._lifecycles[pod.uid] = Lifecycle(self, self._store, pod)

    async def close(self) -> None:
        await asyncio.gather(*(lifecycle.detach() for lifecycle in self._lifecycles.values()))
        self._store.close()

    async def start(self, pod: HeldPod) -> None:
        if any(container.sidecar for container in pod.spec.init_containers):
            raise InvalidArgument("this provider runs no sidecars")
        pod.set_ips(self.pod_ips)
        await self.admit(pod)
        try:
            await asyncio.to_thread(self._store.save_spec, pod.spec, pod.status.revision)
        except OSError:
            await asyncio.to_thread(self._store.delete, pod.uid)
            raise
        self._lifecycles[pod.uid] = Lifecycle(self, self._store, pod)

    async def update(self, pod: HeldPod, spec: api.Pod, revision: api.Revision) -> None:
        if [each.name for each in containers_of(spec)] != [each.name for each in containers_of(pod.spec)]:
            raise InvalidArgument("a revision cannot add, drop or rename containers")
        await asyncio.to_thread(self._store.save_spec, spec, revision)
        pod.spec = spec
        self._lifecycles[pod.uid].wake()

    async def stop(self, pod: HeldPod, grace: float) -> None:
        try:
            await asyncio.to_thread(self._store.save_kill_at, pod.uid, pod.kill_at)
        finally:
            # A full disk must not keep a pod running.
            self._lifecycles[pod.uid].stop_by(time.time() + grace)

    async def remove(self, pod: HeldPod) -> None:
        self._lifecycles[pod.uid].stop_by(time.time())
        await asyncio.wait([self._lifecycles[pod.uid].task])
        await asyncio.to_thread(self._store.delete, pod.uid)
        del self._lifecycles[pod.uid]
