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

T = TypeVar("T", bound=Message)


@dataclass
class Page(Generic[T]):
    items: list[T] = field(default_factory=list)
    removed: list[str] = field(default_factory=list)
    complete: bool = False


@dataclass(eq=False)
class _Watcher:
    # Only keys are queued, so a slow reader skips outdated states and holds nobody up.
    changed: set[str] = field(default_factory=set)
    wake: asyncio.Event = field(default_factory=asyncio.Event)


class Feed(Generic[T]):
    def __init__(self, what: str, limit: int) -> None:
        self._what = what
        self._limit = limit
        self._items: dict[str, T] = {}
        self._watchers: set[_Watcher] = set()
        self._closed = False

    def require_room(self, key: str) -> None:
        if key not in self._items and len(self._items) >= self._limit:
            raise ResourceExhausted(f"a provider has at most {self._limit} {self._what}")

    def put(self, key: str, item: T) -> None:
        if self._items.get(key) == item:
            return
        self.require_room(key)
        # It may be the last item of a page that is all but full.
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

    async def watch(self) -> AsyncGenerator[Page[T], None]:
        watcher = _Watcher()
        self._watchers.add(watcher)
        try:
            *pages, last = _paginate(self._items.items())
            last.complete = True
            for page in (*pages, last):
                yield page
            while not self._closed:
                await watcher.wake.wait()
                watcher.wake.clear()
                if watcher not in self._watchers:
                    raise Unavailable("the caller fell too far behind; watch again")
                changes = [(key, self._items.get(key)) for key in watcher.changed]
                watcher.changed.clear()
                for page in _paginate(changes) if changes else ():
                    yield page
            raise Unavailable("the provider is shutting down")
        finally:
            self._watchers.discard(watcher)

    def _notify(self, key: str) -> None:
        for watcher in list(self._watchers):
            watcher.changed.add(key)
            watcher.wake.set()
            if len(watcher.changed) > 2 * self._limit:
                self._watchers.remove(watcher)


def _paginate(changes: Iterable[tuple[str, T | None]]) -> Iterator[Page[T]]:
    """Yields at least one page. None stands for a removal."""
    page: Page[T] = Page()
    size = 0
    for key, item in changes:
        if size >= PAGE_BYTES:
            yield page
            page, size = Page(), 0
        if item is None:
            page.removed.append(key)
        else:
            page.items.append(item)
        size += 8 + (len(key) if item is None else item.ByteSize())
    yield page
