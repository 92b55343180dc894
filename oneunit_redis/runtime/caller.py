"""Tells where a call comes from: which event loop, and which handler.

`close` and `pause` wait for the running handlers. Called from one of those, they would wait for themselves.
"""

import asyncio
from collections.abc import Callable, Container
from contextvars import ContextVar

_HANDLER: ContextVar[object] = ContextVar("oneunit_redis_handler", default=None)

mark_handler: Callable[[object], object] = _HANDLER.set
"""Marks the current context, and the tasks and threads that copy it, as running for the given object."""


def called_from(running: Container[object]) -> bool:
    """Returns whether the current context was marked with one of `running`."""
    return _HANDLER.get() in running


def in_handler() -> bool:
    """Returns whether the current context runs for any worker or consumer."""
    return _HANDLER.get() is not None


running_loop: Callable[[], asyncio.AbstractEventLoop | None] = asyncio._get_running_loop
"""Returns the event loop that runs on this thread, or None. asyncio exports this function, despite its name."""
