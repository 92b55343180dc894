"""Lets the sync writes of many threads share script calls, which the sync event loop makes.

A few threads are quickest on blocking sockets of their own. More than that spend their time passing the GIL around,
as each socket call gives it up.
"""

import asyncio
import sys
import threading
from collections import deque
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from contextvars import Context
from dataclasses import dataclass
from functools import cache
from typing import Any, TypeAlias

from oneunit_redis.client.item_results import CANCELLED, error_for_each
from oneunit_redis.client.prepared import FirstTry
from oneunit_redis.errors import OutcomeUnknownError
from oneunit_redis.runtime.caller import in_handler, mark_handler, running_loop
from oneunit_redis.runtime.sequences import batched
from oneunit_redis.runtime.tasks import start_task

# `SharedWrites` describes these two functions.
SendNow: TypeAlias = Callable[..., FirstTry | None]
WriteItems: TypeAlias = Callable[..., Awaitable[Sequence[Any]]]

FEW_THREADS = 4
"""Up to this many threads write at once without sharing."""
_MAX_ITEMS, _MAX_ITEM_BYTES = 50, 10 * 1024
_RESUME_TIMEOUT = 0.01
"""The most seconds for which a write waits until the threads that have been answered have run."""


@dataclass(slots=True, eq=False)
class _Call:
    """One thread's item. The thread waits on `done`, as a bare lock costs a fraction of what a future does."""

    item: Any
    shares_with: tuple[SendNow, WriteItems, tuple[Hashable, ...], bool]
    done: threading.Lock
    result: Any = None
    is_abandoned: bool = False


class ThreadWrites:
    """Carries items from threads to a loop, and their results back. Any thread may use it.

    Threads that were answered together take turns on the GIL, and often write again. The last of them to run wakes
    the loop, so that their next items share a call too.
    """

    def __init__(self, loop: asyncio.AbstractEventLoop) -> None:
        self.writers: list[None] = []
        """Has an entry for each sync write in progress, shared or not. A list's `append` and `pop` are atomic."""
        self._loop = loop
        self._unsent: deque[_Call] = deque()
        self._resuming: set[_Call] = set()
        """The calls that have their result, and whose threads have yet to run."""
        self._tasks: dict[_Call, asyncio.Task[None]] = {}
        """Keeps each write's task alive, under its first call, until `_answer` removes it."""
        self._timer: asyncio.TimerHandle | None = None
        """Runs `_stop_waiting`. There is always one while `_resuming` has a call, so no item waits for ever."""

    def should_share(self, size: int) -> bool:
        """Returns whether the calling thread should give an item of `size` bytes to `write`."""
        return (
            len(self.writers) > FEW_THREADS
            and size <= _MAX_ITEM_BYTES
            and "gevent.monkey" not in sys.modules  # A greenlet must not wait on a lock that another thread releases.
            and running_loop() is not self._loop  # A logger or a credential provider may write from there.
        )

    def write(self, send_now: SendNow, write: WriteItems, item: Any, args: tuple[Hashable, ...]) -> Any:
        """Blocks until the item has been written, and returns its result. Interrupting stops no sent item."""
        # A full server takes a handler's writes and refuses others, so the two kinds share no call.
        call = _Call(item, (send_now, write, args, in_handler()), threading.Lock())
        call.done.acquire()
        try:
            self._unsent.append(call)
            self._wake_loop()
            call.done.acquire()
        except BaseException:  # This is Ctrl-C, or an exception from a signal handler.
            call.is_abandoned = True
            raise
        finally:
            self._resuming.discard(call)
            self._wake_loop()
        if isinstance(call.result, Exception):
            raise call.result
        return call.result

    def _wake_loop(self) -> None:
        if self._unsent and not self._resuming:
            self._loop.call_soon_threadsafe(self._start_writes, context=Context())

    def _start_writes(self) -> None:
        groups: dict[Hashable, list[_Call]] = {}
        while self._unsent:
            if not (call := self._unsent.popleft()).is_abandoned:
                groups.setdefault(call.shares_with, []).append(call)
        for group in groups.values():
            for calls in batched(group, _MAX_ITEMS):
                self._start_write(calls)

    def _start_write(self, calls: Sequence[_Call]) -> None:
        send_now, write, args, from_handler = calls[0].shares_with
        mark_handler(self if from_handler else None)  # The task gets a copy of this context.
        items, first_try = [call.item for call in calls], None
        with suppress(Exception):  # `write` will meet the error again.
            first_try = send_now(items, *args)
        answering = self._answer(calls, write(items, first_try, *args))
        self._tasks[calls[0]] = start_task(answering)

    async def _answer(self, calls: Sequence[_Call], writing: Awaitable[Sequence[Any]]) -> None:
        results: Sequence[Any] = ()
        try:
            results = await writing
        except Exception as error:
            results = error_for_each(error, len(calls))
        finally:
            del self._tasks[calls[0]]
            self._timer = self._timer or self._loop.call_later(_RESUME_TIMEOUT, self._stop_waiting, context=Context())
            self._resuming.update(calls)
            for call, result in zip(calls, results or [OutcomeUnknownError(CANCELLED) for _ in calls], strict=True):
                call.result = result
                call.done.release()

    def _stop_waiting(self) -> None:
        """Goes on without the answered threads, as one may have been interrupted, or be running a signal handler."""
        self._timer = None
        self._resuming.clear()
        self._start_writes()


thread_writes_on = cache(ThreadWrites)
"""Returns a loop's `ThreadWrites`. A forked child has a new sync loop, so it never sends its parent's items."""
