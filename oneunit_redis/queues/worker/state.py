"""Whether a running worker takes jobs, and the tasks that it owns."""

import asyncio
import contextvars
import math
from collections.abc import Callable, Coroutine, Iterable
from typing import Any

from oneunit_redis.queues.log_context import CORRELATION_ID, JOB_ID, QUEUE
from oneunit_redis.runtime.caller import mark_handler


class WorkerState:
    """The flags and deadlines that every part of a worker reads. It refers to none of those parts."""

    def __init__(
        self, queue: str, main: Coroutine[Any, Any, None], on_crash: Callable[[BaseException], object]
    ) -> None:
        self.loop = asyncio.get_running_loop()
        self.context = contextvars.copy_context()
        """The context of the worker's own tasks and of its listeners. It belongs to no job."""
        for variable, value in ((QUEUE, queue), (JOB_ID, ...), (CORRELATION_ID, ...)):
            self.context.run(variable.set, value)
        self.context.run(mark_handler, self)
        self.main_task = asyncio.Task(main, loop=self.loop, name=f"worker {queue}", context=self.context)
        self.paused = False
        self.paused_by_quarantine = False
        """True while a job that is suspected of crashing its process runs alone on this loop."""
        self.rate_limited = False
        self.fault: BaseException | None = None
        """The error that crashed the worker."""
        self.stopping: asyncio.Future[None] = self.loop.create_future()
        self.deadline = math.inf
        """The loop's time at which the grace period of a close ends."""
        self.tasks: set[asyncio.Task[None]] = set()
        self._grace_over: asyncio.Future[None] = self.loop.create_future()
        self._timer: asyncio.TimerHandle | None = None
        self._on_crash = on_crash

    @property
    def accepting(self) -> bool:
        """Whether the worker may claim and start jobs."""
        return not (self.paused or self.paused_by_quarantine or self.stopping.done() or self.main_task.cancelling())

    @property
    def overdue(self) -> bool:
        """Whether running jobs have had their grace period. A loop that is ending cancels every task at once."""
        return self._grace_over.done() or bool(self.main_task.cancelling())

    def spawn(self, work: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Starts a task that the close cancels. If it raises, the worker crashes, and does not idle looking alive."""
        task = asyncio.Task(work, loop=self.loop, context=self.context)
        self.tasks.add(task)
        task.add_done_callback(self._on_task_done, context=self.context)
        return task

    def crash(self, fault: BaseException) -> None:
        """Closes the worker at once, because of a fault in its own code."""
        if self.fault is None:
            self.fault = fault
            self.stop_within(0)
            self._on_crash(fault)

    def stop_within(self, grace: float) -> None:
        """Begins the close. A later call can only bring the deadline nearer."""
        if not self.stopping.done():
            self.stopping.set_result(None)
        if not self._grace_over.done() and self.loop.time() + grace < self.deadline:
            self.deadline = self.loop.time() + grace
            if self._timer:
                self._timer.cancel()
            self._timer = self.loop.call_at(self.deadline, self.end_grace)

    def end_grace(self) -> None:
        if self._timer:
            self._timer.cancel()
        if not self._grace_over.done():
            self._grace_over.set_result(None)

    async def wait_within_grace(self, work: asyncio.Future[None]) -> None:
        if not self.overdue:
            await asyncio.wait([work, self._grace_over], return_when=asyncio.FIRST_COMPLETED)

    def _on_task_done(self, task: asyncio.Task[None]) -> None:
        self.tasks.discard(task)
        if not task.cancelled() and (fault := task.exception()):
            self.crash(fault)


async def cancel_all(tasks: Iterable[asyncio.Future[Any]]) -> None:
    """Cancels the tasks, and returns once they have ended."""
    if cancelled := [task for task in tasks if task.cancel()]:
        await asyncio.wait(cancelled)
