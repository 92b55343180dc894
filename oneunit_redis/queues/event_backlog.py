"""Lets an event reader keep up with a busy stream, at one round trip for each page.

Redis may run a whole bulk add during each round trip, and the stream holds only a few bulks.
"""

import asyncio
from dataclasses import dataclass

from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.event_pages import EventPage, position, read_page
from oneunit_redis.runtime.tasks import start_task

FEW_EVENTS = 10
"""XREAD cannot be bounded in bytes, so it takes only this many events. A stream that has more is read in pages."""
_TURNS_TO_SEND = 3
"""The turns of the event loop that `read_page` needs to write its commands."""


@dataclass(slots=True)
class Backlog:
    """What a reader knows about the events of one stream that it has yet to read."""

    is_behind: bool = False
    """Whether the next read should be `next_page`, and not an XREAD."""
    small_until: bytes | None = None
    """An id up to which the events are taken to be small."""
    may_be_large: bool = False
    """Whether the stream must be measured before its next page is read, whatever `small_until` says."""
    _ahead: tuple[bytes, asyncio.Task[EventPage]] | None = None
    """The id that the next page follows, and the read of that page, if it has started."""

    async def next_page(self, backend: Backend, after: bytes, max_bytes: int, read_ahead: bool) -> EventPage:
        """Returns the events that follow `after`. With `read_ahead`, Redis reads on while the caller handles them."""
        self.is_behind = False
        try:
            ahead = self._ahead and self._ahead[0] == after and self._ahead[1]
            page = await (ahead or read_page(backend, after, max_bytes, self._known_small()))
        except Exception:
            self.may_be_large = True  # The reply may have been too large for the server's buffers.
            raise
        finally:
            self.cancel()
        last = page.entries[-1][0] if page.entries else after
        self.small_until, self.may_be_large = page.small_until, page.small_until is None
        self.is_behind = len(page.entries) >= FEW_EVENTS or position(last) < position(page.small_until or last)
        if self.is_behind and read_ahead:
            self._ahead = last, start_task(read_page(backend, last, max_bytes, self._known_small()))
            for _ in range(_TURNS_TO_SEND):
                await asyncio.sleep(0)
        return page

    def cancel(self) -> None:
        """Drops the page that is being read ahead, and its error if it has one."""
        if self._ahead:
            self._ahead[1].cancel()  # This also keeps asyncio from logging the error of a task that has ended.
        self._ahead = None

    def _known_small(self) -> bytes | None:
        return None if self.may_be_large else self.small_until
