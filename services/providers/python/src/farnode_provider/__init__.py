"""Write a farnode provider: subclass `ContainerProvider` or `Provider`, and pass the class to `main`.

    calls ─▶ server, rpc ─▶ services ─┬─▶ mutations ─▶ your Provider ─▶ HeldPod.report ─▶ feed ─▶ watches
                                      └─▶ streams, logs ─▶ your Provider

A `Provider` holds a `HeldPod` for each pod, and a `Feed` each of nodes, pods' statuses and objects, all in memory.
A `ContainerProvider` also records its pods on disk, through `store`, and gives each a `Lifecycle`: a task that
launches, awaits and signals its containers. A *run* is one start of one container.
"""

from . import api
from .containers import ContainerProvider
from .errors import (
    FailedPrecondition,
    InvalidArgument,
    NotFound,
    ProviderError,
    ResourceExhausted,
    Unavailable,
)
from .flags import Flags
from .pod import HeldPod, Run
from .provider import Output, Provider
from .server import main

__all__ = [
    "ContainerProvider",
    "FailedPrecondition",
    "Flags",
    "HeldPod",
    "InvalidArgument",
    "NotFound",
    "Output",
    "Provider",
    "ProviderError",
    "ResourceExhausted",
    "Run",
    "Unavailable",
    "api",
    "main",
]
