"""Runs claimed jobs, and gives the dispatcher their outcomes."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import copy_context
from functools import partial
from typing import Any, NoReturn, TypeAlias

from bullmq import UnrecoverableError

from oneunit_redis.errors import RateLimitError
from oneunit_redis.queues import spans
from oneunit_redis.queues.failure import Cancelled, given_reason, is_cancel_reason
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.job_fields import DEFERRED_FAILURE, REPEAT_JOB_KEY
from oneunit_redis.queues.log_context import JOB_ID
from oneunit_redis.queues.outcome import Outcome, Undecided, completed, failed_for_good
from oneunit_redis.queues.stacktrace import forget_earlier_raises
from oneunit_redis.queues.worker.claims import follow_schedule, load_or_reject
from oneunit_redis.queues.worker.config import WorkerConfig
from oneunit_redis.queues.worker.correlation import bind_correlation_id, has_correlation_id
from oneunit_redis.queues.worker.dispatcher import Dispatcher
from oneunit_redis.queues.worker.execution import CLEAN_UP_GRACE, Closing, Execution
from oneunit_redis.queues.worker.executors import TaskExecutor, ThreadExecutor
from oneunit_redis.queues.worker.job_results import job_results, outcome_of
from oneunit_redis.queues.worker.notifier import Notifier
from oneunit_redis.queues.worker.processor import Batch
from oneunit_redis.queues.worker.reporter import Reporter
from oneunit_redis.queues.worker.state import WorkerState
from oneunit_redis.queues.worker.timeouts import Timeouts
from oneunit_redis.runtime.caller import mark_handler
from oneunit_redis.runtime.middleware import Chain, Middleware
from oneunit_redis.runtime.signals import ends_the_process
from oneunit_redis.runtime.thread_runner import ThreadCall

_Outcomes: TypeAlias = dict[Job, Outcome | Undecided | None]
"""What `outcome_of` returned for each job."""

_CHAIN_LIFETIME = 0.002
"""Seconds for which a chain of middleware is reused. Building one costs a tenth of a quick job."""

_SIGNAL_GRACE = 0.2
"""Seconds between the signal of a cancelled async handler and the cancellation of its task."""
_FRESH_CLAIM = 0.05
"""A batch whose first job was claimed more seconds ago than this is checked for cancellations before it runs."""


class Runner:
    """Gives each job, or each batch, an `Execution` with a `contextvars` context of its own."""

    def __init__(
        self,
        *,
        config: WorkerConfig,
        state: WorkerState,
        executor: TaskExecutor | ThreadExecutor,
        dispatcher: Dispatcher,
        notifier: Notifier,
        reporter: Reporter,
        tracing: Middleware | None,
        on_batch_ended: Callable[[Execution], None],
        check_cancellations: Callable[[], Awaitable[object]],
    ) -> None:
        self._config, self._state, self._executor, self._dispatcher = config, state, executor, dispatcher
        self._notifier, self._reporter = notifier, reporter
        self._tracing, self._on_batch_ended = tracing, on_batch_ended
        self._check_cancellations = check_cancellations
        self.executions: dict[Execution, None] = {}
        """The executions whose handler has yet to end."""
        self.finishing: set[asyncio.Task[Any]] = set()
        """The tasks that end jobs whose outcomes wait for a back-off strategy or for Redis."""
        self._timeouts = Timeouts(self.executions, self.stop)
        self._on_start = partial(self._timeouts.start, timeout=config.timeout) if config.timeout else None
        self._context = state.context.copy()  # What a listener binds in the worker's context must not reach the jobs.
        self._chain: Chain = ()
        self._chain_expires_at = 0.0

    def start_each(self, jobs: list[Job]) -> None:
        """Starts an execution for each job."""
        if not jobs:
            return None
        if jobs[0]._locked_at > self._chain_expires_at:
            self._refresh_chain()
        executor, max_starts = self._executor, self._config.max_started_attempts
        if not isinstance(executor, ThreadExecutor):
            for job in jobs:
                self._start_task(Execution([job], job))
            return None
        calls = []
        for job in jobs:
            execution = Execution([job], job)
            if REPEAT_JOB_KEY in job._stored or load_or_reject(job, max_starts):
                self._start_task(execution)
            else:
                self.executions[execution] = None
                calls.append(self._context.copy().run(self._thread_call, executor, execution))
        return executor.start(*calls)

    def start_batch(self, jobs: list[Job]) -> Execution:
        """Starts one execution for all the jobs."""
        self._refresh_chain()
        self._start_task(execution := Execution(jobs, None))
        return execution

    def stop(self, execution: Execution, reason: BaseException) -> None:
        """Stops one execution, whose jobs then end as if the handler had raised `reason`.

        The signal is aborted. A task is cancelled, and is abandoned if it ignores that. A child process is killed.
        A thread cannot be stopped, so its jobs keep their locks and their slots until it ends.
        """
        execution.stopped_by = execution.stopped_by or reason
        execution.abort(str(reason))
        execution.cancel()
        if not execution.in_thread:
            self._state.spawn(self._abandon_if_running(execution))

    def stop_cancelled(self, reasons: Mapping[Job, str]) -> None:
        """Keeps cancelled jobs from starting, and stops each execution that has no other job.

        It works as `stop` does, except that a handler which can see its signal first gets a moment to end by itself.
        """
        for job, reason in reasons.items():
            job._stored = {**job._stored, DEFERRED_FAILURE: reason.encode()}
        for execution in self.executions:
            cancelled = [job for job in execution.jobs if job in reasons and not job._controller.signal.aborted]
            for job in cancelled:
                execution.abort(given_reason(reasons[job]), job)
            if execution.stopped_by or not execution.jobs or not all(job in reasons for job in execution.jobs):
                continue
            execution.stopped_by = Cancelled(reason := reasons[execution.jobs[0]])
            execution.abort(given_reason(reason))
            if not execution.signal_child:  # Abandoning a child kills it.
                self._state.loop.call_later(_SIGNAL_GRACE if execution.has_signal else 0, execution.cancel)
            if not execution.in_thread:
                self._state.spawn(self._abandon_if_running(execution))

    def stop_all(self) -> list[Execution]:
        """Stops every handler at the end of a close. Returns those in threads, whose jobs the caller takes over."""
        self._timeouts.close()
        for task in self.finishing:
            task.cancel()
        in_threads = [execution for execution in self.executions if execution.in_thread]
        for execution in in_threads:
            execution.abort(str(Closing()))
            del self.executions[execution]
        for execution in list(self.executions):
            self.stop(execution, Closing())
        return in_threads

    def _refresh_chain(self) -> None:
        """Builds the chain of middleware again, as tracing or an integration may come into use at any time."""
        self._chain_expires_at = time.monotonic() + _CHAIN_LIFETIME
        chain = self._executor.local_middleware()
        self._chain = (self._tracing, *chain) if self._tracing and spans.enabled() else chain

    def _chain_for(self, execution: Execution) -> Chain:
        """Returns the execution's middleware, and marks the current `contextvars` context as its own."""
        mark_handler(execution)
        job = execution.jobs[0]
        if job is execution.handler_arg:
            JOB_ID.set(job.id)
        chain = self._chain and (*self._chain, partial(self._raise_stop_reason, execution))
        return (bind_correlation_id, *chain) if has_correlation_id(job) else chain

    @contextmanager
    def _raise_stop_reason(self, execution: Execution, _: object) -> Iterator[None]:
        """Raises why the handler was stopped, so that outer middleware sees a timeout and not a cancellation."""
        try:
            yield
        except BaseException as raised:
            if isinstance(raised, GeneratorExit) or (cause := self._cause(execution, raised)) is raised:
                raise
            execution.stopped_by = cause  # The outcome stands even if a middleware suppresses the error.
            raise cause from None
        if execution.stopped_by:
            raise execution.stopped_by

    def _cause(self, execution: Execution, raised: BaseException) -> BaseException:
        """Returns the error that decides an execution's outcome, given what its handler raised."""
        if execution.stopped_by:
            return execution.stopped_by.with_traceback(raised.__traceback__)  # It shows where the handler had got to.
        return Closing() if isinstance(raised, asyncio.CancelledError) and self._state.overdue else raised

    def _start_task(self, execution: Execution) -> None:
        self.executions[execution] = None
        # This is `start_task` written out, which saves a call for each job.
        execution.task = asyncio.Task(
            self._run(execution), loop=self._state.loop, name="oneunit-redis job", context=self._context.copy()
        )

    async def _run(self, execution: Execution) -> None:
        executor, job, error, value = self._executor, execution.handler_arg, None, None
        try:
            if job is None or REPEAT_JOB_KEY in job._stored or load_or_reject(job, self._config.max_started_attempts):
                await self._prepare(execution)
            if execution.jobs:
                if type(executor) is ThreadExecutor:
                    return executor.start(self._thread_call(executor, execution))
                value = await executor.call(execution, self._chain_for(execution), self._on_start)  # type: ignore[union-attr]
        except BaseException as raised:
            if not self._state.loop.is_running():  # The task is being collected.
                raise
            error = forget_earlier_raises(raised)
        execution.task = None  # The task's context refers to the execution, and a cycle would wait for the collector.
        if not self._end_if_plain(execution, value, error):
            self._finish(execution, value, error)
        del error  # Its traceback refers to this frame.
        return None

    async def _prepare(self, execution: Execution) -> None:
        """Schedules what follows a scheduler's job, and ends the jobs that must not run."""
        reporter, skip_tick = self._reporter, self._config.skip_tick
        if self._config.batch_wait and _has_waited(execution.jobs):
            await self._check_cancellations()
        for job in execution.jobs[:]:
            if scheduled := REPEAT_JOB_KEY in job._stored:
                await reporter.retrying(partial(follow_schedule, job, reporter))
            if reason := load_or_reject(job, self._config.max_started_attempts):
                outcome = failed_for_good(
                    job, Cancelled(reason) if is_cancel_reason(reason) else UnrecoverableError(reason)
                )
            elif scheduled and skip_tick and await reporter.retrying(partial(skip_tick, job)):
                outcome = completed(job, None)
            else:
                continue
            self._dispatcher.finish(outcome)
            execution.jobs.remove(job)
        if execution.handler_arg is None:
            execution.handler_arg = Batch(execution.jobs)

    def _thread_call(self, executor: ThreadExecutor, execution: Execution) -> ThreadCall:
        if self._on_start:
            self._on_start(execution)
        chain = self._chain_for(execution)
        return executor.prepare(execution, chain, copy_context(), self._on_thread_end)

    def _on_thread_end(self, execution: Execution, call: ThreadCall) -> None:
        execution.thread = None
        for job in execution.jobs:
            job.backend = job.queue.backend
        if not self._end_if_plain(execution, call.value, call.error):
            error = call.error and forget_earlier_raises(call.error)
            call.context.copy().run(self._finish, execution, call.value, error)

    def _end_if_plain(self, execution: Execution, value: Any, error: BaseException | None) -> bool:
        """Removes an execution, and completes a job that plainly succeeded. Returns False if `_finish` must follow."""
        if execution not in self.executions:  # It was abandoned.
            return True
        del self.executions[execution]
        job, jobs = execution.handler_arg, execution.jobs
        if error is not None or execution.stopped_by or not jobs or job is not jobs[0] or job._released:
            return False
        try:
            outcome = completed(job, value)
        except Exception:  # `_finish` meets it again, and fails the job.
            return False
        self._dispatcher.finish(outcome, not self.executions)
        return True

    def _finish(self, execution: Execution, value: Any, raised: BaseException | None) -> None:
        """Ends the jobs of an execution, whatever its handler returned or raised."""
        state, dispatcher = self._state, self._dispatcher
        error = execution.stopped_by if raised is None else self._cause(execution, raised)
        if raised is not None and ends_the_process(raised):
            state.stop_within(0)
            state.loop.call_soon(_raise, raised)  # From a callback it ends the loop, as it does between handlers.
            error = Closing()
        if isinstance(error, Closing):
            return dispatcher.hand_back(execution.jobs)
        limited: list[Job] = []
        left: _Outcomes = {}
        for result in job_results(execution, value, error):
            if isinstance(result.error, RateLimitError):
                limited.append(result.job)
            else:
                left[result.job] = outcome_of(result, self._reporter)
        if not limited:  # Otherwise the step that stores an outcome would claim a job before the limit is obeyed.
            self._deliver(left)
        if limited or left:
            self.finishing.add(task := asyncio.Task(self._finish_later(limited, left), loop=state.loop))
            task.add_done_callback(partial(self._on_finished_later, execution, limited, left))
        elif self._config.batch_size:
            self._on_batch_ended(execution)
        return None

    def _deliver(self, left: _Outcomes) -> None:
        """Gives the dispatcher the outcomes that are decided, and removes them from `left`."""
        for job, outcome in [*left.items()]:
            if isinstance(outcome, Undecided):
                continue
            del left[job]
            if outcome:
                self._dispatcher.finish(outcome)
            else:
                self._dispatcher.forget(job)

    async def _finish_later(self, limited: list[Job], left: _Outcomes) -> None:
        """Does the part of `_finish` that must wait. It removes each job from its arguments as that job ends."""
        if limited:
            await self._notifier.obey_rate_limit()
            self._dispatcher.hand_back(limited)
            limited.clear()
            self._deliver(left)
        for job, outcome in [*left.items()]:
            if isinstance(outcome, Undecided):
                self._dispatcher.finish(await outcome.decide())
                del left[job]

    def _on_finished_later(
        self, execution: Execution, limited: list[Job], left: _Outcomes, task: asyncio.Task[None]
    ) -> None:
        self.finishing.discard(task)
        if task.cancelled():
            self._dispatcher.hand_back([*limited, *left])
        elif fault := task.exception():
            self._state.crash(fault)
        if self._config.batch_size:
            self._on_batch_ended(execution)

    async def _abandon_if_running(self, execution: Execution) -> None:
        if task := execution.thread.task if execution.thread else execution.task:
            await asyncio.wait([task], timeout=CLEAN_UP_GRACE)
        if not execution.in_thread and execution in self.executions:
            del self.executions[execution]
            if execution.cancel():
                self._reporter.log.warning("job.abandoned", job_ids=[job.id for job in execution.jobs])
            self._finish(execution, None, None)


def _has_waited(batch: list[Job]) -> bool:
    """Returns whether a batch's first job has waited for the others, and so may have been cancelled unstarted."""
    return batch[0].token != batch[-1].token or time.monotonic() - batch[0]._locked_at > _FRESH_CLAIM


def _raise(error: BaseException) -> NoReturn:
    raise error
