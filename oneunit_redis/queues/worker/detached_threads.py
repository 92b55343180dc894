"""Keeps and then stores the jobs of threads that were still running when their worker closed."""

import asyncio
from concurrent.futures import Future
from functools import partial

from bullmq import AbortError, UnrecoverableError

from oneunit_redis.errors import InvalidPayloadError, JobStateError, OutcomeUnknownError
from oneunit_redis.queues import cancellation
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.outcome import Outcome, Undecided, settle
from oneunit_redis.queues.worker.execution import CLEAN_UP_GRACE, Closing, Execution
from oneunit_redis.queues.worker.job_results import job_results, outcome_of
from oneunit_redis.queues.worker.locks import renew
from oneunit_redis.queues.worker.reporter import Reporter
from oneunit_redis.redaction import describe_error
from oneunit_redis.runtime.backoff import keep_trying
from oneunit_redis.runtime.detached import finish_detached
from oneunit_redis.runtime.thread_runner import ThreadCall

_REJECTIONS = (JobStateError, InvalidPayloadError, UnrecoverableError)
_STORE_TIMEOUT = 60.0
"""Seconds to wait for Redis. The worker is closed, so nothing else would end the wait."""


class DetachedThreads:
    """Takes over the executions and the backend, which it closes after the last job is stored."""

    def __init__(self, executions: list[Execution], backend: Backend, reporter: Reporter, lock_ms: int) -> None:
        self._backend, self._reporter, self._lock_ms = backend, reporter, lock_ms
        self._stored = {execution: Future[None]() for execution in executions}
        self._unanswered: set[Job] = set()
        finishers = [self._finish(each, call, call.detach()) for each in executions if (call := each.thread)]
        finish_detached(finishers, self._renew_periodically(), partial(backend.transport.close, final=True))

    def jobs(self) -> list[Job]:
        """Returns the jobs that are still locked. Any thread may call this."""
        return [job for execution in self._stored for job in execution.jobs if not job._released]

    async def wait_briefly(self) -> None:
        """Gives a moment to the threads that have ended, or whose signal has told them to."""
        if storing := [
            asyncio.wrap_future(stored)
            for execution, stored in self._stored.items()
            if execution.has_signal or (execution.thread and execution.thread.done)
        ]:
            await asyncio.wait(storing, timeout=CLEAN_UP_GRACE)

    async def _renew_periodically(self) -> None:
        while True:
            await keep_trying(
                lambda: renew(self._backend, self.jobs(), self._lock_ms), self._reporter.log, "worker.error"
            )
            await asyncio.sleep(self._lock_ms / 3000)

    async def _finish(self, execution: Execution, call: ThreadCall, ended: Future[None]) -> None:
        await asyncio.wrap_future(ended)
        error, log = call.error, self._reporter.log
        if isinstance(error, asyncio.CancelledError) or (
            isinstance(error, AbortError) and error.reason == str(Closing())
        ):
            error = Closing()
        try:
            async with asyncio.timeout(_STORE_TIMEOUT):
                for result in job_results(execution, call.value, execution.stopped_by or error):
                    if isinstance(outcome := outcome_of(result, self._reporter), Undecided):
                        outcome = await outcome.decide()
                    if outcome:
                        await keep_trying(partial(self._store, outcome), log, "worker.error")
        except Exception as fault:
            log.error("worker.error", error=describe_error(fault))
        if left := [job for job in execution.jobs if not job._released]:
            log.warning("worker.jobs_left", count=len(left), advice="Redis did not confirm that they were stored")
        for job in left:
            job._released = True
        self._stored[execution].set_result(None)

    async def _store(self, outcome: Outcome) -> None:
        job = outcome.ending.job
        await renew(self._backend, [job], self._lock_ms)  # An outage may have outlasted the lock.
        try:
            await settle(outcome)
        except OutcomeUnknownError:
            self._unanswered.add(job)
            raise
        except _REJECTIONS as rejection:
            if reason := await cancellation.confirm(self._backend, job):
                await cancellation.cancel_late_children(self._backend, job, reason)
                job._released = True
            elif job in self._unanswered:  # Redis refuses a second copy of an outcome that it has stored.
                job._released = True
            elif isinstance(rejection, JobStateError):  # The job is no longer this worker's, so it is not left locked.
                self._reporter.log.error("job.lock_lost", error=describe_error(rejection), job_id=job.id)
                job._released = True
