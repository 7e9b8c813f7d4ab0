"""ContainerProvider, against a back end that misbehaves."""

import asyncio
from signal import SIGKILL

import pytest
from client import pod, until

from farnode_provider import ContainerProvider, Unavailable, api
from farnode_provider.lifecycle import CrashLoop


class Flaky(ContainerProvider):
    name = "flaky"
    capabilities = (api.CAPABILITY_PODS,)
    restart_backoff = 0.01

    async def setup(self):
        self.launched, self.failures = [], 2

    async def launch(self, run):
        self.launched.append(run.id)
        if run.pod.uid == "unlaunchable":
            raise Unavailable("no machine")

    async def wait(self, run):
        self.failures -= 1
        if self.failures >= 0:
            raise Unavailable("down")
        return None if run.pod.uid == "lost" else int(run.number < 4)

    async def signal(self, run, number):
        raise Unavailable("down")


def test_waits_between_restarts_are_the_kubelets():
    crashes = CrashLoop(10)
    waits = [crashes.after_run(seconds) for seconds in (1, 1, 1, 1, 1, 1, 1, 1, 600, 1)]
    assert waits == [0, 10, 20, 40, 80, 160, 300, 300, 0, 10]


def test_an_outage_is_not_an_exit_and_only_two_runs_keep_their_files(serve, directory):
    provider, client = serve(Flaky, "--state-dir", str(directory))
    client.apply(pod("a", restart_policy=api.RESTART_POLICY_ON_FAILURE))
    [main] = client.status_when("a", lambda status: status.stopped).containers
    assert (main.restart_count, main.terminated.exit_code, main.last_termination.exit_code) == (4, 0, 1)
    assert provider.launched == [f"a-main-{number}" for number in range(5)]
    assert sorted(run.name for run in directory.glob("pods/a/runs/main/*")) == ["3", "4"]


def test_a_failed_launch_and_a_lost_run_end_a_run_once_pod(serve, directory):
    provider, client = serve(Flaky, "--state-dir", str(directory))
    for uid, expected in ("unlaunchable", (128, "StartError")), ("lost", (137, "ContainerStatusUnknown")):
        client.apply(pod(uid))
        ended = client.status_when(uid, lambda status: status.stopped).containers[0].terminated
        assert (ended.exit_code, ended.reason) == expected
    assert provider.launched == ["unlaunchable-main-0", "lost-main-0"]


def test_a_uid_is_no_path(serve, directory):
    _, client = serve(Flaky, "--state-dir", str(directory / "state"))
    client.apply(pod("../../escaped"))
    until(lambda: list(directory.glob("state/pods/*/runs")))
    client.remove("../../escaped")
    assert sorted(path.name for path in directory.rglob("*")) == ["lock", "pods", "state"]


class Unanswered(ContainerProvider):
    """A first launch takes effect, and then fails or hangs. A run lasts until it is signalled."""

    name = "unanswered"
    capabilities = (api.CAPABILITY_PODS,)
    calls = ()

    async def launch(self, run):
        self.ended = asyncio.Event()
        self.calls += (f"launch {run.number}",)
        if run.pod.uid == "hangs":
            try:
                await asyncio.Event().wait()
            finally:
                self.calls += ("cancelled",)
        if run.number == 0:
            raise Unavailable("the answer was lost")

    async def wait(self, run):
        await self.ended.wait()
        self.calls += (f"ended {run.number}",)
        return 137

    async def signal(self, run, number):
        if number == SIGKILL:
            self.calls += (f"kill {run.number}",)
            self.ended.set()


def test_a_launch_that_failed_is_killed_before_the_next(serve, directory):
    provider, client = serve(Unanswered, "--state-dir", str(directory))
    client.apply(pod("fails", restart_policy=api.RESTART_POLICY_ALWAYS))
    [main] = client.status_when("fails", lambda status: status.containers[0].restart_count == 1).containers
    assert main.last_termination.reason == "StartError"
    assert provider.calls == ("launch 0", "kill 0", "ended 0", "launch 1")
    client.remove("fails")


@pytest.mark.parametrize("removed", [False, True])
def test_a_launch_that_hangs_is_cancelled_and_killed(serve, directory, removed):
    provider, client = serve(Unanswered, "--state-dir", str(directory))
    client.apply(pod("hangs"))
    until(lambda: provider.calls)
    if removed:
        client.remove("hangs")
    else:
        client.stop("hangs", grace=1)
        assert client.status_when("hangs", lambda status: status.stopped).containers[0].terminated.exit_code == 137
    assert provider.calls == ("launch 0", "cancelled", "kill 0", "ended 0")
