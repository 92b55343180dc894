"""Runs plain `def` handlers on threads, and tells the event loop as each call ends.

Waking a thread or the loop costs more than a quick handler does, so calls share those wake-ups. While calls wait,
exactly one spare thread is waking. A thread that is already running takes call after call, and the spare gets the GIL
only when a handler blocks or has run for some milliseconds. A slow call therefore delays no other.

The threads are daemons of our own, as `ThreadPoolExecutor` keeps a process from exiting past a stuck handler.
"""

import asyncio
import inspect
import threading
from collections import deque
from collections.abc import Awaitable, Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from contextvars import Context, copy_context
from functools import partial
from queue import SimpleQueue
from typing import Any

from oneunit_redis.runtime.middleware import Chain, call_within

_PLAIN_RESULTS = frozenset({type(None), dict, list, str, int, float, bool})


class ThreadCall:
    """One call of a handler. Once `done` is true, `value` or `error` holds what it returned or raised.

    A lambda or a decorator may stand before an async function. What such a call returns is awaited on the loop.
    """

    value: Any = None
    error: BaseException | None = None
    done = False
    cancelled = False
    task: asyncio.Task[None] | None = None
    """Set while the loop awaits what the function returned."""
    _detached: Future[None] | None = None

    def __init__(
        self,
        function: Callable[..., Any],
        args: tuple[Any, ...],
        context: Context,
        on_end: Callable[[Any], object],
        chain: Chain = (),
    ) -> None:
        """`args[0]` is what the middleware get. `on_end` is called on the loop with this object, and must not raise."""
        self.function, self.args, self.context, self.on_end, self.chain = function, args, context, on_end, chain

    def cancel(self) -> bool:
        """Cancels the part of the call that runs on the loop, now or later. Returns False if a thread has the call."""
        self.cancelled = True
        return self.task is not None and self.task.cancel()

    def detach(self) -> Future[None]:
        """Returns a future that ends with the call, even after the loop has ended. `on_end` is no longer called.

        If an awaitable is left unfinished, the call's `error` is a `CancelledError`.
        """
        self._detached = ended = Future[None]()
        ended.set_running_or_notify_cancel()
        self.cancel()
        if self.done:
            self._end_detached()
        return ended

    def _end_detached(self) -> None:
        if inspect.isawaitable(self.value):
            self.value, self.error = None, _never_awaited(self.value)
        if self._detached:
            with suppress(InvalidStateError):  # The thread and `detach` may both get here.
                self._detached.set_result(None)


class ThreadRunner:
    """Has a thread for each call that blocks, and keeps it for later calls. Create and use it on one event loop."""

    def __init__(self, name: str) -> None:
        self._name = name
        self._loop = asyncio.get_running_loop()
        self._waiting: deque[ThreadCall] = deque()
        self._ended: deque[ThreadCall] = deque()
        self._idle: list[tuple[threading.Thread, SimpleQueue[bool]]] = []
        """Each idle thread, and the queue that tells it to work (True) or to end (False)."""
        self._spare = threading.Lock()
        """A lock that is held from when a spare thread is woken until that thread runs."""
        self._waking_loop = self._closed = False

    def start(self, *calls: ThreadCall) -> None:
        """Starts the calls, in order."""
        self._waiting.extend(calls)
        self._wake_spare()

    async def run(self, function: Callable[..., Any], *args: Any) -> Any:
        """Returns `function(*args)` from a thread. Cancelling this leaves the thread to end by itself."""
        ended = asyncio.Event()
        self.start(call := ThreadCall(function, args, copy_context(), lambda _: ended.set()))
        await ended.wait()
        if call.error is not None:
            raise call.error
        return call.value

    def close(self) -> None:
        """Returns once the idle threads have ended. Each of the others ends when it has no call left."""
        self._closed = True
        with suppress(IndexError):
            while True:
                thread, wake_up = self._idle.pop()
                wake_up.put(False)
                thread.join()

    def _wake_spare(self) -> None:
        if not (self._waiting and self._spare.acquire(False)):
            return
        try:
            self._idle.pop()[1].put(True)
        except IndexError:
            try:
                threading.Thread(target=self._serve, name=self._name, daemon=True).start()
            except RuntimeError:  # The system has no thread to give. The running threads take the calls meanwhile.
                self._spare.release()
                with suppress(RuntimeError):
                    self._loop.call_soon_threadsafe(self._loop.call_later, 0.1, self._wake_spare)

    def _serve(self) -> None:
        wake_up = SimpleQueue[bool]()
        entry = threading.current_thread(), wake_up
        while True:
            self._spare.release()
            self._wake_loop()
            self._run_waiting()
            self._idle.append(entry)
            self._wake_loop()
            if self._closed:
                with suppress(ValueError):  # Another thread has already taken the entry, and will wake this one.
                    self._idle.remove(entry)
                    return
            if not wake_up.get():
                return

    def _run_waiting(self) -> None:
        waiting, ended, spare_is_waking = self._waiting, self._ended, self._spare.locked
        while waiting:
            try:
                call = waiting.popleft()
            except IndexError:
                return
            if not spare_is_waking():
                self._wake_spare()
                # If this call blocks, the spare reports the calls that have ended. With none, this thread must.
                if ended and not spare_is_waking():
                    self._wake_loop()
            try:
                if call.chain:
                    call.value = call.context.run(call_within, call.chain, call.args[0], self._call_to_the_end, call)
                else:
                    call.value = call.context.run(call.function, *call.args)
            except BaseException as error:
                call.error = error
            call.done = True
            if call._detached:
                call._end_detached()
            else:
                ended.append(call)

    def _wake_loop(self) -> None:
        if self._ended and not self._waking_loop:
            self._waking_loop = True
            with suppress(RuntimeError):  # The loop has ended.
                self._loop.call_soon_threadsafe(self._report)

    def _report(self) -> None:
        self._waking_loop = False
        ended = self._ended
        while ended:
            call = ended.popleft()
            if call._detached:
                continue
            if type(call.value) in _PLAIN_RESULTS or not inspect.isawaitable(call.value):
                call.on_end(call)
            else:
                awaitable, call.value, call.done = call.value, None, False
                self._await(call, awaitable, call.context, partial(_end_on_loop, call))

    def _call_to_the_end(self, call: ThreadCall) -> Any:
        """Calls the function. If it returns an awaitable, the thread waits for that too, inside the middleware."""
        value = call.function(*call.args)
        if not inspect.isawaitable(value):
            return value
        if call.cancelled or self._loop.is_closed():
            raise _never_awaited(value)
        awaited = SimpleQueue[tuple[Any, BaseException | None]]()
        self._loop.call_soon_threadsafe(self._await, call, value, copy_context(), lambda *result: awaited.put(result))
        value, error = awaited.get()
        if error is not None:
            raise error
        return value

    def _await(
        self,
        call: ThreadCall,
        awaitable: Awaitable[Any],
        context: Context,
        then: Callable[[Any, BaseException | None], object],
    ) -> None:
        """Awaits in a task, and passes the value and the error to `then`."""
        value, error, started = None, None, False

        async def wait() -> None:
            nonlocal value, error, started
            started = True
            try:
                value = await awaitable
            except BaseException as raised:
                error = raised

        def on_done(_: object) -> None:
            call.task = None
            then(value, error if started else _never_awaited(awaitable))

        call.task = asyncio.Task(wait(), loop=self._loop, context=context)
        call.task.add_done_callback(on_done)
        if call.cancelled:
            call.task.cancel()


def _end_on_loop(call: ThreadCall, value: Any, error: BaseException | None) -> None:
    call.value, call.error, call.done = value, error, True
    if call._detached:
        call._end_detached()
    else:
        call.on_end(call)


def _never_awaited(awaitable: Awaitable[Any]) -> asyncio.CancelledError:
    if inspect.iscoroutine(awaitable):
        awaitable.close()
    return asyncio.CancelledError()
