"""A run-once pod runs once, whenever its provider ends, and nothing of it outlasts its end."""

import asyncio
import errno
import fcntl
import itertools
import os
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path

import grpc
import pytest
from client import pod, until
from processes import Example

from farnode_provider import ContainerProvider, Flags, HeldPod, Run, Unavailable, api
from farnode_provider.store import Store

DYING = [sys.executable, str(Path(__file__).with_name("dying.py"))]


def exit_code(client):
    return client.status_when("a", lambda status: status.stopped).containers[0].terminated.exit_code


def is_running(status):
    return status.containers[0].HasField("running")


def record_a_run(state, spec):
    """Leaves what a provider does that dies just before `launch`. Returns the run's directory."""
    store = Store(state)
    run = Run(HeldPod(spec, api.Revision(number=1)), "main", 0)
    store.save_spec(spec, run.pod.status.revision)
    store.claim(run)
    return store.run_directory(run)


def test_it_runs_once_whichever_step_the_provider_is_killed_at(directory):
    for step in itertools.count(1):
        here = directory / str(step)
        here.mkdir()
        spec = pod("a", f"echo ran >> {here}/runs; until [ -e {here}/go ]; do sleep 0.05; done")
        with closing(Example(here, command=DYING, DIE_AT=str(step))) as example:
            with suppress(grpc.RpcError):
                example.client.apply(spec)
            status = example.state / "pods/a/status"
            until(lambda status=status: example.process.poll() is not None or status.exists())
            example.kill()
            was_last_step = status.exists()

            (here / "go").touch()
            with closing(Example(here)) as successor:
                successor.client.apply(spec)
                assert exit_code(successor.client) == 0, f"killed at step {step}"
        assert (here / "runs").read_text() == "ran\n", f"killed at step {step}"
        if was_last_step:
            break
    assert step > 10


def test_a_run_that_ended_before_its_start_was_recorded_is_not_repeated(example, directory):
    example.client.apply(pod("a", f"echo ran >> {directory}/runs; exit 7"))
    assert exit_code(example.client) == 7
    example.kill()
    (example.state / "pods/a/status").unlink(missing_ok=True)
    example.start()
    assert exit_code(example.client) == 7
    assert (directory / "runs").read_text() == "ran\n"


@pytest.mark.parametrize("still_runs", [True, False])
def test_a_run_of_the_released_example_is_not_repeated(directory, still_runs):
    run = record_a_run(directory / "state", pod("a", f"touch {directory}/again"))
    (run / "job").write_text('[["true"], {}, "."]')
    os.mkfifo(run / "signals")
    (run / "exit").symlink_to("7")
    with (run / "log").open("ab") as log:
        fcntl.flock(log, fcntl.LOCK_EX if still_runs else fcntl.LOCK_UN)
        with closing(Example(directory)) as example:
            if still_runs:
                example.client.status_when("a", is_running)
                log.close()
            assert exit_code(example.client) == 7
    assert not (directory / "again").exists()


@pytest.mark.parametrize("ending", ["exit 0", "kill -9 $PPID; wait"], ids=["it exits", "its supervisor is killed"])
def test_nothing_of_a_finished_pod_goes_on_running(example, directory, ending):
    script = f"sleep 600 & echo $! > {directory}/pid; until [ -e {directory}/go ]; do sleep 0.05; done; {ending}"
    example.client.apply(pod("a", f"echo up; {script}"))
    example.client.status_when("a", is_running)
    until(lambda: example.client.logs("a"))
    (directory / "go").touch()
    exit_code(example.client)
    child = int((directory / "pid").read_text())
    try:
        until(lambda: not Path(f"/proc/{child}/cwd").exists())
    except AssertionError:
        os.kill(child, signal.SIGKILL)
        raise


class Counting(ContainerProvider):
    name = "counting"
    capabilities = (api.CAPABILITY_PODS,)
    launches = 0

    async def launch(self, run):
        self.launches += 1
        raise Unavailable("down")

    async def wait(self, run):
        return 7

    async def signal(self, run, number):
        pass


@pytest.mark.parametrize(("idempotent", "stopping", "launches"), [(False, False, 0), (True, False, 1), (True, True, 0)])
def test_a_launch_is_repeated_only_if_that_is_safe_and_wanted(serve, directory, idempotent, stopping, launches):
    class Declared(Counting):
        launch_is_idempotent = idempotent

    record_a_run(directory, pod("a"))
    if stopping:
        Store(directory).save_kill_at("a", 0.0)
    provider, client = serve(Declared, "--state-dir", str(directory))
    assert exit_code(client) == 7
    assert provider.launches == launches


def test_a_pod_is_stopped_and_removed_on_a_full_disk(serve, directory, monkeypatch):
    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    _, client = serve(Counting, "--state-dir", str(directory))
    client.apply(pod("a"))
    monkeypatch.setattr(Store, "save_kill_at", full)
    assert not client.StopPod(api.StopPodRequest(uid="a")).unknown
    client.remove("a")
    assert client.snapshot() == {}


def test_a_pod_that_is_admitted_during_shutdown_is_left_to_the_next_process(directory):
    async def admit_late():
        flags = Flags()
        Counting.add_flags(flags)
        provider = Counting(flags.parse(["--state-dir", str(directory)]))
        await provider.recover()
        await provider.close()
        await provider.start(HeldPod(pod("a"), api.Revision(number=1)))
        await asyncio.wait([provider._lifecycles["a"].task])

    asyncio.run(admit_late())
    assert [path.name for path in (directory / "pods/a").iterdir()] == ["spec"]
