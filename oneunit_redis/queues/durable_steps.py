"""The methods by which a handler keeps its progress across attempts: steps, sleeps and children."""

import asyncio
import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar, cast, overload

from bullmq import UnrecoverableError

from oneunit_redis import codec
from oneunit_redis.errors import InvalidOptionError, InvalidPayloadError, JobStateError
from oneunit_redis.options import Duration, milliseconds, text
from oneunit_redis.queues import otel_metrics
from oneunit_redis.queues.child_jobs import TypedChild, as_child_of, family_of, results_in_order
from oneunit_redis.queues.children import Children
from oneunit_redis.queues.job_fields import STEP_PREFIX, JobFields
from oneunit_redis.queues.stored import as_number, lazy
from oneunit_redis.runtime.functions import is_async
from oneunit_redis.runtime.sync import on_loop

_Result = TypeVar("_Result")
_LONGEST_SLEEP = 10**12
"""Milliseconds. The score of a delayed job has no room for much more."""

REDIS_CALLS = ("_run_step_script", "_add_children", "_children_results")
"""The only methods of `DurableSteps` that call Redis. A child process has its worker run them."""


class Suspended(BaseException):
    """Ends a handler whose job now sleeps or waits for children.

    It is not an `Exception`, so that a handler's `except Exception` does not undo work that is still wanted.
    """


class StepError(InvalidOptionError, UnrecoverableError):
    """A handler misused a step. Another attempt would do the same, so there is none."""


class StepResultError(InvalidPayloadError, UnrecoverableError):
    """A step's result cannot be stored. Another attempt would only repeat the step's work, so there is none."""


class DurableSteps(JobFields):
    """The methods `step`, `sleep` and `run_children` of `Job`."""

    _names_used: set[str] = cast(Any, lazy(lambda _: set()))
    _in_progress: dict[str, bool] = cast(Any, lazy(lambda _: {}))
    """Whether each step that has begun and is not yet stored may end the run, by the step's name."""
    _step_count: int = cast(Any, lazy(lambda job: len(job.steps)))

    async def step(self, name: str, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        """Calls `function` and stores its result, unless an earlier run of this job has. A plain one gets a thread.

        Returns the result as it was stored, which is as plain JSON data, in the first run as in later ones.
        """
        with self._calling_step(name, function) as is_stored:
            if not is_stored:
                await self._save_step(name, await on_loop(_call(function, *args, **kwargs)))
        return self._step_result(name)

    async def sleep(self, name: str, duration: Duration) -> None:
        """Ends this run, and has the handler start again after `duration` seconds. In that run it returns at once.

        The job is delayed meanwhile, so it holds no slot, and it uses no attempt.
        """
        delay = min(milliseconds(duration, "duration", allow_zero=True), _LONGEST_SLEEP)
        with self._running_step(name, may_suspend=True) as is_stored:
            if not is_stored:
                await self._run_step_script("sleep", name, self._next_position(), delay)
                self._suspend()

    @overload
    async def run_children(self, name: str, children: Iterable[TypedChild[_Result]]) -> list[_Result]: ...
    @overload
    async def run_children(self, name: str, children: Iterable[Mapping[str, Any]]) -> list[Any]: ...
    async def run_children(self, name: str, children: Iterable[Any]) -> list[Any]:
        """Adds children, unless an earlier run has, and returns their results in order.

        While any is unfinished, this run ends as in `sleep`. A child that fails for good fails this job, unless its
        options say otherwise, and then its result is None.
        """
        if isinstance(children, Mapping | str) or not isinstance(children, Iterable):
            raise StepError(f"children must be a list, not a {type(children).__name__}")
        given = list(children)
        with self._running_step(name, may_suspend=True) as is_stored:
            reruns = as_number(self._stored.get(b"reruns", 0))
            family = family_of(self.queueQualifiedName, self.id, self.timestamp, name, reruns)
            if reruns or not is_stored:  # A job that was made from a dead letter has the step, but not the children.
                await self._add_once(name, [as_child_of(self, each, family, at) for at, each in enumerate(given)])
            record = self._stored[_field(name)] if is_stored else self._record(name, {"children": len(given)})
            if await self._run_step_script("waitForChildren", name, record) == 0:
                self._suspend()
            self._remember(name, record)
            plain = results_in_order(await self._children_results(), family)
        typed = {at: each._typed_result for at, each in enumerate(given) if isinstance(each, TypedChild)}
        count = self._step_result(name)["children"]
        return [typed[at](plain[at]) if at in typed and at in plain else plain.get(at) for at in range(count)]

    def _calling_step(self, name: str, function: object) -> AbstractContextManager[bool]:
        """Returns `_running_step` for a step that calls a function."""
        if not callable(function):
            kind = type(function).__name__
            raise StepError(f"Step {name!r} needs a function, not a {kind}. Pass it uncalled, and then its arguments")
        return self._running_step(name, may_suspend=False)

    @contextmanager
    def _running_step(self, name: str, may_suspend: bool) -> Iterator[bool]:
        """Takes a step's name, and yields whether the step is stored. If the step fails, its name is free again."""
        if text(name, "The step's name") in self._names_used:
            raise StepError(f"The step name {name!r} is used twice in one run. In a loop, add the item to the name")
        if not self.token:
            raise JobStateError(f"Job {self.id} has steps only in its handler, where a worker holds its lock")
        if self._released:
            raise Suspended
        is_stored = _field(name) in self._stored
        if not is_stored:
            self._throw_if_aborted()
            for other, other_may_suspend in [*self._in_progress.items()]:
                if other_may_suspend != may_suspend:
                    raise StepError(
                        f"The steps {name!r} and {other!r} overlap. A sleep or a wait for children ends the run, so "
                        "the other step would be repeated. Finish one before you start the other"
                    )
            self._in_progress[name] = may_suspend
        self._names_used.add(name)
        try:
            yield is_stored
        except BaseException:
            self._names_used.discard(name)
            raise
        finally:
            self._in_progress.pop(name, None)

    async def _save_step(self, name: str, result: Any) -> None:
        await self._run_step_script("save", name, record := self._record(name, result))
        self._remember(name, record)

    async def _add_once(self, name: str, flows: list[dict[str, Any]]) -> None:
        """Adds the children, unless a run that ended before it could store the step has added them."""
        if flows:
            first = flows[0]
            key = f"{first.get('prefix') or self.queue.prefix}:{first['queueName']}:{first['opts']['jobId']}"
            if not await self._run_step_script("hasChild", name, key):
                await self._add_children(flows)

    def _record(self, name: str, result: Any) -> bytes:
        try:
            return b"[%d,%b]" % (self._next_position(), codec.dumps(result, f"result of step {name!r}"))
        except InvalidPayloadError as error:
            raise StepResultError(str(error)) from None

    def _next_position(self) -> int:
        self._step_count += 1
        return self._step_count

    def _remember(self, name: str, record: bytes) -> None:
        cast("dict[bytes, bytes]", self._stored)[_field(name)] = record

    def _step_result(self, name: str) -> Any:
        return codec.loads(self._stored[_field(name)])[1]

    def _suspend(self) -> None:
        self._released = True
        raise Suspended

    async def _run_step_script(self, action: str, name: str, *args: Any) -> int:
        """Runs durable_step.lua. For a handler in a child process, it also updates the worker's copy of the job."""
        reply: int = await self.backend.run("durable_step", (action, self.id, self.token, _field(name), *args))
        if reply < 0:
            raise self.backend.error(reply, f"step {name!r}", self.id, state="active")
        if reply == 0 and action in ("sleep", "waitForChildren"):
            self._released = True
            otel_metrics.count_move(self, "delayed" if action == "sleep" else "waiting-children")
        elif action == "save":
            self._remember(name, *args)
        return reply

    async def _add_children(self, flows: list[dict[str, Any]]) -> None:
        worker: Any = self.queue
        await worker._add_flows(self, flows)

    async def _children_results(self) -> dict[str, Any]:
        return await Children(self.backend, self.id, self.timestamp).all("processed")


def _field(name: str) -> bytes:
    return STEP_PREFIX + name.encode()


async def _call(function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
    value = function(*args, **kwargs) if is_async(function) else await asyncio.to_thread(function, *args, **kwargs)
    return await value if inspect.isawaitable(value) else value
