"""Where a server listens."""

import ipaddress
import os
import socket
from argparse import ArgumentTypeError
from dataclasses import dataclass

import grpc

from .errors import ProviderError


@dataclass(frozen=True)
class Address:
    """A Unix socket if `path` is set, and otherwise a host and a port."""

    path: str = ""
    host: str = ""
    port: int = 0

    @classmethod
    def parse(cls, text: str) -> "Address":
        if text.startswith("unix:"):
            if path := text.removeprefix("unix:").removeprefix("//"):
                return cls(path=path)
        else:
            host, _, port = text.rpartition(":")
            if host and port.isdecimal() and int(port) < 65536:
                return cls(host=host, port=int(port))
        raise ArgumentTypeError(f"{text!r} is neither HOST:PORT nor unix:PATH")

    def __str__(self) -> str:
        return f"unix:{self.path}" if self.path else f"{self.host}:{self.port}"

    @property
    def local(self) -> bool:
        """Only this machine can reach it."""
        if self.path or self.host == "localhost":
            return True
        try:
            return ipaddress.ip_address(self.host.strip("[]")).is_loopback
        except ValueError:
            return False

    def bind(self, server: grpc.aio.Server, credentials: grpc.ServerCredentials | None) -> "Address":
        """Returns the address, with the port that was chosen for port 0."""
        # gRPC replaces a socket file even if somebody serves on it.
        if self.path and _is_served(self.path):
            raise ProviderError(f"cannot listen on {self}: another server does")

        # The umask makes a socket file private from its first instant.
        umask = os.umask(0o177)
        try:
            target = str(self)
            port = server.add_secure_port(target, credentials) if credentials else server.add_insecure_port(target)
        except RuntimeError:
            cause = "its directory is missing or closed, or it is too long" if self.path else "it is taken or not local"
            raise ProviderError(f"cannot listen on {self}: {cause}") from None
        finally:
            os.umask(umask)
        return self if self.path else Address(host=self.host, port=port)


def _is_served(path: str) -> bool:
    with socket.socket(socket.AF_UNIX) as probe:
        probe.settimeout(1)
        try:
            probe.connect(path)
        except OSError:
            return False
    return True
