"""Server reflection, as v1 and as v1alpha."""

from collections.abc import Callable, Iterable
from typing import Any

from google.protobuf import descriptor_pool, text_format
from google.protobuf.descriptor_pb2 import FileDescriptorProto
from grpc_reflection.v1alpha import reflection, reflection_pb2

SERVICES = ("grpc.reflection.v1.ServerReflection", "grpc.reflection.v1alpha.ServerReflection")


def register_v1() -> None:
    """grpcio ships only v1alpha. v1 is the same under another name."""
    pool = descriptor_pool.Default()
    try:
        pool.FindServiceByName(SERVICES[0])
    except KeyError:
        alpha = text_format.MessageToString(FileDescriptorProto.FromString(reflection_pb2.DESCRIPTOR.serialized_pb))
        pool.Add(text_format.Parse(alpha.replace("v1alpha", "v1"), FileDescriptorProto()))


def calls(services: Iterable[str]) -> dict[str, dict[str, Callable[[Any], Any]]]:
    """The handlers of both reflection services, which list these services and themselves."""
    register_v1()
    listed = [*services, *SERVICES]
    servicer: Any = reflection.aio.ReflectionServicer(listed)

    async def as_alpha(requests: Any) -> Any:
        async for request in requests:
            alpha = reflection_pb2.ServerReflectionRequest.FromString(request.SerializeToString())
            # The pool cannot find a method by name, but its service is in the same file.
            if (service := alpha.file_containing_symbol.rpartition(".")[0]) in listed:
                alpha.file_containing_symbol = service
            yield alpha

    def info(requests: Any) -> Any:
        return servicer.ServerReflectionInfo(as_alpha(requests), None)

    return {service: {"ServerReflectionInfo": info} for service in SERVICES}
