"""Reads a queue's event stream in pages that are bounded in bytes."""

import asyncio
import re
from typing import NamedTuple, TypeAlias

from oneunit_redis.errors import InvalidOptionError, OutcomeUnknownError
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.stored import as_text

Entry: TypeAlias = tuple[bytes, list[bytes]]
"""An event's id, and then its fields and values in turn."""

PAGE_BYTES = 4 * 1024 * 1024
_PAGE_EVENTS = 20_000
"""The most events in a page. It is more than a stream holds by default, so a reader keeps up with a large bulk add."""
_UNMEASURED_MS = 50
"""A page may also hold the events that were added within this many milliseconds of a small one."""
_EVENT_ID = re.compile(r"[0-9]{1,19}(-[0-9]{1,19})?")


class Position(NamedTuple):
    """An event's id, as numbers that compare in the stream's order."""

    millisecond: int
    sequence: int


class EventPage(NamedTuple):
    entries: list[Entry]
    from_head: bool
    """Whether the stream has nothing at or before the id that the page follows."""
    newest_if_small: bytes | None = None
    """The stream's newest id, if the whole stream was small enough for one page."""


def position(event_id: str | bytes) -> Position:
    """Parses an event's id, or raises `InvalidOptionError`."""
    text = as_text(event_id) if isinstance(event_id, bytes) else event_id
    if not _EVENT_ID.fullmatch(text):
        raise InvalidOptionError(f"{event_id!r} is not an event id, such as '1700000000000-0'")
    millisecond, _, sequence = text.partition("-")
    return Position(int(millisecond), int(sequence or 0))


async def read_page(
    backend: Backend, after: bytes, max_bytes: int = PAGE_BYTES, small_until: bytes | None = None
) -> EventPage:
    """Returns the events that follow `after`, up to about `max_bytes`.

    Without `small_until`, it measures the stream and then reads it. The page is empty only if there are no such events.
    `small_until` is the id of a recent event that was small. The stream is then measured and read in one round trip, up
    to shortly after that event. Such a page may stop short of the newest event, and may even be empty.
    """
    measuring = backend.run("read_events", (after, max_bytes), decode=False)
    if small_until:
        reply, read_early = await asyncio.gather(measuring, _try_range(backend, after, small_until))
    else:
        reply, read_early = await measuring, None
    from_head, entries, newest = reply
    if newest:
        entries = await _read_range(backend, after, newest) if read_early is None else read_early
    return EventPage(entries, bool(from_head), newest)


async def read_event(backend: Backend, event_id: bytes) -> Entry | None:
    """Returns one event, or None if it has been trimmed."""
    found = await backend.call("XRANGE", "events", event_id, event_id, decode=False)
    return found[0] if found else None


async def last_event_id(backend: Backend) -> bytes:
    """Returns the id of the newest event, or "0-0" if the stream is empty."""
    newest = await backend.call("XREVRANGE", "events", "+", "-", "COUNT", 1, decode=False)
    return newest[0][0] if newest else b"0-0"


async def _read_range(backend: Backend, after: bytes, small_until: bytes, resend: bool = True) -> list[Entry]:
    args = b"(" + after, position(small_until).millisecond + _UNMEASURED_MS, "COUNT", _PAGE_EVENTS
    entries: list[Entry] = await backend.call("XRANGE", "events", *args, decode=False, idempotent=resend)
    return entries


async def _try_range(backend: Backend, after: bytes, small_until: bytes) -> list[Entry] | None:
    """Returns None if the reply was lost. The server may have dropped it for its size, and would do so again."""
    try:
        return await _read_range(backend, after, small_until, resend=False)
    except OutcomeUnknownError:
        return None
