"""A blocking client of the contract, and things to send with it."""

import time
from collections.abc import Callable

import grpc
from google.protobuf import descriptor_pool, message_factory

from farnode_provider import api

DEADLINE = 30


class Client:
    """`client.ApplyPod(request)` and so on."""

    def __init__(self, channel: grpc.Channel):
        self.channel = channel
        for name in "Node", "Pod", "Stream", "Object":
            service = descriptor_pool.Default().FindServiceByName(f"farnode.provider.v1.{name}Provider")
            for method in service.methods:
                setattr(self, method.name, self._call(service, method))

    def _call(self, service, method):
        kind = "_".join("stream" if each else "unary" for each in (method.client_streaming, method.server_streaming))
        call = getattr(self.channel, kind)(
            f"/{service.full_name}/{method.name}",
            lambda request: request.SerializeToString(),
            message_factory.GetMessageClass(method.output_type).FromString,
        )
        empty = message_factory.GetMessageClass(method.input_type)
        return lambda request=None, timeout=DEADLINE: call(empty() if request is None else request, timeout=timeout)

    def apply(self, pod: api.Pod, number: int = 1, token: int = 0, timeout: float = DEADLINE, **more):
        revision = api.Revision(number=number, digest=f"digest-{number}")
        return self.ApplyPod(api.ApplyPodRequest(pod=pod, revision=revision, fencing_token=token, **more), timeout)

    def greet(self, cluster_id: str):
        return self.GetInfo(api.GetInfoRequest(cluster_id=cluster_id))

    def stop(self, uid: str, grace: int = 0):
        return self.StopPod(api.StopPodRequest(uid=uid, grace_period={"seconds": grace}))

    def remove(self, uid: str):
        return self.RemovePod(api.RemovePodRequest(uid=uid))

    def snapshot(self) -> dict[str, api.PodStatus]:
        pods, watch = {}, self.WatchPods()
        for response in watch:
            pods |= {pod.uid: pod for pod in response.pods}
            if response.snapshot_complete:
                watch.cancel()
                return pods
        raise AssertionError("the watch ended before its marker")

    def status_when(self, uid: str, reached: Callable[[api.PodStatus], object]) -> api.PodStatus:
        watch = self.WatchPods()
        try:
            return next(pod for response in watch for pod in response.pods if pod.uid == uid and reached(pod))
        finally:
            watch.cancel()

    def logs(self, uid: str, container: str = "main", **options) -> bytes:
        return b"".join(each.data for each in self.Logs(api.LogsRequest(uid=uid, container=container, **options)))


def shell(script: str, name: str = "main", **more) -> api.Container:
    return api.Container(name=name, command=["sh", "-c", script], **more)


def pod(uid: str, script: str = "true", **more) -> api.Pod:
    fields = {"containers": [shell(script)], "restart_policy": api.RESTART_POLICY_NEVER, "name": "same"} | more
    return api.Pod(uid=uid, namespace="default", node_name="python", **fields)


def code_of(call: Callable[[], object]) -> str:
    try:
        answer = call()
        if hasattr(answer, "__next__"):
            next(answer, None)
            answer.cancel()
    except grpc.RpcError as error:
        return error.code().name
    return "OK"


def until(condition: Callable[[], object], seconds: float = DEADLINE):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, f"not true within {seconds} s"
        time.sleep(0.02)
    return result
