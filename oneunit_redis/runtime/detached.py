"""Finishes the work of handler threads that were still running when their worker or consumer closed.

A thread cannot be cancelled. If its job or event were freed, another worker would run it at the same time. So its lock
is kept until the thread ends, and its outcome is then stored.
"""

import asyncio
import atexit
import os
import threading
from collections.abc import Awaitable, Callable, Coroutine, Iterable
from concurrent.futures import Future
from contextlib import suppress
from typing import Any

from oneunit_redis.runtime.background import internal_loop

SHUTDOWN_TIMEOUT = 1.2
"""Seconds that the last clean-up may wait for Redis."""


def finish_detached(
    finishers: Iterable[Coroutine[Any, Any, None]],
    renewing: Coroutine[Any, Any, None],
    clean_up: Callable[[], Awaitable[object]],
) -> Future[None]:
    """Runs `finishers` and `renewing` until every finisher has returned or the process exits, and then `clean_up`.

    Each finisher should wait for the future that `ThreadCall.detach` returned, and then store the call's outcome.
    The finishers get an event loop of their own, as they may run user code. `renewing` runs on the internal loop.
    The returned future is done after `clean_up`, whose errors are ignored.
    """
    owner, exiting, finished = os.getpid(), Future[None](), Future[None]()
    for future in (exiting, finished):
        future.set_running_or_notify_cancel()
    renewal = asyncio.run_coroutine_threadsafe(renewing, internal_loop())

    async def finish() -> None:
        stored = asyncio.gather(*finishers, return_exceptions=True)
        waits: list[asyncio.Future[Any]] = [stored, asyncio.wrap_future(exiting)]
        await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
        renewal.cancel()
        stored.cancel()
        await asyncio.gather(stored, return_exceptions=True)
        with suppress(Exception):  # Others take the work over once its lock runs out.
            await asyncio.wait_for(clean_up(), SHUTDOWN_TIMEOUT)

    def run() -> None:
        try:
            asyncio.run(finish())
        finally:
            if not exiting.done():
                atexit.unregister(at_exit)
            finished.set_result(None)

    def at_exit() -> None:
        if os.getpid() == owner:  # A forked child inherits this hook, and has none of the threads.
            exiting.set_result(None)
            with suppress(TimeoutError):
                finished.result(2 * SHUTDOWN_TIMEOUT)

    atexit.register(at_exit)
    threading.Thread(target=run, name="oneunit-redis detached", daemon=True).start()
    return finished
