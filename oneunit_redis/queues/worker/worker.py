"""The public `Worker`, and the functions through which the rest of the package looks inside one."""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from typing import Any, NoReturn
from uuid import uuid4

import bullmq
import redis.exceptions

from oneunit_redis.errors import ClosedError, InvalidOptionError, RateLimitError
from oneunit_redis.log import Log
from oneunit_redis.options import Duration, seconds, text
from oneunit_redis.queues import otel_metrics
from oneunit_redis.queues.add_hooks import passing_on_context
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.emitter import Emitter
from oneunit_redis.queues.factory_made import FactoryMade
from oneunit_redis.queues.failure import cancel_reason
from oneunit_redis.queues.finish_and_claim import step_settings
from oneunit_redis.queues.flows import create_flow_producer
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.job_options import millis, positive
from oneunit_redis.queues.types import MetricsOptions
from oneunit_redis.queues.worker.config import WorkerConfig
from oneunit_redis.queues.worker.engine import Engine
from oneunit_redis.queues.worker.events import Subscribe, Unsubscribe
from oneunit_redis.queues.worker.in_flight import InFlight
from oneunit_redis.queues.worker.manual import next_job
from oneunit_redis.queues.worker.processor import checked_processor
from oneunit_redis.queues.worker.reporter import Observer, Reporter
from oneunit_redis.queues.worker.state import WorkerState
from oneunit_redis.runtime.caller import called_from, running_loop
from oneunit_redis.runtime.lifecycle import DEFAULT_GRACE, Resource, Stage
from oneunit_redis.runtime.sync import running_a_worker
from oneunit_redis.runtime.transactions import immediately


def _replaced(name: str, advice: str) -> Callable[..., NoReturn]:
    """Returns a stand-in for a method of the `bullmq` package's own run loop, which this worker does not use."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise InvalidOptionError(f"Worker.{name} is part of the bullmq package's own run loop. {advice}")

    return refuse


class Worker(FactoryMade, Emitter, Resource, bullmq.Worker):
    """Runs the jobs of one queue. `create_worker` makes it.

    It emits ready, active (job, "waiting"), progress (job, progress), completed (job, result), failed (job, error),
    stalled (job id), locksRenewed ({"count", "jobIds"}), lockRenewalFailed (job ids), drained, paused, resumed,
    error (error), closing and closed.
    """

    _made_by = "create_worker(name, processor, connection)"
    _stage = Stage.WORKERS
    opts: Any
    keys: dict[str, str]
    backend: Backend
    on: Subscribe  # type: ignore[assignment]
    once: Subscribe  # type: ignore[assignment]
    off: Unsubscribe  # type: ignore[assignment]
    RateLimitError = RateLimitError

    moveToActive = _replaced("moveToActive", "Call getNextJob(token)")
    nextJobFromJobData = _replaced("nextJobFromJobData", "Call getNextJob(token)")
    waitForJob = _replaced("waitForJob", "Call getNextJob(token), which waits for a job")
    getBlockTimeout = _replaced("getBlockTimeout", "Call getNextJob(token), which waits for a job")
    processJob = _replaced("processJob", "Give the worker a processor, or call job.moveToCompleted")
    extendLocks = _replaced("extendLocks", "Locks are renewed for you. By hand, call job.extendLock")
    runStalledJobsCheck = _replaced("runStalledJobsCheck", "The worker checks every stalled_interval")
    cancelProcessing = _replaced("cancelProcessing", "Call cancelAllJobs() or close(force=True)")

    def __init__(self, backend: Backend, processor: Any, config: WorkerConfig, log: Log) -> None:
        Emitter.__init__(self, Log(log, queue=backend.name))
        self.backend, self.client, self.scripts, self.keys = backend, backend.conn, backend.scripts, backend.keys
        self.name, self.prefix, self.qualifiedName = backend.name, backend.prefix, backend.qualifiedName
        self.opts = {"prefix": self.prefix, "connection": self.client, **config.bullmq_options()}
        self.id, self.processor, self.workerName = uuid4().hex, processor, config.worker_name
        self.clientName = backend.clientName(self.workerName and f":w:{self.workerName}")
        self.running = self.paused = self.closing = self.closed = False
        self._job_scheduler = None  # The inherited `jobScheduler` reads this.
        self._config, self._reporter = config, Reporter(self)
        if config.telemetry:
            self._reporter.observers.append(otel_metrics.count_endings)
        else:
            self.opts["telemetry"] = False  # Its jobs read this when they move themselves.
        self._in_flight = InFlight(config.concurrency, config.batch_size)
        self._processor = None if processor is None else checked_processor(processor, config)
        self._engine: Engine | None = None
        if self._processor and config.executor == "process":
            from oneunit_redis.queues.worker.process_pool import pickled_processor

            pickled_processor(self._processor)
        if self._processor and config.autorun:
            self.start()

    def __repr__(self) -> str:
        return f"<Worker {self.qualifiedName!r} at {self.backend.transport.config}>"

    @property
    def concurrency(self) -> int:
        """The most jobs, or batches, that run at once. It may be set while the worker runs."""
        return self._in_flight.concurrency

    @concurrency.setter
    def concurrency(self, concurrency: int) -> None:
        self.opts["concurrency"] = positive(concurrency, "concurrency")
        self._in_flight.set_concurrency(self.opts["concurrency"])
        if self._engine:
            self._engine.dispatcher.notify()

    @property
    def alive(self) -> bool:
        """False only if the worker's own tasks have died. A worker that is idle, full or cut off is alive."""
        if self._engine is None:
            return True
        state = self._engine.state
        return state.fault is None and (self.closing or not state.main_task.done())

    @property
    def active_count(self) -> int:
        """The number of jobs that the worker holds now."""
        return len(self._in_flight.jobs)

    def isRunning(self) -> bool:
        return self.running

    def isPaused(self) -> bool:
        return self.paused

    def start(self) -> None:
        """Starts working in the background, if it has not already. It needs a running event loop."""
        if self.closing:
            raise ClosedError(f"The worker of queue {self.name!r} is closed. Create a new one")
        if self._engine:
            return
        if self._processor is None:
            raise InvalidOptionError("This worker has no processor. Take its jobs with getNextJob(token)")
        if not running_loop():
            raise InvalidOptionError(
                "A worker needs a running event loop. Create it in async code, "
                "or pass autorun=False and call `await worker.run()` later"
            )
        state = WorkerState(self.name, self._main(), partial(self._reporter.error, event="worker.died"))
        self.running, state.paused = True, self.paused
        self._reporter.run_listeners_in(state.loop, state.context)
        self._engine = Engine(
            owner=self,
            backend=self.backend,
            config=self._config,
            processor=self._processor,
            state=state,
            in_flight=self._in_flight,
            reporter=self._reporter,
        )

    async def run(self) -> None:
        """Starts if need be, and returns once the worker is closed. Cancelling it hands the running jobs back.

        If the worker dies, this raises the error that it died of.
        """
        if not self.closing:
            self.start()
        if engine := self._engine:
            await self._join(engine.state)
            if engine.state.fault:
                raise engine.state.fault

    async def waitUntilReady(self) -> None:
        """Returns once Redis has answered."""
        await self.backend.call("EXISTS", "meta")

    async def pause(self, do_not_wait_active: bool = False) -> None:
        """Takes no more jobs, and waits for those that it holds."""
        was_paused = self.paused
        stop_claiming(self)
        if (engine := self._engine) and not (do_not_wait_active or self.closing or engine.called_from_handler()):
            await asyncio.wait([engine.dispatcher.idle()])
        if not was_paused:
            self.emit("paused")

    def resume(self) -> None:
        """Takes jobs again after `pause`."""
        if self.paused:
            self.paused = False
            if self._engine:
                self._engine.resume()
            self.emit("resumed")

    async def rateLimit(self, expire_time_ms: float) -> None:
        """Holds the queue for that long. Then raise `RateLimitError` to put the job back."""
        await self.backend.rate_limit(millis(expire_time_ms, "The rate limit's time"))

    def cancelJob(self, job_id: str, reason: str | None = None) -> bool:
        """Cancels a job as `Queue.cancel` does, if this worker is running it. Returns False if it is not."""
        cancel_reason(reason)  # Refuses a bad reason in the caller's thread.
        if not (engine := self._engine):
            return False
        running = (job for execution in engine.runner.executions.copy() for job in execution.jobs)
        if not (job := next((job for job in running if job.id == job_id and not job._released), None)):
            return False
        if running_loop() is engine.state.loop:
            engine.cancellations.cancel(job, reason)
        else:
            engine.state.loop.call_soon_threadsafe(engine.cancellations.cancel, job, reason)
        return True

    def cancelAllJobs(self, reason: str | None = None) -> None:
        """Aborts the signal of every running job, as before a shutdown. Each handler decides how its attempt ends."""
        for execution in self._engine.runner.executions if self._engine else ():
            execution.abort(reason)

    async def getNextJob(self, token: str, block: bool = True) -> Job | None:
        """Claims one job to work by hand, waiting up to 5 s for one. The caller must extend its lock."""
        if self.closing:
            return None
        try:
            return await next_job(
                text(token, "token"),
                block=block,
                owner=self,
                backend=self.backend,
                config=self._config,
                reporter=self._reporter,
                stopped=lambda: self.closing or self.paused,
            )
        except redis.exceptions.ConnectionError:
            if self.closing:
                return None
            raise

    async def close(self, force: bool = False, *, timeout: Duration | None = None) -> None:
        """Takes no more jobs, and gives the running ones `timeout` seconds: 20 by default, and none with `force`.

        The jobs that are left then, or when this call is cancelled, go back to waiting with no attempt used.
        """
        grace = DEFAULT_GRACE if timeout is None else seconds(timeout, "timeout", allow_zero=True)
        await self._close_within(0 if force else grace)

    async def _close_within(self, grace: float) -> None:
        self._begin_closing()
        if not (engine := self._engine) or engine.state.main_task.cancelled():  # It never started.
            return await super()._close_within(grace)
        state = engine.state
        if state.main_task.done():
            return None
        state.stop_within(grace)
        # A handler or a listener that waited for the worker to close would be waiting for itself.
        in_listener = self._in_listener() or (called_from([state]) and self._listening)
        return None if in_listener or engine.called_from_handler() else await self._join(state)

    def _progressed(self, job: Job, progress: Any) -> None:
        """Called by a job, on any thread, once Redis has stored its progress."""
        self._log.debug("job.progress", job_id=job.id)
        self._reporter.emit_from_any_thread("progress", job, progress)

    async def _add_flows(self, parent: Job, flows: list[Any]) -> None:
        """Called by a job, on any thread, to add its children through the job's own connection."""
        config, backend = self._config, parent.backend
        async with create_flow_producer(
            backend.client_ref.client,
            prefix=backend.prefix,
            on_add=(*passing_on_context(parent), *config.on_add),
            telemetry=config.telemetry,
            logger=self._log,
        ) as producer:
            with immediately():  # The job is about to wait for them, so they cannot wait for its transaction.
                await producer.addBulk(flows)

    def _begin_closing(self) -> None:
        if not self.closing:
            self.closing = True
            self._log.info("worker.closing")
            self.emit("closing")

    async def _join(self, state: WorkerState) -> None:
        """Waits until the worker has closed. If the caller is cancelled, the worker closes at once."""
        try:
            if not state.main_task.done():
                await asyncio.wait([state.main_task])
        except asyncio.CancelledError:
            self._begin_closing()
            state.stop_within(0)
            raise

    async def _main(self) -> None:
        assert self._engine
        with running_a_worker():
            await self._engine.work()
            self._begin_closing()
            while True:
                # A loop that is ending cancels its tasks and waits for them, so the close goes on with no grace.
                with suppress(asyncio.CancelledError):
                    return await self._release(await self._engine.drain())

    async def _release(self, grace: float) -> None:
        if not self.closed:
            self.running, self.closed = False, True
            self._log.info("worker.closed")
            self.emit("closed")
            await self._finish_listeners(grace)
        await self.backend.close()


def in_handler_of(worker: Worker) -> bool:
    """Returns whether this call comes from a running handler of the worker, or from a task that one has started."""
    return worker._engine is not None and worker._engine.called_from_handler()


def stop_claiming(worker: Worker) -> None:
    """Pauses the worker this instant, without waiting and without an event."""
    worker.paused = True
    if worker._engine:
        worker._engine.pause()


def add_observer(worker: Worker, observer: Observer) -> None:
    """Has `observer` called with the outcomes of each step, which costs less than a listener for each job."""
    worker._reporter.observers.append(observer)
    worker._reporter.reports_at_once = True


def collect_metrics(worker: Worker, metrics: MetricsOptions) -> None:
    """Switches BullMQ's per-minute counts on, unless the `metrics` option already has."""
    worker.opts.setdefault("metrics", metrics)
    if worker._engine:
        worker._engine.steps.configure(**step_settings(worker.opts))


def locked_jobs(worker: Worker) -> list[Job]:
    """Returns the jobs whose locks the worker keeps. Any thread may call this."""
    return worker._engine.locked_jobs() if worker._engine else []


def stuck_handlers(worker: Worker) -> list[list[Job]]:
    """Returns the jobs of each thread that runs on past its timeout. Any thread may call this."""
    return [execution.jobs for execution in worker._engine.stuck_executions()] if worker._engine else []
