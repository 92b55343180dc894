"""OpenTelemetry metrics with the names, units and attributes of Node BullMQ's."""

import sys
from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import Any

from oneunit_redis import __version__
from oneunit_redis.queues.add_call import AddCall
from oneunit_redis.queues.backend import now_ms
from oneunit_redis.queues.finish_and_claim import COMPLETED, FAILED, HANDED_BACK, POSTPONED, RETRY, Ending
from oneunit_redis.queues.otel_providers import METER
from oneunit_redis.runtime.sync import is_sync
from oneunit_redis.runtime.transactions import open_transaction

_API = "opentelemetry.metrics"
_STATES = ("completed", "failed", "delayed", "retried", "waiting", "waiting-children")
_STATE_AFTER = {
    COMPLETED: "completed",
    FAILED: "failed",
    POSTPONED: "delayed",
    RETRY: "retried",
    HANDED_BACK: "waiting",
}
_MOST_NAMES = 1000
"""The most job names with series of their own. A program may put an id in each name, and the SDK forgets no series."""


class _Instruments:
    def __init__(self, meter: Any) -> None:
        self._names: set[str] = set()
        self._added = meter.create_counter("bullmq.jobs.added", "1", "Number of jobs added to the queue")
        self._moved = {
            state: meter.create_counter(f"bullmq.jobs.{state.replace('-', '_')}", "1", f"Number of jobs {state}")
            for state in _STATES
        }
        self._duration = meter.create_histogram("bullmq.job.duration", "ms", "Job processing duration")
        self.counts = meter.create_gauge("bullmq.queue.jobs", "{jobs}", "Number of jobs in the queue by state")

    def count_added(self, call: AddCall) -> None:
        for (queue, name), count in Counter((job.queue, job.name) for job in call.jobs).items():
            self._added.add(count, self._attributes(queue, name))

    def count_moved(self, job: Any, state: str, now: int) -> None:
        attributes = {**self._attributes(job.queueName, job.name), "bullmq.job.state": state}
        self._moved[state].add(1, attributes)
        if job.processedOn:
            self._duration.record(max(now - job.processedOn, 0), attributes)

    def _attributes(self, queue: str, name: str) -> dict[str, str]:
        if len(self._names) < _MOST_NAMES:
            self._names.add(name)
        return {"bullmq.queue.name": queue, "bullmq.job.name": name if name in self._names else "(other)"}


def instruments() -> _Instruments | None:
    """Returns the instruments, or None until the application has set a meter provider."""
    if not METER.may_be_set():
        return None
    api: Any = sys.modules.get(_API)  # Another thread may still be importing it.
    return _instruments_of(api.get_meter_provider()) if hasattr(api, "get_meter_provider") else None


@contextmanager
def count_add(call: AddCall) -> Iterator[None]:
    """Counts the call's jobs once they are stored, which in a transaction is after its commit. This is an add hook."""
    yield
    if found := instruments():
        if is_sync() and (transaction := open_transaction()):
            transaction.on_commit(partial(found.count_added, call))
        else:
            found.count_added(call)


def count_endings(outcomes: list[Any], now: int) -> None:
    """Counts the outcomes that Redis has stored. This is a worker's `Observer`."""
    if found := instruments():
        for outcome in outcomes:
            found.count_moved(outcome.ending.job, _state_after(outcome.ending), now)


def count_move(job: Any, state: str) -> None:
    """Counts a job that its handler has moved to `state`."""
    if (found := instruments()) and job.queue.opts.get("telemetry", True):
        found.count_moved(job, state, now_ms())


def record_counts(queue: str, counts: Mapping[str, int]) -> None:
    """Sets the gauge of a queue's jobs in each state."""
    if found := instruments():
        for state, count in counts.items():
            found.counts.set(count, {"bullmq.queue.name": queue, "bullmq.queue.jobs.state": state})


def _state_after(ending: Ending) -> str:
    """Returns Node's name for an ending. Node counts a retry that has a back-off as delayed."""
    return "delayed" if ending.kind is RETRY and ending.delay else _STATE_AFTER[ending.kind]


@lru_cache(maxsize=1)
def _instruments_of(provider: Any) -> _Instruments | None:
    if type(provider).__module__.startswith(_API):  # The API's own providers record nothing.
        return None
    return _Instruments(provider.get_meter("oneunit_redis", __version__))
