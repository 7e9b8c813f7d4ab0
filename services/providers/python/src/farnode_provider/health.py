"""The standard gRPC health service, with one status for all of the provider's services."""

import asyncio
from collections.abc import AsyncGenerator, Collection

from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from .errors import NotFound

SERVICE = "grpc.health.v1.Health"


class Health:
    def __init__(self, services: Collection[str]) -> None:
        self._services = {"", *services}
        self._serving = False
        self._changed = asyncio.Event()

    def set(self, serving: bool) -> None:
        self._serving = serving
        self._changed.set()
        self._changed = asyncio.Event()

    async def check(self, request: HealthCheckRequest) -> HealthCheckResponse:
        if request.service not in self._services:
            raise NotFound(f"there is no service {request.service!r}")
        return self._answer(request.service)

    async def watch(self, request: HealthCheckRequest) -> AsyncGenerator[HealthCheckResponse, None]:
        while True:
            changed = self._changed
            yield self._answer(request.service)
            await changed.wait()

    def _answer(self, service: str) -> HealthCheckResponse:
        if service not in self._services:
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        if self._serving:
            return HealthCheckResponse(status=HealthCheckResponse.SERVING)
        return HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING)
