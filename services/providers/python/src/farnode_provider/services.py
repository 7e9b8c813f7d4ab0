"""The contract's calls, by name."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

from . import api
from .capabilities import require, require_objects
from .mutations import Mutations
from .provider import Provider
from .streams import Streams


class Services:
    def __init__(self, provider: Provider) -> None:
        self._provider = provider
        self.mutations = Mutations(provider)

    def calls(self) -> dict[str, dict[str, Callable[[Any], Any]]]:
        mutations, streams = self.mutations, Streams(self._provider)
        return {
            "farnode.provider.v1.NodeProvider": {
                "GetInfo": self.get_info,
                "Ping": self.ping,
                "WatchNodes": self.watch_nodes,
            },
            "farnode.provider.v1.PodProvider": {
                "ApplyPod": mutations.apply_pod,
                "StopPod": mutations.stop_pod,
                "RemovePod": mutations.remove_pod,
                "WatchPods": self.watch_pods,
            },
            "farnode.provider.v1.StreamProvider": {
                "Logs": streams.logs,
                "Exec": streams.exec,
                "Attach": streams.attach,
                "PortForward": streams.port_forward,
                "Stats": streams.stats,
            },
            "farnode.provider.v1.ObjectProvider": {
                "ApplyObject": mutations.apply_object,
                "DeleteObject": mutations.delete_object,
                "WatchObjects": self.watch_objects,
            },
        }

    def end_watches(self) -> None:
        for feed in self._provider._node_feed, self._provider._pod_feed, self._provider._object_feed:
            feed.close()

    async def get_info(self, request: api.GetInfoRequest) -> api.GetInfoResponse:
        provider = self._provider
        await provider.greet(request.cluster_id)
        return api.GetInfoResponse(
            name=provider.name,
            version=provider.version,
            capabilities=sorted(set(provider.capabilities)),
            volume_types=provider.volume_types,
        )

    async def ping(self, _: api.PingRequest) -> api.PingResponse:
        await self._provider.ping()
        return api.PingResponse()

    async def watch_nodes(self, _: api.WatchNodesRequest) -> AsyncGenerator[api.WatchNodesResponse, None]:
        async with aclosing(self._provider._node_feed.watch()) as pages:
            async for page in pages:
                yield api.WatchNodesResponse(nodes=page.items, withdrawn=page.removed, snapshot_complete=page.complete)

    async def watch_pods(self, _: api.WatchPodsRequest) -> AsyncGenerator[api.WatchPodsResponse, None]:
        require(self._provider, api.CAPABILITY_PODS)
        async with aclosing(self._provider._pod_feed.watch()) as pages:
            async for page in pages:
                yield api.WatchPodsResponse(pods=page.items, removed=page.removed, snapshot_complete=page.complete)

    async def watch_objects(self, _: api.WatchObjectsRequest) -> AsyncGenerator[api.WatchObjectsResponse, None]:
        require_objects(self._provider)
        async with aclosing(self._provider._object_feed.watch()) as pages:
            async for page in pages:
                yield api.WatchObjectsResponse(
                    objects=page.items, removed=page.removed, snapshot_complete=page.complete
                )
