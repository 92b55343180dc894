"""Tells the log, the listeners and the observers what a worker does."""

import asyncio
from collections.abc import Awaitable, Callable
from contextlib import suppress
from contextvars import Context
from functools import partial
from typing import Any, TypeAlias, TypeVar

from oneunit_redis.queues.emitter import Emitter
from oneunit_redis.queues.failure import Cancelled
from oneunit_redis.queues.finish_and_claim import COMPLETED, HANDED_BACK, POSTPONED, RETRY, Ending
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.outcome import Outcome, update_jobs
from oneunit_redis.queues.stacktrace import summary_for_log, trace_for_log
from oneunit_redis.queues.worker.correlation import correlation_id_of
from oneunit_redis.redaction import describe_error
from oneunit_redis.runtime.backoff import keep_trying
from oneunit_redis.runtime.caller import running_loop
from oneunit_redis.runtime.error_tracking import track_failure

_T = TypeVar("_T")

Observer: TypeAlias = Callable[[list[Outcome], int], object]
"""Gets the outcomes that one call to Redis has stored, and the server's time in milliseconds."""

SUMMARY_INTERVAL = 10.0
"""Seconds between summary lines. A line for each job would cost as much as the job."""
_LARGE_DATA = 8192
"""The bytes of data from which a job counts as large."""


class Reporter:
    def __init__(self, emitter: Emitter) -> None:
        self.log, self.emit, self.has_listeners = emitter._log, emitter.emit, emitter._has_listeners
        self.observers: list[Observer] = []
        self.reports_at_once = False
        """Set if an observer must hear of a step's outcomes before that step's jobs start."""
        self._loop: asyncio.AbstractEventLoop | None = None
        self._context: Context | None = None
        self._counts = dict.fromkeys(("completed", "retried", "failed", "postponed"), 0)
        self._counting_since = 0.0
        self._summary_timer: asyncio.TimerHandle | None = None

    def run_listeners_in(self, loop: asyncio.AbstractEventLoop, context: Context) -> None:
        self._loop, self._context = loop, context

    def emit_from_any_thread(self, event_name: str, *args: Any) -> None:
        """Emits on the worker's loop. From another thread, an event that has no listener does not wake the loop."""
        if self._loop in (None, running_loop()):
            self.emit(event_name, *args)
        elif self._loop and self.has_listeners(event_name):
            with suppress(RuntimeError):  # The loop has ended.
                self._loop.call_soon_threadsafe(self.emit, event_name, *args)

    def error(self, error: BaseException, event: str = "worker.error", **fields: Any) -> None:
        """Reports a fault of the worker or of Redis, as opposed to a handler's failure."""
        self.log.error(event, error=describe_error(error), **fields)
        self.emit_from_any_thread("error", error)

    def retrying(self, attempt: Callable[[], Awaitable[_T]]) -> Awaitable[_T]:
        """Repeats a call until Redis takes it, and reports the errors that it meets."""
        return keep_trying(attempt, self.log, "worker.error", partial(self.emit, "error"))

    def are_routine(self, endings: list[Ending]) -> bool:
        """Returns whether the endings are completions that are only to be counted, and whose report can wait.

        Large jobs do not wait, so that their memory is freed before the next jobs are decoded.
        """
        if self.reports_at_once or self.has_listeners("completed") or self.log.enabled("debug"):
            return False
        return all(each.kind is COMPLETED and len(each.job._stored.get(b"data", b"")) < _LARGE_DATA for each in endings)

    def emit_outcomes(self, outcomes: list[Outcome], now: int) -> None:
        """Reports outcomes that Redis has stored, after bringing their jobs up to date."""
        log, completions = self.log, 0
        logged, heard = log.enabled("debug"), self.has_listeners("completed")
        update_jobs(outcomes, now)
        for outcome in outcomes:
            ending = outcome.ending
            if ending.kind is COMPLETED:
                completions += 1
                if logged:
                    log.debug("job.completed", **_fields_of(ending.job))
                if heard:
                    self.emit("completed", ending.job, outcome.value)
            elif ending.kind is POSTPONED:
                self._counts["postponed"] += 1
            elif isinstance(outcome.value, Cancelled):
                self._counts["failed"] += 1
                log.info("job.cancelled", **_fields_of(ending.job))
                self.emit("failed", ending.job, outcome.value)
            elif ending.kind is not HANDED_BACK:
                self._report_failure(ending.job, outcome.value, retrying=ending.kind is RETRY)
        self._counts["completed"] += completions
        if self._loop and not self._summary_timer:
            self._counting_since = self._loop.time()
            self._summary_timer = self._loop.call_later(SUMMARY_INTERVAL, self.log_summary, context=self._context)
        for observe in self.observers:
            try:
                observe(outcomes, now)
            except Exception as error:
                log.error("observer.error", error=describe_error(error))

    def log_summary(self) -> None:
        """Logs how many attempts have ended since the last summary, if any have."""
        timer, self._summary_timer = self._summary_timer, None
        if timer and self._loop:
            timer.cancel()
            if any(self._counts.values()):
                elapsed = round(self._loop.time() - self._counting_since, 1)
                self.log.info("worker.summary", **self._counts, seconds=elapsed)
        self._counts = dict.fromkeys(self._counts, 0)

    def _report_failure(self, job: Job, error: BaseException, retrying: bool) -> None:
        self._counts["retried" if retrying else "failed"] += 1
        track_failure(job, error, final=not retrying)
        if self.log.enabled("error"):
            self.log.error(
                "job.failed",
                **_fields_of(job),
                attempt=job.attemptsMade,
                retrying=retrying,
                error=summary_for_log(error),
                exception=trace_for_log(error),
            )
        if self.has_listeners("failed"):
            self.emit("failed", job, error)


def _fields_of(job: Job) -> dict[str, Any]:
    fields = {"job_id": job.id, "job_name": job.name}
    if correlation_id := correlation_id_of(job):
        fields["correlation_id"] = correlation_id
    return fields
