"""Write a farnode provider: subclass `ContainerProvider` or `Provider`, and pass the class to `main`."""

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
