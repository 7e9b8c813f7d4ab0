"""Turns plain coroutines and generators into gRPC handlers."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import aclosing
from typing import Any

import grpc
from google.protobuf import descriptor_pool, message_factory

from .errors import cut, publishable

Context = grpc.aio.ServicerContext[Any, Any]
Admit = Callable[[Context], Awaitable[None]]

# The key says whether the client streams, and whether the server does.
_KINDS: dict[tuple[bool, bool], Callable[..., Any]] = {
    (False, False): grpc.unary_unary_rpc_method_handler,
    (False, True): grpc.unary_stream_rpc_method_handler,
    (True, True): grpc.stream_stream_rpc_method_handler,
}


def handlers(service: str, calls: Mapping[str, Callable[[Any], Any]], admit: Admit) -> grpc.GenericRpcHandler:
    """The gRPC handlers of a service, from its calls by name.

    `admit` is awaited before each call, and may delay or refuse it. A stream yields None to send its headers early.
    """
    methods = {}
    for name, call in calls.items():
        method = descriptor_pool.Default().FindServiceByName(service).methods_by_name[name]
        methods[name] = _KINDS[method.client_streaming, method.server_streaming](
            _guarded(name, call, method.server_streaming, admit),
            request_deserializer=message_factory.GetMessageClass(method.input_type).FromString,
            response_serializer=lambda response: response.SerializeToString(),
        )
    return grpc.method_handlers_generic_handler(service, methods)


def _guarded(name: str, call: Callable[[Any], Any], streams: bool, admit: Admit) -> Callable[[Any, Context], Any]:
    """Wraps a call so that it is admitted first, and its errors become status codes."""

    async def handle(request: Any, context: Context) -> Any:
        try:
            await admit(context)
            if not streams:
                return await call(request)
            # gRPC would leave a generator's clean-up to the garbage collector when the caller leaves.
            async with aclosing(call(request)) as responses:
                async for response in responses:
                    if response is None:
                        await context.send_initial_metadata(())
                    else:
                        await context.write(response)
        except grpc.aio.InternalError:
            # A write found the caller gone.
            return None
        except Exception as error:
            shown = publishable(error, name)
            await context.abort(shown.code, cut(str(shown)))

    return handle
