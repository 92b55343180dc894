"""Lets an event reader keep up with a busy stream, at one round trip for each page.

Redis may run a whole bulk add during each round trip, and the stream holds only a few bulks.
"""

import asyncio
from typing import NamedTuple

from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.event_pages import Entry, EventPage, position, read_page
from oneunit_redis.runtime.tasks import start_task

FEW_EVENTS = 10
"""XREAD cannot be bounded in bytes, so it takes only this many events. A stream that has more is read in pages."""
_SMALL_EVENT_BYTES = 1000
_TURNS_TO_SEND = 3
"""The turns of the event loop that `read_page` needs to write its commands."""


class _ReadAhead(NamedTuple):
    after: bytes
    page: asyncio.Task[EventPage]


class Backlog:
    """What a reader knows about the events of one stream that it has yet to read."""

    def __init__(self) -> None:
        self.is_behind = False
        """Whether the next read should be `next_page`, and not an XREAD. A read that fails leaves it true."""
        self.may_be_large = False
        """Whether the stream must be measured before its next page is read."""
        self._small_until: bytes | None = None
        self._ahead: _ReadAhead | None = None

    def fall_behind(self, entries: list[Entry]) -> None:
        """Takes the events of an XREAD that was full, as a sample of those that `next_page` will read."""
        self.is_behind, self._small_until = True, entries[-1][0]
        self.may_be_large |= any(sum(map(len, fields)) > _SMALL_EVENT_BYTES for _, fields in entries)

    async def next_page(self, backend: Backend, after: bytes, max_bytes: int, read_ahead: bool) -> EventPage:
        """Returns the events that follow `after`. With `read_ahead`, Redis reads on while the caller handles them."""
        try:
            if self._ahead and self._ahead.after == after:
                page = await self._ahead.page
            else:
                page = await self._read(backend, after, max_bytes)
        finally:
            self.cancel()
        last = page.entries[-1][0] if page.entries else after
        self._small_until, self.may_be_large = page.newest_if_small, not page.newest_if_small
        self.is_behind = len(page.entries) >= FEW_EVENTS or position(last) < position(page.newest_if_small or last)
        if self.is_behind and read_ahead:
            self._ahead = _ReadAhead(last, start_task(self._read(backend, last, max_bytes)))
            for _ in range(_TURNS_TO_SEND):
                await asyncio.sleep(0)
        return page

    def cancel(self) -> None:
        """Drops the page that is being read ahead, and its error if it has one."""
        if self._ahead:
            self._ahead.page.cancel()  # This also keeps asyncio from logging the error of a task that has ended.
        self._ahead = None

    async def _read(self, backend: Backend, after: bytes, max_bytes: int) -> EventPage:
        small_until, self._small_until = self._small_until, None  # After a failed read, the next one measures first.
        return await read_page(backend, after, max_bytes, None if self.may_be_large else small_until)
