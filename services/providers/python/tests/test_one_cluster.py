"""A provider serves one cluster for as long as it holds pods."""

from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest
from client import code_of, pod, until
from test_bookkeeping import Notes


def test_a_second_cluster_is_refused_until_the_pods_are_gone_even_after_a_restart(example):
    example.client.greet("first")
    example.client.apply(pod("a"))
    example.kill()
    example.start()
    with pytest.raises(grpc.RpcError, match=r"first.*second.*delete the pods.*another state directory") as refusal:
        example.client.greet("second")
    assert refusal.value.code().name == "FAILED_PRECONDITION"
    example.client.greet("")
    example.client.greet("first")

    example.client.remove("a")
    example.client.greet("second")
    example.client.apply(pod("b"))
    assert code_of(lambda: example.client.greet("first")) == "FAILED_PRECONDITION"


@pytest.mark.parametrize("can_record", [True, False])
def test_pods_with_no_cluster_on_record_belong_to_the_first_that_calls(example, can_record):
    example.client.apply(pod("a"))
    example.kill()
    assert sorted(path.name for path in example.state.iterdir()) == ["lock", "pods"]
    if not can_record:
        (example.state / "cluster.new").mkdir()
    example.start()
    example.client.greet("first")
    assert code_of(lambda: example.client.greet("second")) == "FAILED_PRECONDITION"


def test_a_cluster_that_is_displaced_must_connect_again(serve):
    _, client = serve(Notes)
    client.greet("first")
    watch = client.WatchPods()
    next(watch)
    client.greet("second")
    with pytest.raises(grpc.RpcError, match="now serves the cluster"):
        next(watch)


def test_a_pod_that_is_being_started_counts(serve):
    class Slow(Notes):
        async def start(self, pod):
            self.calls.append("starting")
            await super().start(pod)

    notes, client = serve(Slow)
    client.greet("first")
    notes.gate.clear()
    with ThreadPoolExecutor() as threads:
        threads.submit(client.apply, pod("a"))
        until(lambda: notes.calls)
        code = code_of(lambda: client.greet("second"))
        notes.gate.set()
    assert code == "FAILED_PRECONDITION"


def test_an_authors_own_greet_decides_alone(serve):
    class Shared(Notes):
        async def greet(self, cluster_id):
            await super().greet(cluster_id)

    _, client = serve(Shared)
    client.greet("first")
    client.apply(pod("a"))
    assert code_of(lambda: client.greet("second")) == "OK"
