"""Lets all the event readers of one client share their connections.

On each event loop, one blocking XREAD waits on the streams of every subscription. A cluster lets a command touch only
one slot, so there each slot has an XREAD of its own.
"""

import asyncio
import os
from bisect import bisect_right
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Hashable
from contextlib import asynccontextmanager
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary, WeakSet

import redis.exceptions

from oneunit_redis.client.factory import ClientRef, Connection, client_on
from oneunit_redis.client.nodes import slot_of
from oneunit_redis.client.transport import Transport
from oneunit_redis.log import Log
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.event_backlog import FEW_EVENTS, Backlog
from oneunit_redis.queues.event_pages import PAGE_BYTES, Entry, EventPage, position
from oneunit_redis.runtime.backoff import keep_trying
from oneunit_redis.runtime.tasks import start_task

FROM_THE_OLDEST = b"0"
"""The position of a reader that starts at the oldest event. "0-0" is that of one which found the stream empty."""

_BLOCK_MS = 5000
_REST = 0.02
"""Seconds between reads while no subscription is urgent. A busy queue would otherwise wake its reader for each job."""


@dataclass(eq=False, kw_only=True)
class Subscription:
    """One consumer's position in a queue's event stream, and its callbacks, which must not raise."""

    backend: Backend
    log: Log
    after: bytes
    on_events: Callable[[list[Entry]], object]
    on_gap: Callable[[bytes, bytes], object]
    """Gets the ids on either side of events that Redis trimmed before they were read."""
    on_error: Callable[[Exception], object] = lambda error: None
    is_urgent: Callable[[], object] = lambda: True
    replays: bool = False
    """Whether `after` may be far back in the stream."""

    @property
    def stream(self) -> bytes:
        key: str = self.backend.keys["events"]
        return key.encode()


class EventStreams:
    """The connections that some readers share. They are apart from the client's, which may close first."""

    def __init__(self, beside: Transport) -> None:
        self._transport = Transport(beside.config, beside.log)
        self.client = client_on(self._transport)
        """The client for the commands that do not block."""
        self._users = WeakSet[object]()
        self._groups: dict[Hashable, _ReadGroup] = {}
        self._by_slot = self._transport.clustered

    @classmethod
    def of(cls, connection: Connection, log: Log) -> "EventStreams":
        """Returns the streams of a client. A URL names no client to share, so it gets streams of its own."""
        transport = ClientRef(connection, log).transport
        if connection is None or isinstance(connection, str):
            return cls(transport)
        return _OF_CLIENT.get(connection) or _OF_CLIENT.setdefault(connection, cls(transport))

    def retain(self, user: object) -> None:
        """Keeps the connections open until `user` is released or collected."""
        self._users.add(user)

    async def release(self, user: object) -> None:
        """Closes the connections if `user` was the last one. The next user opens them again."""
        self._users.discard(user)
        if not self._users:
            await self._transport.close()

    @asynccontextmanager
    async def subscribed(self, subscription: Subscription) -> AsyncIterator[None]:
        """Calls the subscription's callbacks on the running loop for the length of the block."""
        self._join(subscription)
        try:
            yield
        finally:
            for key, group in list(self._groups.items()):
                if subscription in group.subscriptions and group.remove(subscription):
                    del self._groups[key]
                    await group.close()

    def _join(self, subscription: Subscription, alone: bool = False) -> None:
        shares_with = subscription.stream if alone else slot_of(subscription.stream) if self._by_slot else None
        key = os.getpid(), asyncio.get_running_loop(), shares_with
        if key not in self._groups:
            self._groups[key] = _ReadGroup(self._transport, subscription, self._split)
        self._groups[key].add(subscription)

    async def _split(self, group: "_ReadGroup", error: Exception) -> bool:
        """Moves out of a group the streams that made Redis refuse its read. Returns whether any moved.

        One key of the wrong type, or one that the user may not read, would otherwise stop every reader.
        """
        if isinstance(error, redis.exceptions.ClusterCrossSlotError):  # This is a cluster behind one address.
            self._by_slot, first = True, slot_of(group.streams()[0])
            moving, alone = {stream for stream in group.streams() if slot_of(stream) != first}, False
        else:
            streams = group.streams()
            lengths = await self._transport.batch([("XLEN", stream) for stream in streams])
            moving, alone = {key for key, length in zip(streams, lengths, strict=True) if type(length) is not int}, True
        movers = [each for each in group.subscriptions if each.stream in moving]
        if len(movers) == len(group.subscriptions):
            return False
        for each in movers:
            group.remove(each)
            self._join(each, alone)
        return bool(movers)


_OF_CLIENT = WeakKeyDictionary[Any, EventStreams]()


class _ReadGroup:
    """The subscriptions that one blocking XREAD serves, and the task that repeats it."""

    def __init__(
        self, transport: Transport, first: Subscription, split: Callable[["_ReadGroup", Exception], Any]
    ) -> None:
        self.subscriptions: dict[Subscription, None] = {}
        self._transport = transport
        self._blocking = transport.for_blocking_reads(first.backend.clientName(":qe"))
        self._split = split
        self._reading: dict[bytes, bytes] = {}
        """The position from which the read in progress takes each stream."""
        self._backlogs: dict[bytes, Backlog] = {}
        self._blocked: asyncio.Timeout | None = None
        self._task = start_task(self._run(first.log), name="oneunit-redis events")

    def streams(self) -> list[bytes]:
        return list(dict.fromkeys(each.stream for each in self.subscriptions))

    def add(self, subscription: Subscription) -> None:
        """Adds a subscription, and interrupts the blocked read unless that will return all that it needs."""
        self.subscriptions[subscription] = None
        self._backlogs.setdefault(subscription.stream, Backlog()).may_be_large |= subscription.replays
        reading_from = self._reading.get(subscription.stream)
        covered = reading_from is not None and position(reading_from) <= position(subscription.after)
        if self._blocked and not covered and not self._blocked.expired():
            self._blocked.reschedule(0)

    def remove(self, subscription: Subscription) -> bool:
        """Removes a subscription, and returns whether it was the last."""
        del self.subscriptions[subscription]
        return not self.subscriptions

    async def close(self) -> None:
        self._task.cancel()
        await asyncio.wait([self._task])

    async def _run(self, log: Log) -> None:
        try:
            while True:
                await keep_trying(self._read, log, "events.error", self._report)
                if not self._is_urgent():
                    await asyncio.sleep(_REST)
        finally:
            for backlog in self._backlogs.values():
                backlog.cancel()
            await self._blocking.close(final=True)

    def _report(self, error: Exception) -> None:
        for each in list(self.subscriptions):
            each.on_error(error)

    def _is_urgent(self) -> bool:
        return any(each.is_urgent() for each in self.subscriptions)

    async def _read(self) -> None:
        try:
            await self._read_every_stream()
        except redis.exceptions.ResponseError as error:
            if not (len(self.streams()) > 1 and await self._split(self, error)):
                raise

    async def _read_every_stream(self) -> None:
        """Reads every stream once: a page of each that is behind, and the others with one XREAD."""
        backends = {each.stream: each.backend for each in self.subscriptions}
        for stream in self._backlogs.keys() - backends.keys():
            self._backlogs.pop(stream).cancel()
        self._note_positions()
        if not (behind := [stream for stream in backends if self._backlogs[stream].is_behind]):
            await self._read_new(self._wait_for_events)
            return

        async def catch_up(stream: bytes) -> None:
            backlog, max_bytes = self._backlogs[stream], PAGE_BYTES // len(behind)
            page = await backlog.next_page(backends[stream], self._reading[stream], max_bytes, self._is_urgent())
            self._deliver(stream, page)

        reads = [*map(catch_up, behind)]
        if others := backends.keys() - behind:
            reads.append(self._read_new(lambda: self._xread(self._transport, others)))
        for outcome in await asyncio.gather(*reads, return_exceptions=True):
            if outcome:
                raise outcome

    async def _read_new(self, xread: Callable[[], Awaitable[Any]]) -> None:
        """Delivers the events of an XREAD, but leaves each stream that may have more to be read in pages."""
        for stream, entries in await xread() or ():
            if len(entries) < FEW_EVENTS:
                self._deliver(stream, EventPage(entries, False))
            else:
                self._backlogs[stream].fall_behind(entries)

    async def _wait_for_events(self) -> Any:
        self._blocked = blocked = asyncio.timeout(None)
        try:
            async with blocked:
                return await self._xread(self._blocking, self._reading, "BLOCK", _BLOCK_MS)
        except TimeoutError:
            if not blocked.expired():
                raise
        finally:
            self._blocked = None
        # An interruption costs a new connection. This read cannot be interrupted, so a flow of new subscriptions
        # cannot keep the others from their events.
        self._note_positions()
        return await self._xread(self._transport, self._reading)

    def _note_positions(self) -> None:
        """Makes the next read take each stream from the position of its subscription that is furthest behind."""
        reading: dict[bytes, bytes] = {}
        self._reading = reading
        for each in self.subscriptions:
            known = reading.get(each.stream)
            reading[each.stream] = min(known, each.after, key=position) if known else each.after

    async def _xread(self, transport: Transport, streams: Collection[bytes], *options: object) -> Any:
        positions = map(self._reading.get, streams)
        command = ("XREAD", "COUNT", FEW_EVENTS, *options, "STREAMS", *streams, *positions)
        return await transport.call(*command, decode=False)

    def _deliver(self, stream: bytes, page: EventPage) -> None:
        start = self._reading[stream]
        for each in [each for each in self.subscriptions if each.stream == stream]:
            entries = page.entries
            if each.after != start:
                if (its_own := position(each.after)) < position(start):  # It subscribed after this read was sent.
                    continue
                entries = entries[bisect_right(entries, its_own, key=lambda entry: position(entry[0])) :]
            if entries:
                after, each.after = each.after, entries[-1][0]
                if len(entries) == len(page.entries) and _follows_gap(after, page):
                    each.on_gap(after, entries[0][0])
                each.on_events(entries)


def _follows_gap(after: bytes, page: EventPage) -> bool:
    """Returns whether events between `after` and the page were trimmed. Redis does not report that."""
    if after == FROM_THE_OLDEST:
        return False
    first = position(page.entries[0][0])
    if first.sequence:  # The events of each millisecond are numbered from 0.
        return position(after) != (first.millisecond, first.sequence - 1)
    return page.from_head and after != b"0-0"
