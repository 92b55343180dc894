"""Wakes an idle worker when a job is added, when a delayed job is due, and when a rate limit ends."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress

import redis.exceptions

from oneunit_redis.errors import OutcomeUnknownError
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.finish_and_claim import Reply
from oneunit_redis.queues.worker.in_flight import InFlight
from oneunit_redis.queues.worker.reporter import Reporter
from oneunit_redis.queues.worker.state import WorkerState

BLOCK = 5.0
"""Seconds that one blocking read waits for the queue's marker."""
_SHORTEST_LIMIT = 0.05
"""Seconds. A handler that raises `RateLimitError` with no limit set would otherwise spin."""


class Notifier:
    """Waits for the queue's marker. Delays use the loop's timers, as Redis ends a blocking read up to 100 ms late."""

    def __init__(
        self,
        *,
        state: WorkerState,
        in_flight: InFlight,
        backend: Backend,
        reporter: Reporter,
        client_name: str,
        has_limiter: bool,
        on_wake: Callable[[], None],
    ) -> None:
        self._state, self._in_flight, self._backend, self._reporter = state, in_flight, backend, reporter
        self._has_limiter, self._on_wake = has_limiter, on_wake
        self._marker = backend.keys["marker"]
        self._transport = backend.transport.for_blocking_reads(client_name)
        self._requested = asyncio.Event()
        self.request_wake_up = self._requested.set
        """Tells the notifier that the worker has a free slot and found no job for it."""
        self._limit_timer: asyncio.TimerHandle | None = None
        self._due_timer: asyncio.TimerHandle | None = None
        self._due = 0
        self._connection = asyncio.Lock()  # A second named connection would count as a second worker.

    async def listen(self) -> None:
        while True:
            await self._requested.wait()
            self._requested.clear()
            if self._can_claim():
                await self._reporter.retrying(self._wait_for_marker)

    async def register_connection(self) -> None:
        """Keeps the named connection open, by which `getWorkers` counts a worker that is never idle."""
        if not self._connection.locked():
            async with self._connection:
                await self._transport.claim_connection(self._marker)

    def set_timers(self, reply: Reply) -> None:
        """Arranges to wake at the end of a rate limit and for the next delayed job, by the server's clock."""
        if reply.limited_for:
            # Redis is asked again after `BLOCK` seconds, in case the limit was lifted.
            self._stop_claiming_for(min(reply.limited_for / 1000, BLOCK))
        if reply.next_due != self._due:
            self._due = reply.next_due
            if self._due_timer:
                self._due_timer.cancel()
            if self._due:
                self._due_timer = self._state.loop.call_later((self._due - reply.now) / 1000, self._on_due)

    async def obey_rate_limit(self) -> None:
        """Stops claiming after a `RateLimitError`. BullMQ's scripts ignore `rateLimit()` if no limiter is set."""
        wait = await self._reporter.retrying(lambda: self._backend.call("PTTL", "limiter")) / 1000
        self._stop_claiming_for(max(min(wait, BLOCK) if self._has_limiter else wait, _SHORTEST_LIMIT))

    async def wake_others(self) -> None:
        """Puts the marker back, as this worker may have taken the one for a job that it will not claim."""
        with suppress(redis.exceptions.RedisError):
            await self._backend.wake_workers()

    async def close(self) -> None:
        for timer in (self._limit_timer, self._due_timer):
            if timer:
                timer.cancel()
        await self._transport.close(final=True)

    def _can_claim(self) -> bool:
        return self._state.accepting and not self._state.rate_limited and self._in_flight.free_slots > 0

    async def _wait_for_marker(self) -> None:
        marker, started = None, time.monotonic()
        try:
            async with self._connection:
                marker = await self._transport.call("BZPOPMIN", self._marker, BLOCK)
        except OutcomeUnknownError:  # The failed read may have taken the marker, so look for a job anyway.
            # If the blocking socket went silent, the idle shared one probably has too.
            if time.monotonic() - started > BLOCK:
                self._backend.transport.connections().retire()
        finally:
            can_claim = self._can_claim()
            self._requested.clear()
            self._on_wake()
        if marker and not can_claim:
            await self.wake_others()

    def _stop_claiming_for(self, seconds: float) -> None:
        self._state.rate_limited = True
        if self._limit_timer:
            self._limit_timer.cancel()
        self._limit_timer = self._state.loop.call_later(seconds, self._on_limit_over)

    def _on_due(self) -> None:
        self._due = 0
        self._on_wake()

    def _on_limit_over(self) -> None:
        self._state.rate_limited = False
        self._on_wake()
