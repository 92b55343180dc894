"""Lets writes that are made at the same time share one script call, and keeps them in order."""

import asyncio
import time
from collections.abc import Awaitable, Callable, Hashable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, TypeAlias, TypeVar

from oneunit_redis.client.item_results import CANCELLED, error_for_each, result_at
from oneunit_redis.client.prepared import FirstTry
from oneunit_redis.client.receipts import map_retry
from oneunit_redis.client.thread_writes import SendNow, WriteItems, thread_writes_on
from oneunit_redis.errors import OutcomeUnknownError
from oneunit_redis.runtime.background import sync_loop
from oneunit_redis.runtime.sync import is_sync
from oneunit_redis.runtime.tasks import start_task

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_T = TypeVar("_T")

_SMALL_BATCH = 25
"""The items in a full batch. Small calls let Python, the network and Redis all work at the same time."""
_LARGE_BATCH = 50
"""The items in a full batch while Python or Redis has no time to spare, so that fewer calls save more."""
_BUSY = 0.9
"""The share of a call's time for which the loop's thread must have been running, to have had none to spare."""
_BATCH_BYTES = 512 * 1024

_Key: TypeAlias = tuple[asyncio.AbstractEventLoop, tuple[Hashable, ...]]
"""An event loop, and the arguments that the writes of one call have in common."""


@dataclass(slots=True)
class _Batch:
    """Items that share a call, and the future of each one's result."""

    room: int
    """How many more items it may take."""
    items: list[Any] = field(default_factory=list)
    results: list[asyncio.Future[Any]] = field(default_factory=list)
    size: int = 0
    first_try: FirstTry | None = None


class _Calls:
    """The calls that are in progress for one key. Each lone write makes one, so it has no `__init__` to run."""

    count = 0
    unsent = 0
    """How many of them may not have reached the socket yet."""
    open_batch: _Batch | None = None
    """The batch that may take more items."""
    all_ended: asyncio.Event | None = None


class SharedWrites(Generic[_Item, _Result]):
    """Sends a lone item at once. Those that arrive while another is in flight go together in batches.

    A batch is sent as soon as it is full, or else on the loop's next turn. A sync call blocks in the transport, and
    shares a call only through `ThreadWrites`.

    `send_now(items, *args)` starts a call, or returns None if it cannot do so without waiting.
    `write(items, first_try, *args)` takes what that returned, and completes the call. It returns a result for each
    item, with an error in place of each refused one.
    """

    def __init__(self, send_now: SendNow, write: WriteItems) -> None:
        self._send_now, self._write = send_now, write
        self._calls: dict[_Key, _Calls] = {}
        self._tasks: set[asyncio.Task[Any]] = set()
        self._was_busy = False
        """Whether Python had no time to spare during the last batch's call, on any loop."""

    def submit(
        self, item: _Item, size: int, args: tuple[Hashable, ...] = (), alone: bool = True, costly: bool = False
    ) -> Awaitable[_Result]:
        """Writes an item of `size` bytes. The caller must await this immediately. Cancelling stops no sent item.

        Only items with equal `args` share a call. Unless `alone`, even a lone item waits for the loop's next turn.
        A `costly` item is one whose calls keep Redis busier than Python. A burst of such items gets large batches.
        """
        if is_sync():
            return self._write_from_thread(item, size, args)
        key = (loop := asyncio.get_running_loop(), args)
        if (calls := self._calls.get(key)) is None:
            if alone:
                return self._write_alone(key, (item,), args)
            calls = self._calls[key] = _Calls()
        batch = calls.open_batch or self._open_batch(key, calls, costly)
        batch.items.append(item)
        result: asyncio.Future[_Result] = asyncio.Future(loop=loop)
        batch.results.append(result)
        batch.size += size
        batch.room -= 1
        if not batch.room or batch.size >= _BATCH_BYTES:
            calls.open_batch = None
            if calls.unsent == 1:  # Otherwise it would overtake an earlier call.
                with suppress(Exception):  # The batch's task will meet the error again, and give it to every caller.
                    self._send_batch(batch, calls, args)
        return result

    async def in_order(self, write: Callable[[], Awaitable[_T]]) -> _T:
        """Runs a write that shares no call, after the earlier items with no `args` have reached the socket."""
        key = (asyncio.get_running_loop(), ())
        calls = self._calls.setdefault(key, _Calls())
        calls.count += 1
        calls.unsent += 1
        try:
            if self._tasks:
                calls.open_batch = None
                await asyncio.sleep(0)
            return await write()
        finally:
            self._end_call(key, calls, None)

    async def drain(self) -> None:
        """Waits for the running loop's writes that have no `args`."""
        if calls := self._calls.get((asyncio.get_running_loop(), ())):
            calls.all_ended = calls.all_ended or asyncio.Event()
            await calls.all_ended.wait()

    async def _write_from_thread(self, item: _Item, size: int, args: tuple[Hashable, ...]) -> Any:
        threads = thread_writes_on(sync_loop())
        threads.writers.append(None)
        try:
            if threads.should_share(size):
                return threads.write(self._send_now, self._write, item, args)
            return await self._write_alone(None, (item,), args)
        finally:
            threads.writers.pop()

    async def _write_alone(self, key: _Key | None, items: Sequence[_Item], args: tuple[Hashable, ...]) -> Any:
        first_try = self._send_now(items, *args)
        if key:
            calls = self._calls[key] = _Calls()
            calls.count, calls.unsent = 1, 0 if first_try else 1
        try:
            results = await self._write(items, first_try, *args)
        except OutcomeUnknownError as error:
            raise map_retry(error, partial(result_at, 0)) from None
        finally:
            if key:
                self._end_call(key, calls, first_try)
        return result_at(0, results)

    def _open_batch(self, key: _Key, calls: _Calls, costly: bool) -> _Batch:
        is_large = calls.count > 1 and (costly or self._was_busy)  # The first batch of a burst is always small.
        batch = calls.open_batch = _Batch(_LARGE_BATCH if is_large else _SMALL_BATCH)
        calls.count += 1
        calls.unsent += 1
        _, args = key
        self._tasks.add(task := start_task(self._write_batch(batch, calls, args), name="oneunit-redis write"))
        # A callback runs even for a task that was cancelled before it started.
        task.add_done_callback(partial(self._end_batch, key, calls, batch))
        return batch

    def _send_batch(self, batch: _Batch, calls: _Calls, args: tuple[Hashable, ...]) -> None:
        """Drops the items whose callers have been cancelled, and sends the others if that needs no waiting."""
        if any(map(asyncio.Future.cancelled, batch.results)):
            batch.items = [item for item, each in zip(batch.items, batch.results, strict=True) if not each.cancelled()]
            batch.results = [each for each in batch.results if not each.cancelled()]
        if batch.items and (first_try := self._send_now(batch.items, *args)):
            batch.first_try = first_try
            calls.unsent -= 1

    async def _write_batch(self, batch: _Batch, calls: _Calls, args: tuple[Hashable, ...]) -> None:
        if calls.open_batch is batch:
            calls.open_batch = None
        began, began_on_cpu = time.monotonic(), time.thread_time()
        try:
            if not batch.first_try:
                self._send_batch(batch, calls, args)
            results = await self._write(batch.items, batch.first_try, *args) if batch.items else ()
        except Exception as error:
            results = error_for_each(error, len(batch.items))
        self._was_busy = time.thread_time() - began_on_cpu > _BUSY * (time.monotonic() - began)
        for future, result in zip(batch.results, results, strict=True):
            if future.done():
                continue
            if isinstance(result, Exception):
                future.set_exception(result)
            else:
                future.set_result(result)

    def _end_batch(self, key: _Key, calls: _Calls, batch: _Batch, task: asyncio.Task[None]) -> None:
        self._tasks.discard(task)
        if calls.open_batch is batch:
            calls.open_batch = None
        self._end_call(key, calls, batch.first_try)
        if task.cancelled() or task.exception():
            if batch.first_try:
                batch.first_try.close()
            for future in batch.results:
                if not future.done():
                    future.set_exception(OutcomeUnknownError(CANCELLED))

    def _end_call(self, key: _Key, calls: _Calls, first_try: FirstTry | None) -> None:
        calls.count -= 1
        if not first_try:
            calls.unsent -= 1
        if not calls.count:
            del self._calls[key]
            if calls.all_ended:
                calls.all_ended.set()
