"""The sync form: runs the package's async methods from code that has no event loop.

`run_sync` steps a coroutine on the caller's thread, so checks, serializers and hooks run where they were called.
The coroutine must never suspend. It may await only the transport, which blocks in a sync call, `on_loop`, `sleep`,
and other coroutines that keep this rule.
"""

import asyncio
import inspect
from collections.abc import AsyncIterator, Callable, Coroutine, Iterator
from contextlib import contextmanager
from contextvars import ContextVar, copy_context
from functools import wraps
from typing import Any, ParamSpec, TypeVar
from weakref import WeakKeyDictionary

from oneunit_redis.errors import InvalidOptionError
from oneunit_redis.runtime.background import block_on, sync_loop
from oneunit_redis.runtime.caller import running_loop

_T = TypeVar("_T")
_P = ParamSpec("_P")

_CALL: ContextVar[list[None] | None] = ContextVar("oneunit_redis_sync_call", default=None)
"""A list with one item during a sync call. It is emptied afterwards, as a task may have copied the context."""

is_sync: Callable[[], object] = _CALL.get
"""Returns a true value inside a sync call."""

_workers_on: WeakKeyDictionary[asyncio.AbstractEventLoop, int] = WeakKeyDictionary()


def run_sync(coroutine: Coroutine[Any, Any, _T]) -> _T:
    """Runs a coroutine to its end on this thread, and returns its result."""
    token = _CALL.set(call := [None])
    try:
        coroutine.send(None)
    except StopIteration as ended:
        result: _T = ended.value
        return result
    finally:
        call.clear()
        _CALL.reset(token)
    coroutine.close()
    raise AssertionError(f"{coroutine!r} needs an event loop. It must wait through on_loop")


async def on_loop(coroutine: Coroutine[Any, Any, _T], loop: Callable[[], asyncio.AbstractEventLoop] = sync_loop) -> _T:
    """Awaits a coroutine that needs an event loop. A sync call blocks while `loop()` runs it."""
    if not is_sync():
        return await coroutine
    context = copy_context()
    context.run(_CALL.set, None)
    return block_on(coroutine, loop(), context)


def needs_loop(method: Callable[_P, Coroutine[Any, Any, _T]]) -> Callable[_P, Coroutine[Any, Any, _T]]:
    """Decorates an async method that uses tasks, futures or timers, so that it works in a sync call."""

    @wraps(method)
    async def call(*args: _P.args, **kwargs: _P.kwargs) -> _T:
        return await on_loop(method(*args, **kwargs))

    return call


async def sleep(seconds: float) -> None:
    """Sleeps as `asyncio.sleep` does, and also works in a sync call."""
    await on_loop(asyncio.sleep(seconds))


@contextmanager
def running_a_worker() -> Iterator[None]:
    """Marks the running loop as one that a worker or a consumer needs, for `require_may_block`."""
    loop = asyncio.get_running_loop()
    _workers_on[loop] = _workers_on.get(loop, 0) + 1
    try:
        yield
    finally:
        _workers_on[loop] -= 1


def require_may_block(call: str) -> None:
    """Refuses a sync call that waits for a job on a worker's loop, where it would stop that job from running."""
    if is_sync() and (loop := running_loop()) and _workers_on.get(loop):
        raise InvalidOptionError(
            f"A blocking {call} would stop the worker that runs on this event loop. Use `await` here, without .sync"
        )


class SyncView:
    """The value of `.sync`: an object's methods, with each awaitable one blocking."""

    __slots__ = ("_wrapped",)

    def __init__(self, wrapped: Any) -> None:
        self._wrapped = wrapped

    def __repr__(self) -> str:
        return f"{self._wrapped!r}.sync"

    def __getattr__(self, name: str) -> Any:
        if name.startswith("_"):
            raise AttributeError(name)
        attribute = getattr(self._wrapped, name)
        if not (inspect.ismethod(attribute) or inspect.iscoroutinefunction(attribute)):
            return getattr(attribute, "sync", attribute) if isinstance(attribute, HasSync) else attribute
        return lambda *args, **kwargs: _blocking(attribute(*args, **kwargs))

    def __iter__(self) -> Iterator[Any]:
        return _iterate(aiter(self._wrapped))

    def __enter__(self) -> "SyncView":
        run_sync(self._wrapped.__aenter__())
        return self

    def __exit__(self, *details: object) -> None:
        run_sync(self._wrapped.__aexit__(*details))


class HasSync:
    """Gives a class its `.sync` attribute."""

    __slots__ = ()

    @property
    def sync(self) -> Any:
        """This object's methods, blocking, for code that has no event loop."""
        return SyncView(self)


def _blocking(returned: Any) -> Any:
    if isinstance(returned, Coroutine):
        return run_sync(returned)
    return _iterate(returned) if isinstance(returned, AsyncIterator) else returned


def _iterate(items: Any) -> Iterator[Any]:
    try:
        while True:
            yield run_sync(items.__anext__())
    except StopAsyncIteration:
        return
    finally:
        if hasattr(items, "aclose"):
            run_sync(items.aclose())
