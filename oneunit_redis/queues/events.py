"""The event reader of a queue. Every producer and worker, in Python or Node, reports to the stream that it reads."""

import asyncio
import os
import time
from collections.abc import AsyncGenerator, Callable, Coroutine, Mapping
from contextlib import suppress
from contextvars import Context
from typing import TYPE_CHECKING, Any, Literal, Self, TypeAlias, TypeVar, overload

import bullmq

from oneunit_redis.client.factory import ClientRef, Connection
from oneunit_redis.errors import ClosedError, InvalidOptionError
from oneunit_redis.log import Log
from oneunit_redis.options import Duration, checks_keywords, flag, seconds, text
from oneunit_redis.queues import event_pages
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.emitter import Emitter
from oneunit_redis.queues.event_pages import Entry, position
from oneunit_redis.queues.event_streams import FROM_THE_OLDEST, EventStreams, Subscription
from oneunit_redis.queues.factory_made import FactoryMade
from oneunit_redis.queues.queue import Queue
from oneunit_redis.queues.results import Follower, JobRef, JobUpdate, JobWatcher
from oneunit_redis.queues.stored import as_json, as_number, as_text
from oneunit_redis.redaction import redact_text
from oneunit_redis.runtime.background import application_loop, listener_loop
from oneunit_redis.runtime.backoff import keep_trying
from oneunit_redis.runtime.lifecycle import Resource, Stage
from oneunit_redis.runtime.sequences import paired
from oneunit_redis.runtime.sync import HasSync, is_sync, on_loop, require_may_block
from oneunit_redis.runtime.tasks import start_task
from oneunit_redis.runtime.transactions import require_committed

if TYPE_CHECKING:
    from oneunit_redis.queues.events_sync import QueueEventsSync

EventName: TypeAlias = Literal[
    "active", "added", "cleaned", "completed", "deduplicated", "delayed", "drained", "duplicated", "error", "failed",
    "paused", "progress", "removed", "resumed", "retries-exhausted", "stalled", "waiting", "waiting-children",
]  # fmt: skip
_Listener = TypeVar("_Listener", bound=Callable[..., object])

_LOG_GAPS_EVERY = 10.0
_CLOSE_TIMEOUT = 2.0
_TYPED_FIELD = {
    "progress": ("data", as_json),
    "completed": ("returnvalue", as_json),
    "delayed": ("delay", as_number),
}
_LOG_LEVELS = {"completed": "info", "progress": "info", "failed": "error"}


@checks_keywords
def attach_queue_events(
    queue: bullmq.Queue | str,
    *,
    prefix: str | None = None,
    connection: Connection = None,
    last_event_id: str | None = None,
    log_jobs: bool | None = None,
    logger: Any = None,
) -> "QueueEvents":
    """Returns a `bullmq.QueueEvents` for a queue or its name, with the queue's prefix and connection by default.

    It misses nothing that is done through `queue` from now on, and nothing that anybody does after `ready()`.
    With `last_event_id` it starts after that event instead, and "0" is the oldest that the stream still has.
    With `log_jobs=False` it does not log each job's progress and ending.
    """
    if isinstance(queue, bullmq.Queue):
        name, prefix = queue.name, queue.prefix if prefix is None else prefix
        if connection is None:
            connection = queue.client
    elif isinstance(queue, str):
        name = queue
    else:
        raise InvalidOptionError(f"queue must be a queue or its name, not {type(queue).__name__}")
    start = None
    if last_event_id not in (None, "$"):
        given = position(text(last_event_id, "last_event_id"))
        start = b"%d-%d" % given if any(given) else FROM_THE_OLDEST
    log_jobs = log_jobs is None or flag(log_jobs, "log_jobs")
    log = queue._log if logger is None and isinstance(queue, Queue) else Log(logger, queue=name)
    streams = EventStreams.of(connection, log)
    queue_hooks = queue.backend.before_next_script if isinstance(queue, Queue) else []
    backend = Backend(ClientRef(streams.client, log), name, prefix)
    return QueueEvents(backend, streams, start, queue_hooks, log_jobs, log)


class QueueEvents(FactoryMade, Emitter, Resource, HasSync, bullmq.QueueEvents):
    """Waits for jobs, and passes each event's fields and id to its listeners. `attach_queue_events` makes it.

    The listeners run on one event loop. A wait runs on its caller's loop, with a `JobWatcher` for each of those.
    """

    sync: "QueueEventsSync"
    _made_by = "attach_queue_events(queue)"
    _stage = Stage.READERS

    def __init__(
        self,
        backend: Backend,
        streams: EventStreams,
        start: bytes | None,
        queue_hooks: list[Any],
        log_jobs: bool,
        log: Log,
    ) -> None:
        """`queue_hooks` is the `Backend.before_next_script` of the reader's queue, or a spare list if it has none."""
        Emitter.__init__(self, log)
        self._backend, self.client, self.keys = backend, backend.conn, backend.keys
        self.name, self.prefix, self.qualifiedName = backend.name, backend.prefix, backend.qualifiedName
        self.opts, self.redisConnection = {"prefix": self.prefix}, backend.connection
        self._streams, self._queue_hooks = streams, queue_hooks
        self._log_levels = _LOG_LEVELS if log_jobs else {}
        self._wanted: set[str] = set()
        """The first part, before any colon, of each name that has had a listener."""
        self._watchers: dict[tuple[int, asyncio.AbstractEventLoop], JobWatcher] = {}
        self._reading: asyncio.Task[None] | None = None
        self._pid, self._quiet_until = 0, 0.0
        self._open(start)

    def __repr__(self) -> str:
        return f"<QueueEvents {self.qualifiedName!r} at {self._backend.transport.config}>"

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        self._start()
        return self

    @overload  # type: ignore[override]
    def on(self, event_name: EventName, function: _Listener, *, job_id: str | None = None) -> _Listener: ...
    @overload
    def on(self, event_name: str, function: _Listener, *, custom: Literal[True]) -> _Listener: ...
    def on(self, event_name: str, function: _Listener, *, job_id: str | None = None, custom: bool = False) -> _Listener:
        """Adds a listener, for every job or for one. `custom=True` tells a type checker to accept any name."""
        return super().on(_channel(event_name, job_id), function)

    @overload  # type: ignore[override]
    def once(self, event_name: EventName, function: _Listener, *, job_id: str | None = None) -> _Listener: ...
    @overload
    def once(self, event_name: str, function: _Listener, *, custom: Literal[True]) -> _Listener: ...
    def once(
        self, event_name: str, function: _Listener, *, job_id: str | None = None, custom: bool = False
    ) -> _Listener:
        """Adds a listener that is removed after its first event."""
        return super().once(_channel(event_name, job_id), function)

    def off(self, event_name: str, function: Callable[..., object], *, job_id: str | None = None) -> None:
        """Removes a listener."""
        super().off(_channel(event_name, job_id), function)

    async def ready(self) -> None:
        """Returns once no later event can be missed. Raises `UnavailableError` if Redis is down."""
        self._start()
        await self._find_position()

    waitUntilReady = ready

    async def wait_for(self, job: bullmq.Job | JobRef | str, timeout: Duration | None = None) -> Any:
        """Returns the job's result, even if it has already finished. It waits through retries and outages.

        Raises `JobFailedError` if it failed for good, `JobNotFoundError` if it is gone with no result,
        and `WaitTimeoutError` after `timeout` seconds.
        """
        require_may_block("wait_for")
        ref, limit = self._ref(job), None if timeout is None else seconds(timeout, "timeout")
        await require_committed(ref.id)
        self._start()
        return await on_loop(self._result(ref, limit))

    async def updates(self, job: bullmq.Job | JobRef | str) -> AsyncGenerator[JobUpdate, None]:
        """Yields the job's present state and progress, and then each change, until it has completed or failed.

        Raises `JobNotFoundError` if the job is gone with no ending.
        """
        require_may_block("updates")
        ref = self._ref(job)
        await require_committed(ref.id)
        self._start()
        follower = await on_loop(self._follow(ref, with_updates=True))
        try:
            while (update := await on_loop(follower.next_update())).state not in ("completed", "failed"):
                yield update
        finally:
            follower.close()
        yield update

    async def run(self) -> None:
        """Waits until the reader is closed."""
        require_may_block("run")
        if not self.closing:
            self._start()
            await on_loop(self._until_closed())

    async def _close_within(self, grace: float) -> None:
        if not is_sync():
            self._spare_caller()
        await super()._close_within(grace)

    def _open(self, start: bytes | None) -> None:
        self.running = self.closing = self.closed = self._started = False
        self._last_id, self._replays = start, start is not None
        self._closers: set[Callable[[], object]] = set()
        self._streams.retain(self)
        self._queue_hooks.append(self._before_script)
        if application_loop():  # Otherwise the reader starts on first use.
            self._start()

    def _reopen(self) -> None:
        self._open(None)

    def _ref(self, job: bullmq.Job | JobRef | str) -> JobRef:
        if isinstance(job, bullmq.Job):
            if job.queueQualifiedName != self.qualifiedName:
                raise InvalidOptionError(
                    f"Job {job.id} is in {job.queueQualifiedName!r}, not in {self.qualifiedName!r}"
                )
            job = JobRef.of(job)
        ref = job if isinstance(job, JobRef) else JobRef(job)
        text(ref.id, "The job's id")
        return ref

    async def _result(self, job: JobRef, timeout: float | None) -> Any:
        follower = await self._follow(job, with_updates=False)
        try:
            return await follower.result(timeout)
        finally:
            follower.close()

    async def _follow(self, job: JobRef, *, with_updates: bool) -> Follower:
        key = os.getpid(), asyncio.get_running_loop()
        if key not in self._watchers:
            for old in list(self._watchers):
                if old[1].is_closed():
                    self._watchers.pop(old, None)
            self._watchers[key] = JobWatcher(self._backend, self._streams, self._log)
        self._require_open()  # Another thread may have closed the reader before it could see the new watcher.
        return Follower(self._watchers[key], job, with_updates=with_updates)

    async def _until_closed(self) -> None:
        loop, closed = asyncio.get_running_loop(), asyncio.Event()
        self._closers.add(closer := lambda: loop.call_soon_threadsafe(closed.set))
        try:
            if not self.closing:
                await closed.wait()
        finally:
            self._closers.discard(closer)

    async def _before_script(self) -> None:
        """Makes the queue's next script wait until the reader has its position in the stream."""
        with suppress(ClosedError):  # A queue goes on working after its reader has closed.
            await self.ready()

    def _subscribe(self, event_name: str, function: Any, once: bool) -> Any:
        super()._subscribe(event_name, function, once)
        if event_name != "error":
            self._wanted.add(event_name.partition(":")[0])
        if self._started and not self.closing:
            self._start()
        return function

    def _require_open(self) -> None:
        if self.closing:
            raise ClosedError(f"The event reader of queue {self.name!r} is closed")

    def _start(self) -> None:
        """Starts to read for the listeners and the log, unless that is going on or there is nobody to read for."""
        self._require_open()
        if self._is_reading():
            return
        self._started = True
        if not is_sync() and (loop := application_loop()):
            if self._listeners or self._log_levels:
                self._start_on(loop)
        elif self._listeners:
            (loop := listener_loop()).call_soon_threadsafe(self._start_on, loop, context=Context())

    def _start_on(self, loop: asyncio.AbstractEventLoop) -> None:
        if not (self.closing or self._is_reading()):
            if (old := self._reading) and self._pid == os.getpid():
                with suppress(RuntimeError):  # Its loop is closed.
                    old.get_loop().call_soon_threadsafe(old.cancel)
            self._reading, self._pid = start_task(self._read(), loop=loop, name=f"events {self.name}"), os.getpid()

    def _is_reading(self) -> bool:
        """Returns False once the reading task's loop has ended or stopped, and in a forked child."""
        task = self._reading
        return bool(task and not task.done() and task.get_loop().is_running() and self._pid == os.getpid())

    async def _find_position(self) -> bytes:
        if self._last_id is None:
            newest = await event_pages.last_event_id(self._backend)
            self._last_id = self._last_id or newest
        with suppress(ValueError):
            self._queue_hooks.remove(self._before_script)
        return self._last_id

    async def _read(self) -> None:
        task = asyncio.current_task()

        def report(error: Exception) -> None:
            self.emit("error", error)

        self.running = True
        try:
            subscription = Subscription(
                backend=self._backend,
                log=self._log,
                after=await keep_trying(self._find_position, self._log, "events.error", report),
                on_events=lambda entries: self._dispatch(entries) if self._reading is task else None,
                on_gap=self._log_gap,
                on_error=report,
                is_urgent=lambda: self._wanted,
                replays=self._replays,
            )
            async with self._streams.subscribed(subscription):
                await asyncio.Event().wait()
        finally:
            if self._reading is task:
                self.running = False

    def _log_gap(self, after: bytes, before: bytes) -> None:
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _LOG_GAPS_EVERY
            advice = "Redis trimmed events before they were read. Raise max_events, or make the listeners quicker"
            self._log.warning("events.missed", after=after.decode(), before=before.decode(), advice=advice)

    def _dispatch(self, entries: list[Entry]) -> None:
        log = self._log
        logged = {event: getattr(log, level) for event, level in self._log_levels.items() if log.enabled(level)}
        for entry_id, flat in entries:
            # Decoding an event costs more than reading it, so those that nobody wants are skipped.
            event = as_text(flat[1]).partition(":")[0] if flat[0] == b"event" else None
            if event is None or event in self._wanted or event in logged:
                self._emit_entry(entry_id.decode(), paired(flat), logged)
        self._last_id = entries[-1][0]

    def _emit_entry(self, entry_id: str, fields: dict[bytes, bytes], logged: Mapping[str, Any]) -> None:
        event = as_text(fields.pop(b"event", b""))
        typed, parse = _TYPED_FIELD.get(event, ("", as_text))
        args: dict[str, Any] = {as_text(key): as_text(value) for key, value in fields.items()}
        if typed in args:
            args[typed] = parse(fields[typed.encode()])
        if write := logged.get(event):
            reason = {"reason": redact_text(args.get("failedReason", ""))} if event == "failed" else {}
            write(f"job.{event}", job_id=args.get("jobId"), **reason)
        if event == "drained":
            self.emit(event, entry_id)
            return
        self.emit(event, args, entry_id)
        if "jobId" in args:
            self.emit(f"{event}:{args['jobId']}", args, entry_id)

    async def _release(self, grace: float) -> None:
        self.closing = True
        with suppress(ValueError):
            self._queue_hooks.remove(self._before_script)
        pid, grace = os.getpid(), min(grace, _CLOSE_TIMEOUT)
        # A forked child keeps its parent's watchers, as collecting them would close the parent's sockets.
        watchers = [self._watchers.pop(key) for key in list(self._watchers) if key[0] == pid]
        closing = [_finish_on(each.loop, each.close()) for each in watchers]
        if self._reading and self._pid == pid:
            closing.append(_finish_on(self._reading.get_loop(), self._stop_reading(self._reading, grace)))
        await asyncio.gather(*closing)
        await self._streams.release(self)
        self.closed = True
        for closer in list(self._closers):
            closer()

    async def _stop_reading(self, task: asyncio.Task[None], grace: float) -> None:
        task.cancel()
        await asyncio.wait([task])
        await self._finish_listeners(grace)


def _channel(event_name: str, job_id: str | None) -> str:
    text(event_name, "The event's name")
    return event_name if job_id is None else f"{event_name}:{text(job_id, 'job_id')}"


async def _finish_on(loop: asyncio.AbstractEventLoop, closing: Coroutine[Any, Any, None]) -> None:
    """Runs `closing` on the loop that owns what it closes. A loop that has ended has cancelled its tasks already."""
    if loop is asyncio.get_running_loop():
        await closing
    elif loop.is_running():
        # That loop may be blocked in the very call that is closing the reader, so the wait is bounded.
        await asyncio.wait(
            [asyncio.wrap_future(asyncio.run_coroutine_threadsafe(closing, loop))], timeout=_CLOSE_TIMEOUT
        )
    elif loop.is_closed():
        closing.close()
    else:
        start_task(closing, loop=loop)
