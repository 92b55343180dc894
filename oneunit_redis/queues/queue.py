"""A queue, for adding jobs and looking after them."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import suppress
from functools import partial
from typing import TYPE_CHECKING, Any, Self, TypeVar

from oneunit_redis.client.factory import ClientRef, Connection
from oneunit_redis.errors import ClosedError, InvalidOptionError, ServerFullError
from oneunit_redis.log import Log
from oneunit_redis.options import checks_keywords, flag, integer
from oneunit_redis.queues.add_batcher import ADD_GRACE, AddBatcher
from oneunit_redis.queues.add_call import AddCall, AddHook, NewJob
from oneunit_redis.queues.add_hooks import active_hooks, record_ids
from oneunit_redis.queues.add_request import MAX_BULK_BYTES, MAX_BULK_JOBS, VERSION, AddSettings, require_bulk_size
from oneunit_redis.queues.admin import Admin
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.emitter import Emitter
from oneunit_redis.queues.encoder import EncodedJob, JobEncoder, require_entry
from oneunit_redis.queues.factory_made import FactoryMade
from oneunit_redis.queues.groups import Groups
from oneunit_redis.queues.guard import Guard
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.job_options import default_options, positive
from oneunit_redis.queues.scheduler import JobScheduler
from oneunit_redis.queues.types import BulkJob, JobOptions, RepeatOptions
from oneunit_redis.runtime.hooks import hooks_option, inside_hooks
from oneunit_redis.runtime.lifecycle import Resource
from oneunit_redis.runtime.sync import HasSync

if TYPE_CHECKING:
    from oneunit_redis.queues.queue_sync import QueueSync

_T = TypeVar("_T")
ENTRY_KEYS = frozenset({"name", "data", "opts"})
"""The keys of the dict that describes one job of a bulk, or a scheduler's template."""


@checks_keywords
def create_queue(
    name: str,
    connection: Connection = None,
    *,
    prefix: str | None = None,
    default_job_options: JobOptions | None = None,
    max_length: int | None = None,
    max_events: int | None = None,
    on_add: Sequence[AddHook] | None = None,
    telemetry: bool | None = None,
    logger: Any = None,
) -> "Queue":
    """Returns a `bullmq.Queue` that connects on first use.

    Jobs get 3 attempts with exponential back-off from 1 s. `default_job_options` replaces those key by key.
    With `max_length`, an add raises `QueueFullError` when that many jobs have yet to start. `max_events` is the
    length of the event stream, 10,000 by default. `on_add` lists hooks, which are context managers that run around
    each add. `telemetry=False` leaves out the OpenTelemetry spans.
    """
    log = Log(logger)
    opts = {
        "defaultJobOptions": default_options(default_job_options),
        "maxLength": None if max_length is None else integer(max_length, "max_length", 1),
        "maxEvents": None if max_events is None else positive(max_events, "max_events"),
        "onAdd": hooks_option("on_add", on_add) or None,
        "telemetry": None if telemetry is None else flag(telemetry, "telemetry"),
    }
    backend = Backend(ClientRef(connection, log), name, prefix)
    backend.releaser.check_is_due = True
    return Queue(backend, {key: value for key, value in opts.items() if value is not None}, log)


class Queue(FactoryMade, Resource, Admin, HasSync):
    """Made by `create_queue`. Emits waiting, progress, removed, cleaned, paused and resumed for its own calls."""

    sync: "QueueSync"
    _made_by = "create_queue(name, connection)"
    opts: Any
    jobsOpts: Any

    def __init__(self, backend: Backend, opts: dict[str, Any], log: Log) -> None:
        Emitter.__init__(self, Log(log, queue=backend.name))
        self.backend, self.client, self.scripts, self.keys = backend, backend.conn, backend.scripts, backend.keys
        self.name, self.prefix, self.qualifiedName = backend.name, backend.prefix, backend.qualifiedName
        self.redisConnection = backend.connection
        self.opts = {"prefix": self.prefix, "connection": self.client, **opts}
        self.jobsOpts = opts["defaultJobOptions"]
        self._traced = opts.get("telemetry", True)
        self._on_add = opts.get("onAdd", ())
        self._encoder = JobEncoder(self)
        settings = AddSettings(opts.get("maxLength", False), "maxEvents" in opts and str(opts["maxEvents"]))
        self._batcher = AddBatcher(backend, settings)
        self._server_checked = False

    def __repr__(self) -> str:
        return f"<Queue {self.qualifiedName!r} at {self.backend.transport.config}>"

    async def __aenter__(self) -> Self:
        await super().__aenter__()
        self.backend.releaser.check_soon()
        return self

    async def add(self, name: str, data: Any = None, opts: JobOptions | None = None) -> Job:  # type: ignore[override]
        """Adds a job, and returns it.

        Raises `UnavailableError` if the job was not added, and `OutcomeUnknownError` if Redis went away without
        saying. That error's `retry()` returns the job, and never adds it twice.
        """
        if self._close_task:
            raise self._closed()
        if hooks := active_hooks(self._on_add, self._traced):
            new = NewJob(self.name, name, data, opts)
            with inside_hooks(hooks, AddCall("add", self.name, (new,))):
                job = await self._batcher.add(self._encoder.encode(new.name, new._data, new.opts))
                new.id = job.id
        else:
            job = await self._batcher.add(self._encoder.encode(name, data, opts))
        if self._listeners:
            self.emit("waiting", job)
        if not self._server_checked:
            await self._check_server()
        return job

    async def addBulk(self, jobs: Iterable[BulkJob]) -> list[Job]:  # type: ignore[override]
        """Adds every job or none, and returns them."""
        return await self._add_bulk(jobs)

    @property
    def defaultJobOptions(self) -> Any:
        """The options of a job that gives none. A change applies to every later add."""
        return self.jobsOpts

    @defaultJobOptions.setter
    def defaultJobOptions(self, options: JobOptions) -> None:
        self.jobsOpts = default_options(options)
        self.opts["defaultJobOptions"] = self.jobsOpts

    @property
    def groups(self) -> Groups:
        """The queue's groups: their limits and counts."""
        if self._close_task:
            raise self._closed()
        return Groups(self.backend)

    @property
    def jobScheduler(self) -> JobScheduler:
        return JobScheduler(self)

    async def upsertJobScheduler(  # type: ignore[override]
        self,
        job_scheduler_id: str,
        repeat_opts: RepeatOptions,
        job_name: str | Mapping[str, Any] | None = None,
        job_data: Any = None,
        opts: JobOptions | None = None,
        override: bool = True,
        producer_id: str | None = None,
    ) -> Job | None:
        """Returns the next job. The third argument may also be Node's template, `{"name", "data", "opts"}`."""
        if self._close_task:
            raise self._closed()
        if isinstance(template := job_name, Mapping):
            require_entry(template, ENTRY_KEYS, "job template")
            job_name, job_data, opts = template.get("name"), template.get("data"), template.get("opts")
        name = job_name or job_scheduler_id
        return await self.jobScheduler.upsertJobScheduler(
            job_scheduler_id, repeat_opts, name, job_data, opts, override, producer_id
        )

    async def waitUntilReady(self) -> None:
        """Connects, and writes the meta key by which dashboards find a queue that has no jobs yet."""
        with suppress(ServerFullError):  # A service must be able to start on a full server. Its first add writes these.
            await self.backend.write_meta(self.opts.get("maxEvents"), VERSION)
        await self.backend.release_held_jobs()

    async def _close_within(self, grace: float) -> None:
        self._spare_caller()
        await super()._close_within(grace)

    async def _add_bulk(self, entries: Iterable[Any], guard: Guard | None = None) -> list[Job]:
        """Does the work of `addBulk`. Raises `Declined` if a guard is given and refuses the jobs."""
        if self._close_task:
            raise self._closed()
        if not (hooks := active_hooks(self._on_add, self._traced)):
            jobs = await self._batcher.add_all(self._encode_bulk(entries), guard)
        elif new_jobs := tuple(_each_entry(entries, partial(NewJob, self.name))):
            with inside_hooks(hooks, call := AddCall("addBulk", self.name, new_jobs)):
                changed = ({"name": new.name, "data": new._data, "opts": new.opts} for new in new_jobs)
                record_ids(call, jobs := await self._batcher.add_all(self._encode_bulk(changed), guard))
        else:
            return []
        if jobs and not self._server_checked:
            await self._check_server()
        return jobs

    def _encode_bulk(self, entries: Iterable[Any]) -> list[EncodedJob]:
        encoded, size = list[EncodedJob](), 0
        for job in _each_entry(entries, self._encoder.encode):
            encoded.append(job)
            if (size := size + len(job.data)) > MAX_BULK_BYTES:
                require_bulk_size(len(encoded), size)
        return encoded

    async def _check_server(self) -> None:
        self._server_checked = True
        await self.backend.check_server(self._log)

    def _closed(self) -> ClosedError:
        return ClosedError(f"Queue {self.name!r} is closed. Enter it again with `async with`, or create a new one")

    def _reopen(self) -> None:
        self.backend.client_ref.reopen()
        self.backend.releaser.check_is_due = True

    async def _release(self, grace: float) -> None:
        with suppress(TimeoutError):
            await asyncio.wait_for(self._batcher.drain(), ADD_GRACE)
        await self._finish_listeners(min(grace, 1))
        await self.backend.close()


def _each_entry(entries: object, convert: Callable[[Any, Any, Any], _T]) -> Iterator[_T]:
    """Yields `convert(name, data, opts)` for each entry of a bulk. An error names the entry's index."""
    if isinstance(entries, Mapping | str) or not isinstance(entries, Iterable):
        raise InvalidOptionError(f"addBulk takes a list of jobs, not a {type(entries).__name__}")
    require_bulk_size(len(entries) if isinstance(entries, Sized) else 0)
    for index, entry in enumerate(entries):
        if index == MAX_BULK_JOBS:
            require_bulk_size(index + 1)
        try:
            if type(entry) is not dict or not ENTRY_KEYS.issuperset(entry):
                require_entry(entry, ENTRY_KEYS, "bulk job")
            converted = convert(entry.get("name"), entry.get("data"), entry.get("opts"))
        except InvalidOptionError as error:
            raise type(error)(f"Job at index {index}: {error}. Nothing was added") from None
        yield converted
