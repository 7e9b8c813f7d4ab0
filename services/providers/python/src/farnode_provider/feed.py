"""The snapshot-then-changes stream behind every watch."""

import asyncio
from collections.abc import AsyncGenerator, Iterable, Iterator
from copy import deepcopy
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from google.protobuf.message import Message

from .errors import ResourceExhausted, Unavailable

MAX_RESPONSE_BYTES = 16 << 20
PAGE_BYTES = 1 << 20
# An allowance for the tag and the length that come before each entry of a page.
_FRAMING_BYTES = 8

T = TypeVar("T", bound=Message)


@dataclass
class Page(Generic[T]):
    """One message of a watch. `complete` marks the end of the snapshot."""

    items: list[T] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    complete: bool = False


@dataclass(eq=False)
class _Watcher:
    # Only keys are queued, so a slow reader skips outdated states and holds nobody up.
    changed: set[str] = field(default_factory=set)
    wake: asyncio.Event = field(default_factory=asyncio.Event)
    dropped_because: str = ""


class Feed(Generic[T]):
    """The newest item of each key, and those who watch them. `what` names the items in errors."""

    def __init__(self, what: str, limit: int) -> None:
        self._what = what
        self._limit = limit
        self._items: dict[str, T] = {}
        self._watchers: set[_Watcher] = set()
        self._closed = False

    def __contains__(self, key: str) -> bool:
        return key in self._items

    def room(self) -> int:
        """How many more items it takes."""
        return self._limit - len(self._items)

    def require_room(self, key: str) -> None:
        if key not in self._items and len(self._items) >= self._limit:
            raise ResourceExhausted(f"a provider has at most {self._limit} {self._what}")

    def put(self, key: str, item: T) -> None:
        if self._items.get(key) == item:
            return
        self.require_room(key)
        # The item must fit in a response even as the last of a page that is all but full.
        if item.ByteSize() > MAX_RESPONSE_BYTES - 2 * PAGE_BYTES:
            raise ResourceExhausted(f"{key!r} takes {item.ByteSize()} bytes, too many for a watch of {self._what}")
        self._items[key] = deepcopy(item)
        self._notify(key)

    def remove(self, key: str) -> None:
        if self._items.pop(key, None) is not None:
            self._notify(key)

    def close(self) -> None:
        self._closed = True
        for watcher in self._watchers:
            watcher.wake.set()

    def drop_watchers(self, reason: str) -> None:
        """Ends the watches that are open now."""
        for watcher in list(self._watchers):
            self._drop(watcher, reason)

    async def watch(self) -> AsyncGenerator[Page[T], None]:
        """Yields a snapshot and then changes. Raises `Unavailable` at shutdown, or if the reader falls far behind."""
        watcher = _Watcher()
        self._watchers.add(watcher)
        try:
            snapshot = list(_paginate(self._items.items()))
            snapshot[-1].complete = True
            for page in snapshot:
                yield page

            while not self._closed:
                await watcher.wake.wait()
                watcher.wake.clear()
                if watcher.dropped_because:
                    raise Unavailable(watcher.dropped_because)
                if not watcher.changed:
                    continue
                changes = [(key, self._items.get(key)) for key in watcher.changed]
                watcher.changed.clear()
                for page in _paginate(changes):
                    yield page
            raise Unavailable("the provider is shutting down")
        finally:
            self._watchers.discard(watcher)

    def _notify(self, key: str) -> None:
        for watcher in list(self._watchers):
            watcher.changed.add(key)
            watcher.wake.set()
            if len(watcher.changed) > 2 * self._limit:
                self._drop(watcher, "the caller fell too far behind; watch again")

    def _drop(self, watcher: _Watcher, reason: str) -> None:
        self._watchers.remove(watcher)
        watcher.dropped_because = reason
        watcher.wake.set()


def _paginate(changes: Iterable[tuple[str, T | None]]) -> Iterator[Page[T]]:
    """Yields at least one page. None stands for a removal."""
    page: Page[T] = Page()
    size = 0
    for key, item in changes:
        if size >= PAGE_BYTES:
            yield page
            page = Page()
            size = 0
        if item is None:
            page.removed.append(key)
            size += _FRAMING_BYTES + len(key)
        else:
            page.items.append(item)
            size += _FRAMING_BYTES + item.ByteSize()
    yield page
