"""Event loops on daemon threads, for work that has no loop of its own to run on."""

import asyncio
import os
import socket
import sys
import threading
from collections.abc import Coroutine
from contextlib import suppress
from contextvars import Context
from queue import SimpleQueue
from typing import Any, TypeVar

from oneunit_redis.runtime.caller import running_loop
from oneunit_redis.runtime.tasks import start_task

_T = TypeVar("_T")

_lock = threading.Lock()
_loops: dict[tuple[int, str], asyncio.AbstractEventLoop] = {}


def internal_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop that renews locks, serves `memory://`, and links a `worker` child to its supervisor.

    No user code may run on it, as a delay there lets a job run twice.
    """
    return _loop("locks")


def sync_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop that does the waiting for `.sync` calls. No handler may run on it, as it could make one."""
    return _loop("sync")


def is_sync_loop(loop: asyncio.AbstractEventLoop) -> bool:
    """Returns whether `loop` is `sync_loop()`, without starting that."""
    return _loops.get((os.getpid(), "sync")) is loop


def listener_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop for the listeners and bus handlers of code that has no loop. They may make `.sync` calls."""
    return _loop("listeners")


def worker_loop() -> asyncio.AbstractEventLoop:
    """Returns the loop for the workers of code that has no loop. Their handlers may make `.sync` calls."""
    return _loop("workers")


def application_loop() -> asyncio.AbstractEventLoop | None:
    """Returns the running loop, unless there is none or it is one of this module's."""
    loop = running_loop()
    return None if loop in list(_loops.values()) else loop


async def await_on(loop: asyncio.AbstractEventLoop, coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Runs a coroutine on `loop`, which may be the running loop or that of another thread, and returns its result."""
    if loop is asyncio.get_running_loop():
        return await coroutine
    return await asyncio.wrap_future(asyncio.run_coroutine_threadsafe(coroutine, loop))


def block_on(coroutine: Coroutine[Any, Any, _T], loop: asyncio.AbstractEventLoop, context: Context) -> _T:
    """Runs a coroutine on a loop in another thread, and returns its result.

    The wait is on a socket, and not on a lock, because gevent then lets the caller's other greenlets run.
    """
    waiting, other_end = socket.socketpair()
    wakeup, started = other_end.detach(), list[asyncio.Task[_T]]()

    def start() -> None:
        started.append(task := start_task(coroutine, context=context))
        task.add_done_callback(wake)

    def cancel() -> None:
        for task in started:  # There is none if the caller was interrupted before it could hand `start` over.
            task.cancel()

    def wake(task: asyncio.Task[_T]) -> None:
        with suppress(OSError):  # The caller was interrupted, and has closed its end.
            os.write(wakeup, b"1")
        os.close(wakeup)

    with waiting:
        waiting.settimeout(None)
        try:
            loop.call_soon_threadsafe(start)
            waiting.recv(1)
        except BaseException:  # This is Ctrl-C, or an exception from a signal handler.
            loop.call_soon_threadsafe(cancel)
            raise
    return started[0].result()


def _loop(name: str) -> asyncio.AbstractEventLoop:
    """Starts the loop on first use, and again in a forked child, where its thread does not exist."""
    key = os.getpid(), name
    if key not in _loops:
        with _lock:
            if key not in _loops:
                _loops[key] = _start_loop(f"oneunit-redis {name}")
    return _loops[key]


def _start_loop(name: str) -> asyncio.AbstractEventLoop:
    def run() -> None:
        # The loop is made here because gevent's selector and sockets belong to the thread that makes them.
        made.put(loop := asyncio.new_event_loop())
        loop.run_forever()

    # gevent turns threads into greenlets. A loop in one of those would count as running in every other greenlet,
    # and Django refuses database queries wherever a loop is running.
    if (monkey := sys.modules.get("gevent.monkey")) and monkey.is_module_patched("threading"):
        made: SimpleQueue[asyncio.AbstractEventLoop] = monkey.get_original("queue", "SimpleQueue")()
        monkey.get_original("_thread", "start_new_thread")(run, ())
    else:
        made = SimpleQueue()
        threading.Thread(target=run, name=name, daemon=True).start()
    return made.get()
