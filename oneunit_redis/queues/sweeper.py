"""Runs the sweeps that apply default retention to a queue."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress
from contextvars import Context
from typing import Any, NamedTuple

from redis.exceptions import RedisError, ResponseError

from oneunit_redis.errors import ClosedError
from oneunit_redis.log import Log
from oneunit_redis.queues.scripts import pack
from oneunit_redis.redaction import describe_error
from oneunit_redis.runtime.background import sync_loop
from oneunit_redis.runtime.background_task import BackgroundTask
from oneunit_redis.runtime.sync import is_sync, on_loop

_JOB_BYTES = 1000
"""About what a job takes in Redis, apart from its data and result."""
_INTERVAL, _MAX_INTERVAL = 1.0, 10.0
"""Seconds between the sweeps of a busy queue, and of one whose jobs are not being finished."""
_MIN_INTERVAL = 0.002
_LARGE_JOB_BYTES, _PEAK_BYTES_A_SECOND = 20_000, 150_000_000
"""What Node's workers are assumed to be capable of, as they may start on a backlog at any time and do not sweep."""
_SYNC_BACKLOG = 100
"""A sync producer starts a thread to go on sweeping only if the queue has more unfinished jobs than this."""


class Limits(NamedTuple):
    """The bounds of default retention. Ages are in milliseconds."""

    failed_age: int = 30 * 86_400_000
    completed_age: int = 86_400_000
    completed_count: int = 10_000
    burst_age: int = 300_000
    """Completed jobs younger than this are bounded by `burst_count` instead of `completed_count`."""
    burst_count: int = 100_000
    completed_bytes: int = 128 * 2**20
    event_bytes: int = 64 * 2**20
    memory_share: float = 0.09
    """The part of `maxmemory` for completed jobs. What arrives between two sweeps must still fit in a tenth."""
    reduced_memory_share: float = 0.03
    """The same where other libraries' workers complete our jobs, as far more may then arrive between two sweeps."""
    page: int = 500
    """How many jobs one sweep may delete."""


LIMITS = Limits()


class _SweepReply(NamedTuple):
    """The reply of `lua/sweep.lua`."""

    more: int
    deleted: int
    recorded_bytes: int
    imminent: int
    """How many jobs are running, ready, or due within `_MAX_INTERVAL`."""
    unfinished: int
    history_jobs: int
    history_bytes: int
    max_bytes: int
    full: int
    rule_skip: int

    @property
    def job_bytes(self) -> int:
        """The mean size of a completed job."""
        return max(self.history_bytes // max(self.history_jobs, 1), _JOB_BYTES)

    @property
    def may_overflow(self) -> bool:
        """Whether the imminent jobs could use up the room that is kept for them, unless sweeps come in between."""
        return self.imminent * max(self.job_bytes, _LARGE_JOB_BYTES) > self.max_bytes / 2


class Sweeper:
    """Sweeps one queue for a producer or a worker, a page at a time.

    A sweep follows a second after any job is added or ended, and at once after many. Sweeps then go on for as long as
    the queue has unfinished jobs, since the workers that finish them may be Node's, which do not sweep. They come
    sooner where those workers could otherwise take the history far past its bytes, as on a small server.
    """

    def __init__(self, run_script: Callable[..., Awaitable[Any]], log: Log | None = None) -> None:
        self._run_script, self._log = run_script, log or Log()
        self._new_jobs = self._new_bytes = 0
        """About how much history has been made, or is on its way, since the last sweep."""
        self._unswept_jobs = 0
        """How many jobs have been added or ended since a sweep last found nothing more to do."""
        self._new_jobs_limit, self._new_bytes_limit = 64, 64 * _JOB_BYTES
        """A sweep starts at once when either count reaches its limit. Each sweep fits them to the byte budget."""
        self._rules: dict[tuple[Any, ...], int] = {}
        """The keep rules that have more jobs to remove, each with how many jobs it has had to skip."""
        self._quiet_until = 0.0
        self._interval = _INTERVAL
        self._safe_interval, self._swept_at = _MAX_INTERVAL, 0.0
        """How long other libraries' workers may go unswept, and when they were last swept."""
        self._sweeping = BackgroundTask(self._sweep_in_background)

    def is_due(self, jobs: int, payload_bytes: int = 0) -> bool:
        """Counts jobs that were added or ended, and returns whether to call `sweep` or `start`."""
        self._unswept_jobs += jobs
        self._new_jobs += jobs
        self._new_bytes += jobs * _JOB_BYTES + payload_bytes
        return self._must_sweep_now() or time.monotonic() >= self._quiet_until

    def add_rules(self, rules: Iterable[Iterable[Any]]) -> None:
        """Takes the keep rules that a step could not apply in full, for the next sweep."""
        for rule in rules:
            self._rules.setdefault(tuple(rule), 0)

    async def sweep(self) -> None:
        """Starts a sweep in the background. A sync call has no loop for that, so it does the first pages itself."""
        if not is_sync():
            self.start()
            return
        self._quiet_until = time.monotonic() + _INTERVAL
        with suppress(RedisError, ClosedError):
            page = await self._catch_up(self._sweep_page)
            if page.more or self._rules or page.unfinished > _SYNC_BACKLOG or page.may_overflow:
                sync_loop().call_soon_threadsafe(self.start, context=Context())

    def start(self) -> None:
        """Makes sure that a sweep is under way, or follows within a second, on the running loop."""
        loop, sweeping = asyncio.get_running_loop(), self._sweeping
        self._quiet_until = time.monotonic() + _INTERVAL
        if loop is not sweeping.loop:
            sweeping.move_to(loop)
        self._interval = _INTERVAL
        if self._must_sweep_now():
            sweeping.run_now()
        elif not sweeping.timer or sweeping.timer.when() > loop.time() + _INTERVAL:
            self._set_timer()

    async def make_room(self) -> bool:
        """Deletes the oldest history after a full server has refused a write. Returns whether there is room now."""
        with suppress(RedisError):
            for _ in range(LIMITS.burst_count // LIMITS.page):
                page = await self._sweep_page(refused=True)
                if not (page.more or (page.full and page.deleted)):  # `full` is from before the page's deletions.
                    break
            return not page.full
        return False

    async def close(self) -> None:
        """Stops sweeping. It first does the sweep that is owed, or a short-lived process would never do one."""
        owed = self._new_bytes or self._rules or self._sweeping.task
        self._sweeping.stop()
        try:
            if owed:
                with suppress(RedisError, ClosedError, TimeoutError):
                    await self._catch_up(lambda: on_loop(asyncio.wait_for(self._sweep_page(), _INTERVAL)))
        finally:
            self._new_bytes = 0
            self._rules.clear()

    def _must_sweep_now(self) -> bool:
        return self._new_jobs >= self._new_jobs_limit or self._new_bytes >= self._new_bytes_limit

    def _set_timer(self) -> None:
        self._sweeping.run_after(min(self._interval, self._safe_interval))

    async def _sweep_in_background(self) -> None:
        task, changed, unsettled = asyncio.current_task(), False, False
        with suppress(RedisError, ClosedError):  # The next job that is added or ended starts another sweep.
            while self._sweeping.task is task:
                page = await self._sweep_page()
                changed = changed or bool(page.deleted or page.recorded_bytes)
                if not (page.more or self._rules or self._must_sweep_now()):
                    unsettled = bool(page.unfinished) or page.history_jobs > LIMITS.completed_count
                    break
        if self._sweeping.end_run(task) and (unsettled or self._new_bytes):
            self._interval = _INTERVAL if changed or self._new_bytes else min(2 * self._interval, _MAX_INTERVAL)
            self._set_timer()

    async def _catch_up(self, sweep_page: Callable[[], Awaitable[_SweepReply]]) -> _SweepReply:
        """Sweeps while a caller waits: enough pages to keep up with the caller's own jobs, and a few more."""
        for _ in range(10 + 4 * self._unswept_jobs // LIMITS.page):
            page = await sweep_page()
            if not (page.more or self._rules):
                break
        return page

    async def _sweep_page(self, refused: bool = False) -> _SweepReply:
        self._new_jobs = self._new_bytes = 0
        rule, skip = next(iter(self._rules.copy().items()), ((), 0))
        args = (pack(LIMITS._asdict()), int(refused), *((*rule, skip) if rule else ()))
        try:
            page = _SweepReply(*await self._run_script("sweep", args))
        except ResponseError as error:  # Unlike an outage, this is reported by nothing else.
            self._log.warning("retention.error", error=describe_error(error))
            raise
        if not page.more:
            self._unswept_jobs = self._new_jobs
        # A producer does not know how large its jobs' results will be, so it goes by those in the history.
        self._new_jobs_limit = page.max_bytes // 4 // page.job_bytes + 1
        if page.deleted or page.recorded_bytes:  # Jobs are being finished, so deleting must keep up in short sweeps.
            self._new_jobs_limit = min(self._new_jobs_limit, 2 * LIMITS.page)
        self._new_bytes_limit = page.max_bytes // 32 + 1
        self._update_safe_interval(page)
        if page.rule_skip < 0:
            self._rules.pop(rule, None)
        else:
            self._rules[rule] = page.rule_skip
        return page

    def _update_safe_interval(self, page: _SweepReply) -> None:
        """Aims for a sweep each time that other libraries' workers have added a sixteenth of the history's bytes."""
        now, interval = time.monotonic(), min(2 * self._safe_interval, _MAX_INTERVAL)
        if page.recorded_bytes:
            interval = min(interval, (now - self._swept_at) * page.max_bytes / 16 / page.recorded_bytes)
        if page.may_overflow:
            interval = min(interval, page.max_bytes / _PEAK_BYTES_A_SECOND)
        self._safe_interval, self._swept_at = max(interval, _MIN_INTERVAL), now
