"""Flags that each have a FARNODE_* variable."""

import os
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from .address import Address

DEFAULT_PEERS = "farnode-node-controller,farnode-sync,farnode-admin"
LOG_LEVELS = {"error": 40, "warn": 30, "info": 20, "debug": 10, "trace": 10}


class Flags:
    """A provider's command line. It begins with the flags that every farnode server has."""

    def __init__(self, description: str | None = None) -> None:
        self._parser = ArgumentParser(description=description, allow_abbrev=False)
        self.add("--listen", "HOST:PORT or unix:PATH", "127.0.0.1:7450", Address.parse)
        self.add("--tls-cert-file", "the server's certificate, in PEM", type=Path)
        self.add("--tls-key-file", "its key", type=Path)
        self.add("--tls-ca-file", "the authorities that sign clients' certificates", type=Path)
        peers_help = f"DNS names of the certificates that may call (FARNODE_ALLOW_PEER; default {DEFAULT_PEERS})"
        self._parser.add_argument("--allow-peer", action="append", help=peers_help)
        self.add("--insecure", "listen beyond loopback without TLS", "false", _switch, nargs="?", const=True)
        self.add("--log-level", ", ".join(LOG_LEVELS), "info", _log_level)

    def add(
        self,
        flag: str,
        help: str,
        default: str | None = None,
        type: Callable[[str], Any] = str,
        *,
        required: bool = False,
        **more: Any,
    ) -> None:
        """Adds a flag. `--state-dir` falls back on FARNODE_STATE_DIR, and becomes `options.state_dir`."""
        variable = "FARNODE_" + flag.removeprefix("--").replace("-", "_").upper()
        help += f" ({variable}; default {default})" if default else f" ({variable})"
        value = os.environ.get(variable) or default
        required = required and value is None
        self._parser.add_argument(flag, help=help, default=value, type=type, required=required, **more)

    def parse(self, argv: Sequence[str] | None) -> Namespace:
        """Reads the command line and the variables. If they are invalid, it says why and exits."""
        options = self._parser.parse_args(argv)
        peers = options.allow_peer or [os.environ.get("FARNODE_ALLOW_PEER") or DEFAULT_PEERS]
        options.allow_peer = {name.strip() for name in ",".join(peers).split(",")} - {""}

        missing = [f"--tls-{part}-file" for part in ("cert", "key", "ca") if not getattr(options, f"tls_{part}_file")]
        if 0 < len(missing) < 3:
            self._parser.error(f"TLS also needs {' and '.join(missing)}")
        if missing and not options.listen.local and not options.insecure:
            self._parser.error(f"{options.listen} is not loopback: give {', '.join(missing)}, or else --insecure")
        return options


def _switch(text: str) -> bool:
    if text.lower() not in ("true", "false", "1", "0"):
        raise ArgumentTypeError(f"{text!r} is neither true nor false")
    return text.lower() in ("true", "1")


def _log_level(text: str) -> int:
    if text not in LOG_LEVELS:
        raise ArgumentTypeError(f"{text!r} is not one of {', '.join(LOG_LEVELS)}")
    return LOG_LEVELS[text]
