"""Renews the locks of a worker's jobs. It runs on the internal loop, so that a handler may block the worker's."""

import asyncio
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import suppress
from dataclasses import replace

from oneunit_redis.client.factory import ClientRef, client_on
from oneunit_redis.client.transport import Transport
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.finish_and_claim import Steps
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.scripts import pack
from oneunit_redis.queues.worker.in_flight import InFlight
from oneunit_redis.queues.worker.reporter import Reporter
from oneunit_redis.queues.worker.state import WorkerState, cancel_all
from oneunit_redis.runtime.background import internal_loop
from oneunit_redis.runtime.backoff import keep_trying
from oneunit_redis.runtime.sequences import batched
from oneunit_redis.runtime.tasks import start_task

_PAGE = 200


async def renew(backend: Backend, jobs: Sequence[Job], lock_ms: int) -> list[Job]:
    """Makes each lock last `lock_ms` more, and returns the jobs whose lock is lost.

    A lock that has lapsed is taken back if the job's count of starts is unchanged, since nobody else has had the job.
    """
    lost = []
    for page in batched(jobs, _PAGE):
        now = time.monotonic()
        locked_at = [job._locked_at for job in page]  # Another renewal may change these while this one waits.
        lapsed = [now - each >= lock_ms / 1000 for each in locked_at]
        locks = [(job.id, job.token, was and str(job.attemptsStarted)) for job, was in zip(page, lapsed, strict=True)]
        missing = set(await backend.run("renew", (lock_ms, pack(locks))))
        lapsed_before = time.monotonic() - lock_ms / 1000
        for index, job in enumerate(page):
            if index not in missing:
                job._locked_at = now
            # A lock that ran out while this call waited for Redis is taken back by another call.
            elif lapsed[index] or locked_at[index] > lapsed_before or await renew(backend, [job], lock_ms):
                lost.append(job)
    return lost


def lock_backend(backend: Backend, lock_ms: int) -> Backend:
    """Returns a backend with a transport of its own, which notices a dead socket while the locks have time to run."""
    config, log = backend.transport.config, backend.transport.log
    timeout = min(config.options["socket_timeout"], max(lock_ms / 4000, 0.25))
    transport = Transport(replace(config, options=config.options | {"socket_timeout": timeout}), log)
    return Backend(ClientRef(client_on(transport), log), backend.name, backend.prefix)


class LockRenewer:
    """Renews every held job's lock three times in each lock duration."""

    def __init__(
        self,
        *,
        state: WorkerState,
        in_flight: InFlight,
        backend: Backend,
        reporter: Reporter,
        lock_ms: int,
        unanswered_claims: Callable[[float], list[str]],
        on_lost: Callable[[set[Job]], None],
    ) -> None:
        """`backend` comes from `lock_backend`. `on_lost` is called on the worker's loop."""
        self._state, self._in_flight, self._backend, self._reporter = state, in_flight, backend, reporter
        self._lock_ms, self._unanswered_claims, self._on_lost = lock_ms, unanswered_claims, on_lost
        self._steps = Steps(backend, lock_duration=lock_ms)
        self._lost: set[Job] = set()
        self._closing = Future[None]()
        self._running: Future[None] | None = None
        self.keep_backend_open = False
        """Set once threads that outlive the worker have taken the backend over."""

    def start(self) -> None:
        self._running = asyncio.run_coroutine_threadsafe(self._run(), internal_loop())

    async def close(self) -> None:
        if not self._closing.done():
            self._closing.set_result(None)
        if self._running:
            await asyncio.shield(asyncio.wrap_future(self._running))

    async def _run(self) -> None:
        renewing = start_task(self._renew_periodically())
        closing = asyncio.wrap_future(self._closing)
        # A loop that was closed without cancelling its tasks will never finish these jobs, so their locks must lapse.
        while not (closing.done() or self._state.loop.is_closed()):
            await asyncio.wait([closing], timeout=self._lock_ms / 3000)
        await cancel_all([renewing])
        if not self.keep_backend_open:
            await self._backend.transport.close(final=True)

    async def _renew_periodically(self) -> None:
        while True:
            await asyncio.sleep(self._lock_ms / 3000)
            await keep_trying(self._renew_all, self._reporter.log, "worker.error")

    async def _renew_all(self) -> None:
        held = [job for job in self._in_flight.snapshot() if not job._released]
        self._lost.intersection_update(held)
        jobs = [job for job in held if job not in self._lost]
        if lost := set(await renew(self._backend, jobs, self._lock_ms)):
            self._lost |= lost
            self._call_on_loop(self._on_lost, lost)
        if self._reporter.has_listeners("locksRenewed") and (ids := [job.id for job in jobs if job not in lost]):
            self._call_on_loop(self._reporter.emit, "locksRenewed", {"count": len(ids), "jobIds": ids})
        # While the worker's loop is blocked, jobs that it has claimed lie unread in its socket.
        for token in self._unanswered_claims(time.monotonic() - self._lock_ms / 6000):
            await self._steps.renew_claimed(token)

    def _call_on_loop(self, function: Callable[..., object], *args: object) -> None:
        with suppress(RuntimeError):  # The worker's loop has ended.
            self._state.loop.call_soon_threadsafe(function, *args, context=self._state.context)
