"""A worker's processor that finds each job's handler by the job's name, and checks payloads and results."""

import inspect
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from bullmq import UnrecoverableError

from oneunit_redis import codec
from oneunit_redis.errors import InvalidPayloadError, RetryLaterError
from oneunit_redis.log import Log
from oneunit_redis.payloads.payload_codec import PayloadCodec
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.worker.batch_results import split_batch_result
from oneunit_redis.runtime.functions import is_async

_LONGEST_PAUSE = 60
"""The most seconds for which a job with an unknown name is put back. The pauses double from 1 s up to this."""
_MAX_WARNINGS = 100


@dataclass(frozen=True, slots=True)
class Route:
    """The handler of one job name. It can be pickled, for a child process."""

    function: Callable[..., Any]
    arity: int
    payload: PayloadCodec
    result: PayloadCodec

    def read(self, job: Job) -> Any:
        """Returns the job's typed payload. A wrong one fails the job for good."""
        try:
            return self.payload.decode(job._stored.get(b"data") or b"{}")
        except InvalidPayloadError as error:
            raise UnrecoverableError(str(error)) from None

    def call(self, job: Job) -> Any:
        """Calls the handler with as many of the payload, the job and its signal as it takes."""
        if self.arity == 3:
            return self.function(self.read(job), job, job.signal)
        return self.function(*(self.read(job), job)[: self.arity])

    def write(self, value: Any) -> Any:
        """Returns a result as plain data. A wrong one is not retried: the work is done, and would only be repeated."""
        if value is None and self.result.annotation in (None, Any):
            return None
        try:
            return codec.loads(self.result.encode(value))
        except InvalidPayloadError as error:
            raise UnrecoverableError(str(error)) from None

    async def write_awaited(self, running: Awaitable[Any]) -> Any:
        return self.write(await running)


class _SubBatch:
    """The jobs of a batch that have one name and a valid payload, and the call of their handler.

    If they are the whole batch, the handler's exception is raised, for middleware to see. Otherwise it is their result.
    """

    def __init__(self, route: Route, payloads: dict[Job, Any], is_whole_batch: bool) -> None:
        self._route, self._payloads = route, payloads
        self._caught = () if is_whole_batch else Exception
        self._argument = list(payloads.values())
        try:
            self.value = route.function(*(self._argument, list(payloads))[: route.arity])
        except self._caught as error:
            self.value = [error] * len(payloads)

    async def wait(self) -> None:
        """Replaces an async handler's coroutine with what it returns."""
        try:
            self.value = await self.value
        except self._caught as error:
            self.value = [error] * len(self._payloads)

    def results(self) -> dict[Job, Any]:
        """Returns each job's result as plain data, or its exception."""
        values = split_batch_result(list(self._payloads.values()), self._argument, self.value, "payloads")
        return dict(zip(self._payloads, map(self._result, values), strict=True))

    def _result(self, value: Any) -> Any:
        try:
            return value if isinstance(value, BaseException) else self._route.write(value)
        except UnrecoverableError as error:
            return error


class Router:
    """The handlers of one queue. Any other job waits `unknown_job_timeout` seconds for a newer worker."""

    def __init__(self, queue: str, routes: dict[str, Route], unknown_job_timeout: float) -> None:
        self._queue, self._routes, self._unknown_job_timeout = queue, routes, unknown_job_timeout
        self._warned_of: set[str] = set()

    def processor(self, batches: bool) -> Callable[[Any], Any]:
        """Returns the processor. It is a plain `def` if any handler is, so that the worker gives it a thread.

        The worker awaits what a plain processor returns, which is how the async handlers beside it reach the loop.
        """
        if all(is_async(route.function) for route in self._routes.values()):
            return self.run_batch_async if batches else self.run_async
        return self.run_batch if batches else self.run

    async def run_async(self, job: Job) -> Any:
        route = self._route(job)
        return route.write(await route.call(job))

    def run(self, job: Job) -> Any:
        route = self._route(job)
        value = route.call(job)
        return route.write_awaited(value) if inspect.isawaitable(value) else route.write(value)

    async def run_batch_async(self, jobs: list[Job]) -> Any:
        results = self.run_batch(jobs)
        return await results if inspect.isawaitable(results) else results

    def run_batch(self, jobs: list[Job]) -> Any:
        """Gives each name's handler that name's valid payloads. A job with a wrong payload fails alone."""
        results: dict[Job, Any] = dict.fromkeys(jobs)
        by_name: dict[str, dict[Job, Any]] = {}
        for job in jobs:
            try:
                payload = self._route(job).read(job)
                by_name.setdefault(job.name, {})[job] = payload
            except (UnrecoverableError, RetryLaterError) as error:
                results[job] = error
        unfinished = []
        for name, payloads in by_name.items():
            call = _SubBatch(self._routes[name], payloads, len(payloads) == len(jobs))
            if inspect.isawaitable(call.value):
                unfinished.append(call)
            else:
                results |= call.results()
        return _finish_batch(results, unfinished) if unfinished else list(results.values())

    def _route(self, job: Job) -> Route:
        if route := self._routes.get(job.name):
            return route
        # The time is counted in pauses, and not from the job's age: a job may pass `unknown_job_timeout` in a
        # backlog, or while it is delayed, and must still get its chance of a newer worker.
        pauses = max(job.attemptsStarted - job.attemptsMade - 1, 0)
        doubled = min(pauses, _LONGEST_PAUSE.bit_length())
        waited = min(2**doubled - 1 + (pauses - doubled) * _LONGEST_PAUSE, (job.processedOn - job.timestamp) / 1000)
        if (left := self._unknown_job_timeout - max(waited, 0)) > 0:
            self._warn_once(job)
            raise RetryLaterError(min(2**doubled, _LONGEST_PAUSE, left))
        raise UnrecoverableError(
            f"This worker of queue {self._queue!r} has no handler for the job name {job.name[:100]!r}. "
            f"It handles: {', '.join(map(repr, self._routes))}"
        )

    def _warn_once(self, job: Job) -> None:
        if (name := job.name[:100]) not in self._warned_of and len(self._warned_of) < _MAX_WARNINGS:
            self._warned_of.add(name)
            log = getattr(job.queue, "_log", None) or Log(None, queue=self._queue)  # A child process has no worker.
            log.warning("job.unknown_name", job_name=name, job_id=job.id, fails_after=self._unknown_job_timeout)


async def _finish_batch(results: dict[Job, Any], unfinished: list[_SubBatch]) -> list[Any]:
    try:
        for call in unfinished:
            await call.wait()
            results |= call.results()
    finally:
        for call in unfinished:  # After a timeout, some have not started.
            if inspect.iscoroutine(call.value):
                call.value.close()
    return list(results.values())
