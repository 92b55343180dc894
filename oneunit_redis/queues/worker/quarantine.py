"""Finds the one job that crashes its process, so that the jobs which ran beside it do not fail with it.

A crash stalls every job that the process held. Up to `max_stalled_count` stalls, those jobs simply run again. BullMQ
fails a job at the next stall. Here it becomes a suspect instead, and runs alone in its process, after a mark is written
in its hash. A job fails only if that very run stalls.

Running slow jobs one by one would hold the process for long. So after a short time the remaining suspects run in small
groups, and only the members of a group that stalls then run alone.
"""

import asyncio
import math
from collections.abc import Callable
from functools import partial

from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.job_fields import DEFERRED_FAILURE, STALLED_COUNT
from oneunit_redis.queues.worker.dispatcher import Dispatcher
from oneunit_redis.queues.worker.in_flight import InFlight
from oneunit_redis.queues.worker.reporter import Reporter
from oneunit_redis.queues.worker.state import WorkerState
from oneunit_redis.runtime.isolation import Isolation

STALLED = b"job stalled more than allowable limit"
"""The reason that BullMQ gives."""
LONGEST_PAUSE = 60.0
"""Seconds that a suspect waits for other jobs to end, and that other jobs wait for it. Either may need the other."""
SINGLY_FOR = 2.0
"""Seconds after which suspects run in groups. A group is quicker, but costs one more crash if it has the culprit."""


def stall_limit(max_stalled_count: int) -> int:
    """Returns the limit for BullMQ's check. It allows one stall more, so that a Node worker also runs a suspect."""
    return max_stalled_count and max_stalled_count + 1


def _mark(stalls: int, starts: int, alone: bool) -> bytes:
    return b"%d:%d:%s" % (stalls, starts, b"alone" if alone else b"group")


def _last_test_stalled(job: Job, alone: bool) -> bool:
    """Returns whether the job's last run was a test, alone or in a group as asked, and ended in a stall."""
    return job._stored.get(b"suspect") == _mark(job.stalledCounter - 1, job.attemptsStarted - 1, alone)


class Quarantine:
    """Holds one worker's suspects, and tests them while the workers and consumers of its event loop are paused."""

    def __init__(
        self,
        *,
        state: WorkerState,
        in_flight: InFlight,
        backend: Backend,
        reporter: Reporter,
        dispatcher: Dispatcher,
        max_stalled_count: int,
        batch_size: int | None,
        start_now: Callable[[list[Job]], object],
        on_pause: Callable[[], None],
    ) -> None:
        self._state, self._in_flight, self._backend, self._reporter = state, in_flight, backend, reporter
        self._dispatcher, self._max_stalls = dispatcher, max_stalled_count
        self._batch_size, self._start_now, self._on_pause = batch_size, start_now, on_pause
        self._suspects: list[Job] = []
        self._task: asyncio.Task[None] | None = None
        self._isolation = Isolation.of_running_loop()
        self._isolation.members.add(self)
        state.paused_by_quarantine = self._isolation.paused

    def screen(self, jobs: list[Job]) -> list[Job]:
        """Keeps the suspects among newly claimed jobs, fails the culprits, and returns the other jobs."""
        stalled = [job for job in jobs if STALLED_COUNT in job._stored]
        # With a limit of 0, the user has asked that no job run again after a stall.
        if not self._max_stalls or self._state.paused or self._state.stopping.done():
            return jobs
        # BullMQ never fails a scheduler's job for stalling.
        culprits = [job for job in stalled if _last_test_stalled(job, alone=True) and not job.repeatJobKey]
        suspects = [job for job in stalled if job not in culprits and self._is_suspect(job)]
        for job in culprits:
            job._stored = {**job._stored, DEFERRED_FAILURE: STALLED}
            self._start_now([job])  # The runner fails a job that has a deferred failure.
        self._suspects += suspects
        self._suspects.sort(key=lambda job: not _last_test_stalled(job, alone=False))
        if suspects and not self._task:
            self._task = self._state.spawn(self._run_suspects())
        return [job for job in jobs if job not in culprits and job not in suspects]

    def flush(self) -> None:
        """Hands back the suspects that have not started."""
        suspects = list(self._suspects)
        self._suspects.clear()
        self._dispatcher.hand_back(suspects)

    def close(self) -> None:
        self._isolation.members.discard(self)

    def is_busy(self) -> bool:
        return len(self._in_flight.jobs) > len(self._suspects) or self._dispatcher.awaits_reply

    def on_pause_change(self, paused: bool) -> None:
        self._state.paused_by_quarantine = paused
        if paused:
            self._on_pause()
        else:
            self._dispatcher.notify()

    def _is_suspect(self, job: Job) -> bool:
        stored, stalls = job._stored, job.stalledCounter
        if stored.get(DEFERRED_FAILURE, STALLED) != STALLED:  # It fails unrun, for another reason.
            return False
        if stalls > self._max_stalls or DEFERRED_FAILURE in stored:
            return True
        # A worker that runs one job at a time loses nothing by testing the job one stall sooner.
        return stalls == self._max_stalls and self._in_flight.capacity == len(self._isolation.members) == 1

    async def _run_suspects(self) -> None:
        try:
            async with self._isolation.turn():
                while self._suspects:
                    await self._run_next()
        finally:
            self._task = None

    async def _run_next(self) -> None:
        """Waits until the process runs nothing else, and then tests the next suspect or group."""
        await self._isolation.pause(LONGEST_PAUSE, unless=lambda: not self._suspects)
        group = self._suspects[: self._group_size(self._isolation.paused_for)]
        locked = [await self._reporter.retrying(partial(self._write_mark, job, len(group) == 1)) for job in group]
        started = []
        for job, is_locked in zip(group, locked, strict=True):
            if job not in self._suspects:  # A pause or a close has handed it back.
                continue
            self._suspects.remove(job)
            if is_locked:
                job._stored = {name: value for name, value in job._stored.items() if name != DEFERRED_FAILURE}
                started.append(job)
            else:
                self._dispatcher.forget(job)
        if started:
            self._reporter.log.warning("job.quarantined", job_ids=[job.id for job in started])
            self._start_now(started)
        await self._isolation.wait_for_suspect(lambda: self._in_flight.jobs.keys().isdisjoint(started), LONGEST_PAUSE)

    def _group_size(self, held_for: float) -> int:
        """Returns how many suspects to test at once. The square root keeps both rounds of tests short."""
        if held_for < SINGLY_FOR or not self._suspects or _last_test_stalled(self._suspects[0], alone=False):
            return 1
        return min(math.ceil(math.sqrt(len(self._suspects))), self._batch_size or self._in_flight.concurrency)

    async def _write_mark(self, job: Job, alone: bool) -> bool:
        """Returns False if the job's lock is lost."""
        mark = _mark(job.stalledCounter, job.attemptsStarted, alone)
        return bool(await self._backend.run("mark_suspect", (job.id, job.token, mark, STALLED)))
