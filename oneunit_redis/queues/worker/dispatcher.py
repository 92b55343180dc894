"""Keeps a worker's slots full. Each call to Redis, a step, stores the outcomes that are ready and claims more jobs."""

import asyncio
import time
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from functools import partial
from operator import attrgetter
from typing import Any

from oneunit_redis.errors import OutcomeUnknownError, UnavailableError
from oneunit_redis.queues.finish_and_claim import MAX_JOBS, Ending, Reply, Steps, count_that_fits
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.job_fields import STALLED_COUNT
from oneunit_redis.queues.outcome import Outcome, handed_back
from oneunit_redis.queues.worker.claims import jobs_in
from oneunit_redis.queues.worker.in_flight import InFlight
from oneunit_redis.queues.worker.notifier import Notifier
from oneunit_redis.queues.worker.rejected_outcomes import RejectedOutcomes
from oneunit_redis.queues.worker.reporter import Reporter
from oneunit_redis.queues.worker.state import WorkerState, cancel_all

_ENDING = attrgetter("ending")


@dataclass(slots=True)
class _Step:
    """A step that Redis has yet to answer."""

    token: str
    outcomes: list[Outcome]
    endings: list[Ending]
    want: int
    """How many jobs it claims."""
    sent_at: float
    request: asyncio.Future[Any] | None
    """The inline request or, after a fault, the task that retries."""
    reserved: int = 0
    """How many of the jobs that it claims go beyond the slots that its outcomes free."""
    resent: bool = False
    """Whether an earlier copy may have run."""
    routine: bool = False
    """Whether nobody waits to hear of its outcomes."""


class Dispatcher:
    """Sends steps. It never waits for one to fill: a step takes whatever is ready in this turn of the loop.

    For speed, a step is written at once and its reply is handled as the socket is read. So `_receive`, and with it the
    user's listeners, run inside the connection's read loop. Only a step that meets a fault gets a task.
    """

    def __init__(
        self,
        *,
        owner: Any,
        state: WorkerState,
        in_flight: InFlight,
        steps: Steps,
        tokens: Iterator[str],
        notifier: Notifier,
        reporter: Reporter,
        rejected: RejectedOutcomes,
        handlers_running: Callable[[], bool],
    ) -> None:
        """`owner` becomes the `queue` of each job."""
        self._state, self._in_flight, self._steps, self._tokens = state, in_flight, steps, tokens
        self._notifier, self._reporter, self._rejected = notifier, reporter, rejected
        self._owner, self._handlers_running = owner, handlers_running
        self._next_token = next(tokens)
        self.more_waiting = False
        """Whether more jobs were waiting when Redis was last asked."""
        self._outcomes: list[Outcome] = []
        self._returning: set[Job] = set()
        self._unanswered: dict[str, _Step] = {}
        self._idle: asyncio.Future[None] | None = None
        self._notified = self._scheduled = self._closed = self._drained = False

    @property
    def awaits_reply(self) -> bool:
        return bool(self._unanswered)

    def deliver_to(self, screen: Callable[[list[Job]], list[Job]], start: Callable[[list[Job]], None]) -> None:
        """Sets where claimed jobs go: to `start`, and first through `screen` if any of them has ever stalled."""
        self._screen, self._start = screen, start

    def notify(self) -> None:
        """Tells the dispatcher that there may be a job to claim."""
        self._notified = True
        self.dispatch()

    def finish(self, outcome: Outcome, last: bool = False) -> None:
        """Queues an outcome. `last` says that no other handler is running, so the step can go at once."""
        self._outcomes.append(outcome)
        if last:
            self.dispatch()
        elif not self._scheduled:
            self._scheduled = True
            self._state.loop.call_soon(self.dispatch)

    def forget(self, job: Job) -> None:
        """Frees the slot of a job that has no outcome to store."""
        self._in_flight.jobs.pop(job, None)
        self.notify()

    def hand_back(self, jobs: Iterable[Job]) -> None:
        """Returns jobs to the front of the queue, in the order in which they were claimed."""
        self._returning.update(jobs)
        self.dispatch()

    def unanswered_claims(self, before: float) -> list[str]:
        """Returns the tokens of claims sent before that time whose reply is unread. Any thread may call this."""
        return [step.token for step in self._unanswered.copy().values() if step.want and step.sent_at < before]

    def dispatch(self) -> None:
        """Sends every step that can be sent now."""
        self._scheduled = False
        if self._closed:
            return
        state, in_flight = self._state, self._in_flight
        held, capacity = in_flight.jobs, in_flight.capacity
        if len(held) >= capacity and not (self._outcomes or self._returning or self._idle):
            return
        accepting = state.accepting
        # Each job goes to the front, so the newest must go first, and only once no more are about to join them.
        if self._returning and (accepting or not (self._unanswered or (state.overdue and self._handlers_running()))):
            self._outcomes += [handed_back(job) for job in reversed(held) if job in self._returning]
            self._returning.clear()
        claiming = accepting and not state.rate_limited
        # A step covers half the slots, so that Python works on one half while Redis works on the other.
        size = (capacity + 1) // 2 if 0 < capacity < 2 * MAX_JOBS else MAX_JOBS
        while self._outcomes or (claiming and capacity > len(held) + in_flight.reserved):
            outcomes, endings = self._take(size) if self._outcomes else ([], [])
            free = capacity - len(held) - in_flight.reserved + len(outcomes)
            want = 0 if free <= 0 or not claiming else min(free, size)
            if not (outcomes or self.more_waiting or self._notified):
                self._notifier.request_wake_up()
                break
            if want:
                self._notified = False
            token, sent_at = self._next_token, time.monotonic()
            request = self._steps.send_nowait(endings, token, want)
            # Whatever can wait is done after the write, while Redis runs the step.
            step = self._unanswered[token] = _Step(token, outcomes, endings, want, sent_at, request)
            self._next_token, step.routine = next(self._tokens), self._reporter.are_routine(endings)
            if want > len(outcomes):
                step.reserved = want - len(outcomes)
                in_flight.reserved += step.reserved
            if request:
                request.then = partial(self._on_inline, step)
            else:
                self._start_retrying(step)
        if self._idle and (accepting or not (held or self._unanswered)):
            self._end_idle_wait()

    def idle(self) -> asyncio.Future[None]:
        """Returns a shared future that is done once nothing is held or unanswered, or the worker takes jobs again."""
        idle = self._idle = self._idle or self._state.loop.create_future()
        if self._closed:
            self._end_idle_wait()
        self.dispatch()
        return idle

    async def resend(self, everything: bool = False) -> None:
        """Sends again the calls that an ending loop has cancelled or, with `everything`, all unanswered calls."""
        await self._rejected.resend(everything)
        await cancel_all(
            request
            for step in self._unanswered.values()
            if (request := step.request)
            and (everything or (isinstance(request, asyncio.Task) and request.cancelling()))
        )
        for step in list(self._unanswered.values()):
            if step.request and step.request.cancelled():
                self._resend(step)

    async def close(self) -> None:
        self._closed = True
        await cancel_all(step.request for step in self._unanswered.values() if step.request)
        if held := self._in_flight.jobs:
            advice = "They run again once their locks expire"
            self._reporter.log.warning("worker.jobs_left", count=len(held), advice=advice)
            held.clear()
        self._end_idle_wait()

    def _end_idle_wait(self) -> None:
        if idle := self._idle:
            self._idle = None
            idle.set_result(None)

    def _take(self, most: int) -> tuple[list[Outcome], list[Ending]]:
        """Removes and returns the oldest outcomes that fit in one step."""
        if len(outcomes := self._outcomes) == 1:
            self._outcomes = []
            return outcomes, [outcomes[0].ending]
        outcomes = outcomes[:most]
        endings = [*map(_ENDING, outcomes)]
        count = count_that_fits(endings, most)
        del self._outcomes[:count], outcomes[count:], endings[count:]
        return outcomes, endings

    def _resend(self, step: _Step) -> None:
        step.resent = True
        self._start_retrying(step)

    def _start_retrying(self, step: _Step) -> None:
        step.request = asyncio.Task(self._send_with_retry(step), loop=self._state.loop, context=self._state.context)

    def _on_inline(self, step: _Step, reply: Reply | None) -> None:
        step.request = None  # The request refers back to the step, and a cycle would wait for the collector.
        if reply is None:
            self._resend(step)
        elif len(self._unanswered) == 1 or step.token is next(iter(self._unanswered)):
            self._state.context.run(self._on_reply, step, reply)
        else:  # An earlier step's task may have its reply and be waiting for its turn. Its jobs come first.
            self._state.loop.call_soon(self._on_reply, step, reply, context=self._state.context)

    async def _send_with_retry(self, step: _Step) -> None:
        """Sends a step until it is answered, or no longer needed."""

        async def send() -> Reply | None:
            want = step.want if self._state.accepting else 0
            if not (want or step.endings or step.resent):
                return None
            try:
                return await self._steps.send(step.endings, step.token, want, resend=step.resent)
            except UnavailableError:
                raise
            except Exception as error:
                was_resent, step.resent = step.resent, True
                if was_resent or not isinstance(error, OutcomeUnknownError):
                    raise
            return await send()  # One lost reply is not worth reporting.

        try:
            reply = await self._reporter.retrying(send)
        except Exception as fault:
            del self._unanswered[step.token]
            self._state.crash(fault)
        else:
            self._on_reply(step, reply)

    def _on_reply(self, step: _Step, reply: Reply | None) -> None:
        del self._unanswered[step.token]
        self._in_flight.reserved -= step.reserved
        try:
            if reply is not None:
                stored = step.outcomes
                if reply.refused:
                    stored = self._rejected.set_aside(stored, reply.refused, step.resent)
                jobs = jobs_in(reply, self._owner, step.token, step.sent_at) if step.want else None
                self._receive(reply, stored, jobs, step.routine)
            self.dispatch()
        except Exception as fault:
            self._state.crash(fault)

    def _receive(self, reply: Reply, stored: list[Outcome], jobs: list[Job] | None, routine: bool) -> None:
        """Handles a reply. `jobs` is None if the step did not ask for any."""
        reporter, held = self._reporter, self._in_flight.jobs
        # The slots are counted before any listener runs, as one may resume the worker or change its concurrency.
        for outcome in stored:
            held.pop(outcome.ending.job, None)
        stalled = False
        if jobs is not None:
            for job in jobs:
                held[job] = None
                if STALLED_COUNT in job._stored:
                    stalled = True
            self.more_waiting = reply.more and not reply.limited_for
            self._notifier.set_timers(reply)
        # The new jobs start before routine outcomes are reported, so that reporting overlaps Redis's next step.
        reports_later = routine and jobs and not stalled and self._state.accepting
        if stored and not reports_later:
            reporter.emit_outcomes(stored, reply.now)
        if jobs is None:
            return
        runnable = self._screen(jobs) if stalled else jobs
        if not (reports_later or self._state.accepting):  # These were on their way when the worker was told to stop.
            self._returning.update(runnable)
            return
        self._start(runnable)
        if stored and reports_later:
            self._state.loop.call_soon(reporter.emit_outcomes, stored, reply.now, context=self._state.context)
        if jobs:
            self._drained = False
            if reporter.has_listeners("active"):
                for job in jobs:
                    reporter.emit("active", job, "waiting")
        elif not (self._drained or reply.more or reply.limited_for or reply.next_due):
            self._drained = True
            reporter.emit("drained")
