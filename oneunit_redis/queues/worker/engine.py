"""Wires the parts of a running worker together, and closes them in order.

ARCHITECTURE.md follows a job through these parts.
No part refers to the engine. Where an earlier part calls a later one, it is given a callback.
"""

import asyncio
import itertools
import math
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from redis.exceptions import RedisError

from oneunit_redis.errors import JobStateError, JobTimeoutError
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.finish_and_claim import steps_for
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.orphans import repair_after_resume
from oneunit_redis.queues.outcome import Outcome
from oneunit_redis.queues.staging import finish_abandoned
from oneunit_redis.queues.worker.batches import Batcher
from oneunit_redis.queues.worker.cancellations import Cancellations
from oneunit_redis.queues.worker.config import WorkerConfig
from oneunit_redis.queues.worker.detached_threads import DetachedThreads
from oneunit_redis.queues.worker.dispatcher import Dispatcher
from oneunit_redis.queues.worker.execution import Execution
from oneunit_redis.queues.worker.executors import LoopExecutor, TaskExecutor, ThreadExecutor
from oneunit_redis.queues.worker.in_flight import InFlight
from oneunit_redis.queues.worker.in_process import IN_THIS_PROCESS
from oneunit_redis.queues.worker.locks import LockRenewer, lock_backend, renew
from oneunit_redis.queues.worker.notifier import Notifier
from oneunit_redis.queues.worker.processor import Processor
from oneunit_redis.queues.worker.quarantine import Quarantine, stall_limit
from oneunit_redis.queues.worker.rejected_outcomes import RejectedOutcomes
from oneunit_redis.queues.worker.reporter import Reporter
from oneunit_redis.queues.worker.runner import Runner
from oneunit_redis.queues.worker.stalled import StalledChecker
from oneunit_redis.queues.worker.state import WorkerState, cancel_all
from oneunit_redis.queues.worker.tracing import trace_handler
from oneunit_redis.runtime.caller import called_from

_HAND_OVER_TIMEOUT = 2.0
"""Seconds after the grace period in which outcomes and handed-back jobs must reach Redis."""
_LAST_SWEEP_TIMEOUT = 0.25
"""Seconds after that in which the last sweep must end, so that a close fits in the time that `shutdown` gives it."""
_HAND_OVER_SILENCE = 0.75
"""Seconds with no reply, after which the hand-over is sent again on a new socket."""


class Engine:
    """The parts of one running worker. `Worker.start` makes it."""

    def __init__(
        self,
        *,
        owner: Any,
        backend: Backend,
        config: WorkerConfig,
        processor: Processor,
        state: WorkerState,
        in_flight: InFlight,
        reporter: Reporter,
    ) -> None:
        """`owner` is the `Worker`, which becomes the `queue` of each job."""
        self.state, self._backend, self._config = state, backend, config
        self._in_flight, self._reporter = in_flight, reporter
        self._lock_backend = lock_backend(backend, config.lock_ms)
        self._executor = self._executor_for(processor)
        self._detached: DetachedThreads | None = None
        self._hand_over_by = math.inf
        self.steps = steps_for(backend, owner.opts)
        self._notifier = Notifier(
            state=state,
            in_flight=in_flight,
            backend=backend,
            reporter=reporter,
            client_name=owner.clientName,
            has_limiter=config.limiter is not None,
            on_wake=self._notify,
        )
        self.cancellations = Cancellations(
            owner=owner, state=state, in_flight=in_flight, reporter=reporter, stop=self._stop_cancelled
        )
        rejected = RejectedOutcomes(
            state=state,
            backend=backend,
            reporter=reporter,
            lock_ms=config.lock_ms,
            finish=self._finish,
            forget=self._forget,
            confirm_cancelled=self.cancellations.confirm,
        )
        self.dispatcher: Dispatcher = Dispatcher(
            owner=owner,
            state=state,
            in_flight=in_flight,
            steps=self.steps,
            tokens=map(f"{owner.id}:{{}}".format, itertools.count(1)),
            notifier=self._notifier,
            reporter=reporter,
            rejected=rejected,
            handlers_running=lambda: bool(self.runner.executions),
        )
        self.runner: Runner = Runner(
            config=config,
            state=state,
            executor=self._executor,
            dispatcher=self.dispatcher,
            notifier=self._notifier,
            reporter=reporter,
            tracing=partial(trace_handler, owner.id, config.worker_name) if config.telemetry else None,
            on_batch_ended=self._on_batch_ended,
            check_cancellations=self.cancellations.check,
        )
        self._batcher: Batcher = Batcher(
            state=state,
            in_flight=in_flight,
            dispatcher=self.dispatcher,
            size=config.batch_size or 1,
            wait=config.batch_wait,
            start_batch=self.runner.start_batch,
        )
        self._quarantine: Quarantine = Quarantine(
            state=state,
            in_flight=in_flight,
            backend=backend,
            reporter=reporter,
            dispatcher=self.dispatcher,
            max_stalled_count=config.max_stalled_count,
            batch_size=config.batch_size,
            start_now=self.runner.start_batch if config.batch_size else self.runner.start_each,
            on_pause=self._batcher.flush,
        )
        start = self._batcher.take if config.batch_size else self.runner.start_each
        self.dispatcher.deliver_to(self._quarantine.screen, start)
        self._locks = LockRenewer(
            state=state,
            in_flight=in_flight,
            backend=self._lock_backend,
            reporter=reporter,
            lock_ms=config.lock_ms,
            unanswered_claims=self.dispatcher.unanswered_claims,
            on_lost=self._on_locks_lost,
        )

    def locked_jobs(self) -> list[Job]:
        """Returns the jobs whose locks are kept. After a close, those are the jobs of threads that still run."""
        return [*self._in_flight.snapshot(), *(self._detached.jobs() if self._detached else ())]

    def stuck_executions(self) -> list[Execution]:
        """Returns the executions whose thread runs on past its timeout. Any thread may call this."""
        running = self.runner.executions.copy()
        return [each for each in running if each.in_thread and isinstance(each.stopped_by, JobTimeoutError)]

    def called_from_handler(self) -> bool:
        """Returns whether this call comes from a running handler, or from a task that one has started."""
        return called_from(self.runner.executions)

    async def work(self) -> None:
        """Takes jobs until the worker is told to stop."""
        state = self.state
        self._locks.start()
        state.spawn(self.cancellations.watch())  # It goes on while a close waits for the running jobs.
        tasks = [
            state.spawn(self._maintain()),
            state.spawn(self._notifier.listen()),
            state.spawn(self._repair_after_resumes()),
        ]
        self.dispatcher.notify()
        try:
            await asyncio.wait([state.stopping])
        except asyncio.CancelledError:
            state.stop_within(0)
        for task in tasks:
            task.cancel()

    def pause(self) -> None:
        self.state.paused = True
        if not self.state.stopping.done():
            self._hand_back_unstarted()
            self.state.spawn(self._notifier.wake_others())

    def resume(self) -> None:
        self.state.paused = False
        self.dispatcher.notify()

    async def drain(self) -> float:
        """Lets jobs finish until the deadline, hands back the rest, and closes. Returns the seconds of grace left.

        If this is cancelled, another call carries on.
        """
        state = self.state
        self._hand_back_unstarted()
        if self._in_flight.jobs:
            await state.wait_within_grace(self.dispatcher.idle())
        state.end_grace()
        self._hand_over_by = min(self._hand_over_by, state.loop.time() + _HAND_OVER_TIMEOUT)
        if in_threads := self.runner.stop_all():
            self._detach(in_threads)
        await asyncio.wait([state.spawn(self._hand_over())], timeout=self._hand_over_by - state.loop.time())
        await self.dispatcher.close()
        await cancel_all(state.tasks | self.runner.finishing)
        self._quarantine.close()
        self._reporter.log_summary()
        await self._executor.close()
        await self._notifier.close()
        await self._locks.close()
        with suppress(TimeoutError):
            async with asyncio.timeout_at(self._hand_over_by + _LAST_SWEEP_TIMEOUT):
                await self._backend.stop_maintenance()
        return max(state.deadline - state.loop.time(), 0)

    def _executor_for(self, processor: Processor) -> TaskExecutor | ThreadExecutor:
        if self._config.executor == "process" and not IN_THIS_PROCESS.get():
            from oneunit_redis.queues.worker.process_pool import ProcessExecutor

            rerun = self._config.max_stalled_count > 0
            return ProcessExecutor(processor, self._backend.name, self._backend.prefix, rerun_after_crash=rerun)
        if processor.is_async:
            return LoopExecutor(processor)
        return ThreadExecutor(processor, self._backend.name, self._lock_backend)

    def _notify(self) -> None:
        self.dispatcher.notify()

    def _finish(self, outcome: Outcome) -> None:
        self.dispatcher.finish(outcome)

    def _forget(self, job: Job) -> None:
        self.dispatcher.forget(job)

    def _stop_cancelled(self, reasons: Mapping[Job, str]) -> None:
        self.runner.stop_cancelled(reasons)

    def _on_batch_ended(self, execution: Execution) -> None:
        self._batcher.on_ended(execution)

    def _on_locks_lost(self, lost: set[Job]) -> None:
        if any(job in lost and not job._released for execution in self.runner.executions for job in execution.jobs):
            self.state.spawn(self._report_lost_locks(lost))

    async def _report_lost_locks(self, lost: set[Job]) -> None:
        lost = lost - await self.cancellations.check()  # A cancellation takes a job's lock too, and is no fault.
        ids = []  # Most locks are missing only because the job has just ended, so only running jobs count.
        for execution in self.runner.executions:
            if running := [job.id for job in execution.jobs if job in lost and not job._released]:
                ids += running
                execution.abort("The job's lock was lost")
        if ids:
            self._reporter.emit("lockRenewalFailed", ids)
        for job_id in ids:
            error = JobStateError(f"Could not renew the lock of job {job_id}. Another worker may run it", -2)
            self._reporter.error(error, "job.lock_lost", job_id=job_id)

    async def _maintain(self) -> None:
        """Announces that the worker is ready, and then runs its periodic checks."""
        backend, config, reporter = self._backend, self._config, self._reporter

        async def before_stalled_check() -> None:
            await self._notifier.register_connection()
            # After an outage, this worker must take back its own locks before it looks for jobs that have none.
            await renew(backend, self._in_flight.snapshot(), config.lock_ms)
            backend.sweeper.start()
            with suppress(RedisError):  # The next check tries again.
                await finish_abandoned(backend)

        await reporter.retrying(self._notifier.register_connection)
        await backend.check_server(reporter.log)
        reporter.log.info("worker.ready", concurrency=self._in_flight.concurrency)
        reporter.emit("ready")
        max_stalls = stall_limit(config.max_stalled_count)
        checker = StalledChecker(backend, reporter, max_stalls=max_stalls, interval_ms=config.stalled_interval_ms)
        await checker.watch(before_stalled_check)

    async def _repair_after_resumes(self) -> None:
        """Puts back the jobs that a resume by BullMQ 5 has dropped. It has its own task, as a repair may be long."""
        while True:
            with suppress(RedisError):  # The next round tries again.
                await repair_after_resume(self._backend, self._reporter.log)
            await asyncio.sleep(self._config.stalled_interval_ms / 1000)

    def _hand_back_unstarted(self) -> None:
        self._quarantine.flush()
        self._batcher.flush()

    def _detach(self, executions: list[Execution]) -> None:
        self._locks.keep_backend_open = True
        self._detached = DetachedThreads(executions, self._lock_backend, self._reporter, self._config.lock_ms)
        for execution in executions:
            for job in execution.jobs:
                self.dispatcher.forget(job)

    async def _hand_over(self) -> None:
        """Sends Redis the last outcomes and the jobs that go back."""
        await self.dispatcher.resend()
        await asyncio.wait([idle := self.dispatcher.idle()], timeout=_HAND_OVER_SILENCE)
        if not idle.done():  # A half-open socket would show only after the time for closing is over.
            self._backend.transport.connections().retire()
            await self.dispatcher.resend(everything=True)
        await asyncio.wait([self.dispatcher.idle()])
        if self._detached:
            await self._detached.wait_briefly()
        await self._notifier.wake_others()
