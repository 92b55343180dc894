"""Runs the events that a consumer has taken, on the event loop or on threads."""

import asyncio
import contextvars
from collections import deque
from collections.abc import Callable, Coroutine
from concurrent.futures import Future
from contextlib import suppress
from functools import partial
from time import monotonic
from typing import Any, NamedTuple

from oneunit_redis.errors import ClosedError, InvalidPayloadError, JobTimeoutError, OneunitRedisError
from oneunit_redis.log import Log
from oneunit_redis.runtime.backoff import keep_trying
from oneunit_redis.runtime.functions import is_async
from oneunit_redis.runtime.isolation import Isolation
from oneunit_redis.runtime.middleware import Chain, await_within, with_automatic
from oneunit_redis.runtime.objects import new_object
from oneunit_redis.runtime.sequences import paired
from oneunit_redis.runtime.signals import ends_the_process
from oneunit_redis.runtime.tasks import start_task
from oneunit_redis.runtime.thread_runner import ThreadCall, ThreadRunner
from oneunit_redis.streams.entries import ONLY_GROUP, Delivery
from oneunit_redis.streams.failures import Failures
from oneunit_redis.streams.group_client import GroupClient
from oneunit_redis.streams.handler import Handler
from oneunit_redis.streams.message import Message

_CANCEL_TIMEOUT = 0.25
_CRASHES_BEFORE_ISOLATION = 2
"""An event runs alone after this many crashes. One is usually due to a deploy, and must not slow the events down."""


class _InThread(NamedTuple):
    event: Delivery
    started: float


class Runner:
    """Runs one handler's events. It calls `on_room` whenever a slot becomes free.

    A task costs more than a quick event does. So one task runs event after event, and more tasks start only if events
    are still waiting once it has suspended.
    """

    def __init__(
        self, handler: Handler, client: GroupClient, log: Log, failures: Failures, on_room: Callable[[], None]
    ) -> None:
        self.held: dict[bytes, Delivery] = {}
        """The events that fill a slot."""
        self.finished: list[bytes] = []
        """The ids of the events that have been handled and are yet to be acknowledged."""
        self.is_abandoned: Callable[[], bool] = lambda: False
        """Returns whether the consumer is ending, so that a cancellation is not the handler's own failure."""
        self._handler, self._client, self._log, self._failures, self._on_room = handler, client, log, failures, on_room
        self._loop, self._context = asyncio.get_running_loop(), contextvars.copy_context()
        self._ready, self._paused, self._suspects = deque[Delivery](), list[Delivery](), deque[Delivery]()
        self._handling: set[asyncio.Task[None]] = set()
        self._recording: set[asyncio.Task[None]] = set()
        self._isolating: set[asyncio.Task[None]] = set()
        self._threads = None if is_async(handler.function) else ThreadRunner("oneunit-redis handler")
        self._in_threads: dict[ThreadCall, _InThread] = {}
        self._threads_idle = asyncio.Event()
        self._chain: Chain = ()
        self._refusing = False
        self._isolation = Isolation.of_running_loop()
        self._isolation.members.add(self)

    @property
    def room(self) -> int:
        """How many more events the consumer may take."""
        return 0 if self._isolating or self._isolation.paused else self._handler.concurrency - len(self.held)

    @property
    def stuck(self) -> bool:
        """Whether every slot is held by a thread that is past the handler's timeout. Any thread may read this."""
        timeout, calls = self._handler.timeout, list(self._in_threads.values())
        overdue = [call for call in calls if timeout and monotonic() - call.started > timeout]
        return len(overdue) == self._handler.concurrency

    def run(self, events: list[Delivery]) -> None:
        """Starts the events, apart from those that are running already, which a failover can deliver again."""
        held, ordinary = self.held, []
        for event in () if self._refusing else events:
            if event.id not in held:
                held[event.id] = event
                if event.crashes >= _CRASHES_BEFORE_ISOLATION and event.retries < self._handler.attempts:
                    self._suspects.append(event)
                else:
                    ordinary.append(event)
        if self._isolation.paused:
            self._paused += ordinary
        elif ordinary:
            self._start(ordinary)
        if self._suspects and not self._isolating:
            self._spawn(self._run_suspects(), self._isolating).add_done_callback(lambda _: self._on_room())

    def is_busy(self) -> bool:
        return len(self.held) > len(self._paused) + len(self._suspects)

    def on_pause_change(self, paused: bool) -> None:
        if not paused:
            events, self._paused = self._paused, []
            if events:
                self._start(events)
            self._on_room()

    def refuse_more(self) -> None:
        """Drops the events that have not started, and any that arrive later."""
        self._refusing = True
        for waiting in (self._ready, self._paused, self._suspects):
            while waiting:
                del self.held[waiting.pop().id]
        for task in self._isolating:
            task.cancel()

    async def wait(self) -> None:
        """Waits for the running handlers, and then until their failures have been recorded."""
        if self._in_threads:
            self._threads_idle.clear()
            await self._threads_idle.wait()
        for tasks in (self._handling, self._recording, self._isolating):
            if tasks:
                await asyncio.wait(tasks)

    async def cancel(self) -> dict[bytes, Coroutine[Any, Any, None]]:
        """Cancels the handlers, and a moment later the recording of failures.

        Returns, for each event whose thread is still running, a coroutine that waits for it and stores its outcome.
        """
        self.refuse_more()
        self._isolation.members.discard(self)
        detached = [
            (call, running.event, call.detach()) for call, running in self._in_threads.items() if not call.cancel()
        ]
        for call, _, _ in detached:
            del self._in_threads[call]
        if self._threads:
            self._threads.close()
        for tasks in (self._handling, self._recording):
            for task in tasks:
                task.cancel()
            with suppress(TimeoutError):
                async with asyncio.timeout(_CANCEL_TIMEOUT):
                    await self.wait()
        return {event.id: self._finish_detached(call, event, ended) for call, event, ended in detached}

    def _start(self, events: list[Delivery]) -> None:
        self._chain = with_automatic(self._handler.middleware(), self._threads is None)
        if self._threads:
            self._threads.start(*filter(None, map(self._thread_call, events)))
            return
        self._ready.extend(events)
        self._spawn(self._run_ready(), self._handling)
        if len(self._ready) > 1:
            self._loop.call_soon(self._add_tasks)

    def _add_tasks(self) -> None:
        for _ in range(len(self._ready)):
            self._spawn(self._run_ready(), self._handling)

    def _spawn(self, work: Coroutine[Any, Any, None], tasks: set[asyncio.Task[None]]) -> asyncio.Task[None]:
        task = start_task(work, loop=self._loop, name="oneunit-redis event", context=self._context.copy())
        tasks.add(task)
        task.add_done_callback(tasks.discard)
        return task

    async def _run_ready(self) -> None:
        ready, clean, task = self._ready, self._context, asyncio.current_task()
        call = self._handler.function if self._handler.timeout is None else self._call_with_timeout
        assert task
        while ready:
            event, message = ready.popleft(), None
            try:
                if message := self._message(event):
                    await (await_within(self._chain, message, call, message) if self._chain else call(message))
            except BaseException as error:
                if isinstance(error, KeyboardInterrupt | GeneratorExit) or ends_the_process(error):
                    raise
                if task.cancelling() and self.is_abandoned():
                    return
                self._end(event, message, error)
            else:
                self._end(event, message, None)
            # The next event must not inherit a context variable or a cancellation.
            if ready and (task.cancelling() or contextvars.copy_context() != clean):
                self._spawn(self._run_ready(), self._handling)
                return

    async def _call_with_timeout(self, message: Message[Any]) -> None:
        try:
            async with asyncio.timeout(self._handler.timeout) as deadline:
                await self._handler.function(message)
        except TimeoutError as error:
            if not deadline.expired():
                raise
            raise JobTimeoutError(f"The handler ran past its timeout of {self._handler.timeout:g} s") from error

    def _thread_call(self, event: Delivery) -> ThreadCall | None:
        """Returns the call that handles an event, or ends the event if the handler is not to see it."""
        try:
            message = self._message(event)
        except Exception as error:
            self._end(event, None, error)
            return None
        if message is None:
            self._end(event, None, None)
            return None
        call = ThreadCall(self._handler.function, (message,), self._context.copy(), self._end_thread_call, self._chain)
        self._in_threads[call] = _InThread(event, monotonic())
        return call

    def _end_thread_call(self, call: ThreadCall) -> None:
        event = self._in_threads.pop(call).event
        if not (isinstance(call.error, asyncio.CancelledError) and self.is_abandoned()):
            self._end(event, call.args[0], call.error)
        if not self._in_threads:
            self._threads_idle.set()

    async def _finish_detached(self, call: ThreadCall, event: Delivery, ended: Future[None]) -> None:
        await asyncio.wrap_future(ended)
        if isinstance(call.error, asyncio.CancelledError):  # Its async part never ran, so the event is freed.
            return
        if call.error is None and not (self._handler.manual_ack and _is_unacknowledged(call.args[0])):
            await keep_trying(partial(self._client.acknowledge, event.id), self._log, "bus.error")
        else:
            await self._failures.record(event, call.args[0], call.error)

    async def _run_suspects(self) -> None:
        with suppress(ClosedError):
            while self._suspects:
                async with self._isolation.turn():
                    await self._run_next_suspect()
                    await self._isolation.let_others_run()

    async def _run_next_suspect(self) -> None:
        """Runs one suspect alone, until Redis has its outcome."""
        limit = self._handler.lock_ms / 1000
        await self._isolation.pause(limit)
        owned = await keep_trying(partial(self._client.mark_alone, self._suspects[0]), self._log, "bus.error")
        event = self._suspects.popleft()
        if not owned:
            del self.held[event.id]
            return
        self._log.info("event.isolated", id=event.id.decode())
        self._start([event])
        await self._isolation.wait_for_suspect(lambda: not (event.id in self.held or event.id in self.finished), limit)

    def _message(self, event: Delivery) -> Message[Any] | None:
        """Returns what the handler gets, or None if the event is for another group. Raises if it cannot be handled."""
        fields, handler = event.fields, self._handler
        if len(fields) == 6 and fields[0] == b"payload" and event.retries < handler.attempts:
            message: Message[Any] = new_object(Message)
            message._client, message._delivery, message.acknowledged = self._client, event, False
            message.payload = handler.parse(fields[1])
            return message
        named, group = paired(fields), handler.group.encode()
        if named.get(ONLY_GROUP, group) != group:
            return None
        if event.retries >= handler.attempts:
            cause = "its consumer died" + (", or never called ack()" if handler.manual_ack else "")
            raise OneunitRedisError(f"The event's last attempt was never acknowledged: {cause}")
        if b"payload" not in named:
            raise InvalidPayloadError("The entry has no payload field")
        return Message(self._client, event, handler.parse(named[b"payload"]))

    def _end(self, event: Delivery, message: Message[Any] | None, error: BaseException | None) -> None:
        if error is None and not (self._handler.manual_ack and _is_unacknowledged(message)):
            del self.held[event.id]
            self.finished.append(event.id)
            self._on_room()
        else:
            self._spawn(self._record_failure(event, message, error), self._recording)

    async def _record_failure(self, event: Delivery, message: Message[Any] | None, error: BaseException | None) -> None:
        """Keeps the slot until Redis has the outcome, so that the consumer does not read on during an outage."""
        await self._failures.record(event, message, error)
        del self.held[event.id]
        self._on_room()


def _is_unacknowledged(message: Message[Any] | None) -> bool:
    return message is not None and not message.acknowledged
