"""The commands that one consumer sends to its group. `lua/pending.lua` describes the state that they keep."""

import logging
import os
import secrets
import socket
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import redis.exceptions

from oneunit_redis.client.batch import raise_first_error
from oneunit_redis.client.script import Script
from oneunit_redis.client.transport import Transport
from oneunit_redis.log import Log
from oneunit_redis.runtime.objects import new_object
from oneunit_redis.runtime.sequences import paired
from oneunit_redis.streams.entries import Delivery

NO_LOG = Log(logging.Logger("oneunit_redis.silent", logging.CRITICAL))  # noqa: LOG001
"""The log of the thread that renews locks. A logger is user code, and a slow one would let a lock run out."""

_SWEEP, _RENEW, _POSTPONE, _RELEASE, _MARK_ALONE = (
    Script.beside(__file__, name) for name in ("sweep", "renew", "postpone", "release", "mark_alone")
)
_BLOCK_MS = 5000
_MAX_READ_BYTES = 4 * 1024 * 1024
_FIRST_PAGE, _MAX_PAGE = 10, 100
"""XREADGROUP takes only a count, so that is set from the size of the last events. Lua could measure them as it read,
but would triple what an event costs Redis."""


class Read(NamedTuple):
    events: list[Delivery]
    caught_up: bool
    must_sweep: bool


class Swept(NamedTuple):
    """The reply of `lua/sweep.lua`."""

    events: list[Delivery]
    taken_over: int
    created_group: int
    more_due: int
    must_hold: int


class GroupClient:
    """A consumer's name in a group, and the commands that it sends under that name."""

    def __init__(self, transport: Transport, topic: str, group: str, lock_ms: int) -> None:
        self.transport = transport
        self.topic = topic
        self.group = group
        self.name = f"{socket.gethostname()}:{os.getpid()}:{secrets.token_hex(4)}/{lock_ms}ms"
        self._lock_ms, self._page = lock_ms, _FIRST_PAGE
        self._gave_up_a_read = False
        self._own_transport = transport.for_blocking_reads(f"bus:{topic}:{group}")
        self._renewing_transport = Transport(self._own_transport.config, NO_LOG)

    async def ack_and_read(self, finished: Sequence[bytes], count: int, in_order: bool) -> Read:
        """Acknowledges `finished` and reads up to `count` new events, in one round trip.

        `in_order` is for a consumer that runs one event at a time. A read that was given up may reach Redis late, and
        leave the consumer an event that it does not know of. That one must come first, so this then returns no
        event, and a sweep takes both.
        """
        count, check_order = min(count, self._page), in_order and self._gave_up_a_read
        commands: list[tuple[Any, ...]] = [("XACK", self.topic, self.group, *finished)] if finished else []
        if count and check_order:
            commands.append(("XPENDING", self.topic, self.group, "-", "+", 1, self.name))
        if count:
            commands.append(("XREADGROUP", "GROUP", self.group, self.name, "COUNT", count, "STREAMS", self.topic, ">"))
        try:
            replies = raise_first_error(await self.transport.batch(commands, decode=False, ordinary=True))
        except redis.exceptions.RedisError:
            self._gave_up_a_read = True
            raise
        if not count or (check_order and replies[-2]):
            return Read([], caught_up=False, must_sweep=bool(count))
        events, largest = [], 1
        for event_id, fields in replies[-1][0][1] if replies[-1] else ():
            events.append(event := new_object(Delivery))
            event.id, event.fields = event_id, fields
            event.retries = event.crashes = 0
            if len(fields[1]) > largest:
                largest = len(fields[1])
        if events:
            self._page = max(min(_MAX_READ_BYTES // largest, _MAX_PAGE), 1)
        return Read(events, caught_up=len(events) < count, must_sweep=False)

    async def acknowledge(self, event_id: bytes) -> None:
        await self.transport.call("XACK", self.topic, self.group, event_id, idempotent=True)

    async def wait_for_event(self, after: bytes | None) -> None:
        """Returns once there may be an event past `after`, or past the group's position.

        XREAD takes nothing, unlike a blocked XREADGROUP, so it reserves no slot and can be cancelled at any moment.
        """
        if after := after or await self._position():
            await self._own_transport.call(
                "XREAD", "COUNT", 1, "BLOCK", _BLOCK_MS, "STREAMS", self.topic, after, decode=False
            )

    async def sweep(
        self, count: int, held: Iterable[bytes], *, attempts: int, take_over: bool, age_ms: int | None, awaited: bytes
    ) -> Swept:
        """Takes up to `count` pending events that are due. `lua/sweep.lua` describes the arguments."""
        age = "" if age_ms is None else age_ms
        args = (count, _MAX_READ_BYTES, attempts, self._lock_ms, int(take_over), age, awaited, *held)
        events, *counts = await self._run(self.transport, _SWEEP, *args)
        return Swept([Delivery(*event) for event in events], *counts)

    async def renew(self) -> None:
        await self._run(self._renewing_transport, _RENEW)

    async def mark_alone(self, event: Delivery) -> bool:
        """Records that the event runs with nothing beside it. Returns False if another consumer has taken it."""
        return bool(await self._run(self.transport, _MARK_ALONE, event.id, event.retries + 1))

    async def postpone(self, event: Delivery, attempts_used: int, delay_ms: int) -> None:
        await self._run(self.transport, _POSTPONE, event.id, event.retries + 1, attempts_used, delay_ms)

    async def release(self, keep: Iterable[bytes] = ()) -> int:
        """Frees this consumer's events for others, and returns how many."""
        return int(await self._run(self.transport, _RELEASE, *keep))

    def leave_bus(self) -> None:
        """Sends everything over this consumer's own connections from now on, as the bus's are about to close."""
        self.transport = self._own_transport

    async def close(self) -> None:
        await self._renewing_transport.close(final=True)
        await self._own_transport.close(final=True)

    async def _position(self) -> bytes | None:
        """Returns the id of the last event that the group has read, or None if the group is missing."""
        try:
            groups = await self.transport.call("XINFO", "GROUPS", self.topic, decode=False)
        except redis.exceptions.ResponseError as error:
            if "no such key" not in str(error):
                raise
            return None
        name = self.group.encode()
        return next((info[b"last-delivered-id"] for info in map(paired, groups) if info[b"name"] == name), None)

    def _run(self, transport: Transport, script: Script, *args: Any) -> Any:
        return transport.run(script, [self.topic], (self.group, self.name, *args), decode=False)
