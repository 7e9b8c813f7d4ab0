"""Log options and the other streams, against a back end with scripted output."""

import asyncio
import threading

import pytest
from client import code_of, pod, shell

from farnode_provider import Output, Provider, api

PRINTED = [(1, b"a\nb"), (2, b"c\nd\n"), (3, b"e")]


class Scripted(Provider):
    name = "scripted"
    capabilities = (api.CAPABILITY_PODS, api.CAPABILITY_LOGS, api.CAPABILITY_EXEC, api.CAPABILITY_PORT_FORWARD)

    async def start(self, pod):
        self.printed, self.closed = list(PRINTED), threading.Event()
        pod.running("main")

    async def logs(self, run, position):
        for index, (second, data) in enumerate(self.printed[position:], position + 1):
            yield Output(second * 10**9 + 5, data, index)

    async def exec(self, run, start, inputs):
        try:
            async for each in inputs:
                yield api.ProcessOutput(stdout=each.stdin)
            if start.command == ["linger"]:
                await asyncio.Event().wait()
            yield api.ProcessOutput(exit_code=0)
        finally:
            self.closed.set()

    async def port_forward(self, pod, port, data):
        async for each in data:
            yield b"%d %s" % (port, each)


@pytest.fixture
def scripted(serve):
    provider, client = serve(Scripted)
    client.apply(pod("a", containers=[shell(""), shell("", "late")]))
    return provider, client


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, b"a\nbc\nd\ne"),
        ({"tail_lines": 0}, b""),
        ({"tail_lines": 3}, b"bc\nd\ne"),
        ({"tail_lines": 99}, b"a\nbc\nd\ne"),
        ({"since": {"seconds": 2}}, b"d\ne"),
        ({"tail_lines": 1, "since": {"seconds": 2}}, b"e"),
        (
            {"tail_lines": 3, "timestamps": True},
            b"1970-01-01T00:00:01.000000005Z bc\n1970-01-01T00:00:02.000000005Z d\n1970-01-01T00:00:03.000000005Z e",
        ),
    ],
)
def test_log_options_work_on_whole_lines(scripted, options, expected):
    assert scripted[1].logs("a", **options) == expected


def test_a_follower_gets_the_last_output_in_small_messages_and_ends_with_the_run(scripted, loop):
    provider, client = scripted
    follower = client.Logs(api.LogsRequest(uid="a", container="main", follow=True))
    assert [next(follower).data for _ in PRINTED] == [data for _, data in PRINTED]
    provider.printed.append((4, b"x" * (3 << 20)))
    loop.call_soon_threadsafe(provider.pods["a"].terminated, "main", 0)
    sizes = [len(response.data) for response in follower]
    assert sum(sizes) == 3 << 20
    assert max(sizes) < 1 << 20


def test_logs_that_do_not_exist(scripted):
    _, client = scripted
    assert code_of(lambda: client.logs("nobody")) == "NOT_FOUND"
    assert code_of(lambda: client.logs("a", "nothing")) == "NOT_FOUND"
    assert code_of(lambda: client.logs("a", "late")) == "FAILED_PRECONDITION"
    assert code_of(lambda: client.logs("a", previous=True)) == "FAILED_PRECONDITION"


def exec_requests(container="main", command="cat"):
    start = api.ProcessStart(uid="a", container=container, command=[command])
    return [api.ExecRequest(input={"start": start}), api.ExecRequest(input={"stdin": b"hi"})]


def test_exec_needs_a_start_and_a_running_container(scripted):
    _, client = scripted
    outputs = [response.output for response in client.Exec(iter(exec_requests()))]
    assert outputs == [api.ProcessOutput(stdout=b"hi"), api.ProcessOutput(exit_code=0)]
    assert code_of(lambda: client.Exec(iter(exec_requests()[1:]))) == "INVALID_ARGUMENT"
    assert code_of(lambda: client.Exec(iter(exec_requests("late")[:1]))) == "FAILED_PRECONDITION"


def test_leaving_closes_the_providers_generator(scripted):
    provider, client = scripted
    call = client.Exec(iter(exec_requests(command="linger")))
    next(call)
    assert not provider.closed.is_set()
    call.cancel()
    assert provider.closed.wait(30)


def test_port_forward_carries_bytes_to_a_valid_port(scripted):
    _, client = scripted
    requests = [api.PortForwardRequest(uid="a", port=80), api.PortForwardRequest(data=b"hi")]
    assert [response.data for response in client.PortForward(iter(requests))] == [b"80 hi"]
    too_high = [api.PortForwardRequest(uid="a", port=65536)]
    assert code_of(lambda: client.PortForward(iter(too_high))) == "INVALID_ARGUMENT"


def test_headers_come_before_any_output(scripted):
    provider, client = scripted
    provider.printed.clear()
    leave = threading.Event()

    def only(request):
        yield request
        leave.wait()

    calls = [
        client.Logs(api.LogsRequest(uid="a", container="main", follow=True)),
        client.Exec(only(exec_requests()[0])),
        client.PortForward(only(api.PortForwardRequest(uid="a", port=80))),
    ]
    try:
        for call in calls:
            # Without headers, this returns only when the deadline has ended the call.
            call.initial_metadata()
            assert call.is_active()
    finally:
        leave.set()
        for call in calls:
            call.cancel()
