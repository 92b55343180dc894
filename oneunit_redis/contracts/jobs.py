"""An application's contracts, and the starting and closing of their workers."""

import asyncio
from collections.abc import Awaitable, Callable, Coroutine
from concurrent.futures import Future
from contextvars import Context
from typing import Any, Self, TypeVar, Unpack

from oneunit_redis.client.factory import Connection
from oneunit_redis.client.receipts import map_result
from oneunit_redis.client.single import Client
from oneunit_redis.contracts.connections import Connections
from oneunit_redis.contracts.contract import Contract
from oneunit_redis.contracts.declaration import Declaration
from oneunit_redis.contracts.declared_limits import DeclaredLimits
from oneunit_redis.contracts.flow import FlowNode, queues_of, require_node, to_flow_job
from oneunit_redis.contracts.handle import Handle, SyncHandle, handle_of, run_for_handle
from oneunit_redis.contracts.ids import Part
from oneunit_redis.contracts.profiles import Profile
from oneunit_redis.contracts.queue_handlers import QueueHandlers
from oneunit_redis.contracts.schedules import Schedules, id_part
from oneunit_redis.contracts.types import P, R, StartOptions
from oneunit_redis.errors import ClosedError, InvalidOptionError
from oneunit_redis.log import Log
from oneunit_redis.options import Duration, checks_keywords, flag, integer, known, seconds, text
from oneunit_redis.payloads.payload_codec import NoPayload, PayloadCodec
from oneunit_redis.queues import names
from oneunit_redis.queues.add_call import AddHook
from oneunit_redis.queues.group_limits import GroupLimits
from oneunit_redis.queues.job_options import DEFAULTS, default_options
from oneunit_redis.queues.types import JobOptions
from oneunit_redis.queues.worker.factory import WORKER_OPTIONS
from oneunit_redis.queues.worker.worker import Worker, in_handler_of
from oneunit_redis.runtime.background import await_on, worker_loop
from oneunit_redis.runtime.hooks import hooks_option
from oneunit_redis.runtime.lifecycle import Resource
from oneunit_redis.runtime.middleware import Middleware, check_middleware
from oneunit_redis.runtime.sync import needs_loop, on_loop, require_may_block, run_sync
from oneunit_redis.runtime.tasks import start_task

_UNKNOWN_JOB_TIMEOUT = 86_400
_Middleware = TypeVar("_Middleware", bound=Middleware)
_Hook = TypeVar("_Hook", bound=AddHook)


@checks_keywords
def create_jobs(
    connection: Connection = None,
    *,
    prefix: str | None = None,
    app: str | None = None,
    unknown_job_timeout: Duration | None = None,
    logger: Any = None,
) -> "Jobs":
    """Returns a place to declare typed jobs. It opens nothing until a job is added or `start()` is called.

    `app` names the owner of its schedules, and is the same in every replica and version of the application.
    A job whose name has no handler here is left for a newer worker, and fails after `unknown_job_timeout`: 24 hours.
    """
    timeout = _UNKNOWN_JOB_TIMEOUT if unknown_job_timeout is None else unknown_job_timeout
    return Jobs(
        Connections(connection, names.key_prefix(prefix), Log(logger)),
        None if app is None else id_part(app, "app"),
        seconds(timeout, "unknown_job_timeout", allow_zero=True),
    )


class Jobs(Resource):
    """An application's typed jobs. `create_jobs` makes it."""

    _loop: asyncio.AbstractEventLoop | None
    """The loop on which `start()` started the workers."""

    def __init__(self, connections: Connections, app: str | None, unknown_job_timeout: float) -> None:
        self._connections, self._schedules = connections, Schedules(app, connections)
        self._unknown_job_timeout, self._limits = unknown_job_timeout, DeclaredLimits(connections)
        self._queues: dict[str, QueueHandlers] = {}
        self._contracts: list[Contract[Any, Any]] = []
        self._middleware: list[Middleware] = []
        self.sync = SyncJobs(self)
        """The awaitable methods, blocking, for code that has no event loop."""
        self._reopen()

    def __repr__(self) -> str:
        return f"<Jobs {list(self._queues)}>"

    async def __aenter__(self) -> Self:
        was_closed = self._close_task is not None
        await super().__aenter__()
        if was_closed:
            await self._connections.reopen()
        for contract in self._contracts:
            if contract._declaration.group:
                await contract.queue.__aenter__()  # An open queue releases held jobs behind Node's workers.
        return self

    @property
    def client(self) -> Client:
        """The client that the queues and workers share."""
        return self._connections.client

    @property
    def contracts(self) -> list[Contract[Any, Any]]:
        """Every job that has been declared."""
        return list(self._contracts)

    @property
    def workers(self) -> list[Worker]:
        """The worker of each queue that `start()` has started."""
        return [handlers.worker for handlers in self._queues.values() if handlers.worker]

    @property
    def closing(self) -> bool:
        """Whether the jobs have begun to close, or have closed."""
        return self._stopping or self._close_task is not None

    @checks_keywords
    def queue(
        self,
        name: str,
        *,
        payload: type[P] | None = None,
        result: type[R] | None = None,
        job_name: str | None = None,
        profile: Profile | None = None,
        concurrency: int | None = None,
        job_options: JobOptions | None = None,
        camel_case: bool | None = None,
        max_bytes: int | None = None,
        max_length: int | None = None,
        group: Callable[[P], Part | None] | None = None,
        group_limits: GroupLimits | None = None,
    ) -> Contract[P, R]:
        """Declares a job, and returns its contract. Call it again with another `job_name` for each job of the queue.

        `payload` and `result` are pydantic models, dataclasses or TypedDicts; `result` defaults to the handler's
        annotation. `job_name` defaults to `name`. `concurrency` and BullMQ's `job_options` override the profile.
        `group` returns the id of a payload's group, and `group_limits` apply to every group of the queue.
        """
        name = names.queue_name(name)
        handlers = self._queues.get(name) or QueueHandlers(name, self._connections, self._middleware)
        job_name = name if job_name is None else text(job_name, "job_name")
        if job_name in handlers.declarations:
            raise InvalidOptionError(f"Queue {name!r} already has the job {job_name!r}. Pass another job_name")
        if not isinstance(profile, Profile | None):
            raise InvalidOptionError(f"profile must be a Profile, such as profiles.EMAIL, not {type(profile).__name__}")
        if not (group is None or callable(group)):
            raise InvalidOptionError("group must be a function that takes the payload and returns its group's id")
        camel_case = camel_case is not None and flag(camel_case, "camel_case")
        max_bytes = None if max_bytes is None else integer(max_bytes, "max_bytes", 1)
        codec_class, annotation = (NoPayload, dict) if payload is None else (PayloadCodec, payload)
        declaration = Declaration(
            queue_name=name,
            job_name=job_name,
            profile=profile,
            job_options=default_options(job_options, profile.job_options() if profile else DEFAULTS),
            worker_options=handlers.checked({"concurrency": concurrency}),
            payload=codec_class(annotation, f"payload of job {job_name!r}", camel_case, max_bytes),
            declared_result=result,
            camel_case=camel_case,
            max_length=None if max_length is None else integer(max_length, "max_length", 1),
            connections=self._connections,
            group=group,
            limits=self._limits,
        )
        if result is not None:
            _ = declaration.result  # Refuses a bad type now.
        if group_limits is not None:
            self._limits.declare(name, group_limits)
        self._queues[name], handlers.declarations[job_name] = handlers, declaration
        self._contracts.append(contract := Contract[P, R](declaration, handlers, self._schedules))
        return contract

    def use(self, middleware: _Middleware) -> _Middleware:
        """Runs every handler inside `middleware(job)`, a context manager. The first to be added is the outermost."""
        if self.workers and not self.closing:
            raise InvalidOptionError("The workers have started. Call use() before start()")
        self._middleware += check_middleware([middleware])
        return middleware

    def on_add(self, hook: _Hook) -> _Hook:
        """Runs each enqueue, fan-out write and flow inside `hook(call)`, a context manager that may change its jobs."""
        self._connections.add_hook(*hooks_option("on_add", [hook]))
        return hook

    def use_connection(self, connection: Connection) -> None:
        """Replaces the connection that `create_jobs` was given, before its first use or after a close."""
        self._connections.replace(connection)

    async def flow(self, root: FlowNode[R]) -> Handle[R]:
        """Adds a tree from `contract.job`, whole or not at all, and returns the handle of its root."""
        require_node(root, "A flow")
        tree = to_flow_job(root, self._connections)
        for name in queues_of(root):
            await self._limits.store(name)
        adding = self._connections.flows().add(tree)
        return await map_result(adding, lambda added: handle_of(root._declaration, added["job"]))

    async def start(self, *names: str, **options: Unpack[StartOptions]) -> None:
        """Makes Redis match the schedules, and starts a worker for each queue that has a handler, or those named.

        The options are `create_worker`'s, and win over the handlers'. A queue that has started is left as it is.
        If Redis is down it returns all the same, and the workers and schedules keep trying.
        """
        self._require_open()
        known(options, WORKER_OPTIONS, "worker option")
        overrides = {name: value for name, value in options.items() if value is not None}
        unstarted = [handlers for handlers in self._chosen(names) if not handlers.worker]
        workers = {handlers: handlers.build_worker(overrides, self._unknown_job_timeout) for handlers in unstarted}
        self._loop = asyncio.get_running_loop()
        await self._limits.start()
        self._require_open()
        await self._schedules.start()
        self._require_open()
        for handlers, worker in workers.items():
            if not handlers.worker:  # A concurrent call may have started it.
                worker.start()
                handlers.worker = worker

    @needs_loop
    async def wait(self) -> None:
        """Returns once the jobs are closed."""
        await asyncio.wrap_future(self._closed)

    @needs_loop
    async def _close_within(self, grace: float) -> None:
        if any(map(in_handler_of, self.workers)):
            # The handler would be waiting for itself, and its job still needs the connection.
            self._close_task = self._close_task or start_task(self._release(grace), context=Context())
        elif self._close_task:  # A second call may leave running jobs less time than the first, or be on another loop.
            await self._stop_work(grace)
            await self.wait()
        else:
            await super()._close_within(grace)

    async def _stop_work(self, grace: float) -> None:
        self._stopping = True
        if self._loop:
            workers = (worker._close_within(grace) for worker in self.workers)
            stopping = (self._schedules.close(), self._limits.close(), *workers)
            await asyncio.gather(*(_close_on(self._loop, each) for each in stopping))

    def _chosen(self, names: tuple[str, ...]) -> list[QueueHandlers]:
        known(names, self._queues, "queue")
        for name in names:
            self._queues[name].require_handler()
        return [each for each in self._queues.values() if each.handled and (each.name in names or not names)]

    def _require_open(self) -> None:
        if self.closing:
            raise ClosedError("These jobs are closed, and cannot start. Enter them again with `async with jobs`")

    async def _release(self, grace: float) -> None:
        try:
            await self._stop_work(grace)  # A running handler may still add jobs and wait for results.
            await self._connections.close()
        finally:
            self._closed.set_result(None)

    def _reopen(self) -> None:
        self._loop = None
        self._stopping = False
        self._closed = Future[None]()
        self._closed.set_running_or_notify_cancel()  # One waiter's cancellation must not reach the others.
        self._schedules.reset()
        self._limits.reset()
        for handlers in self._queues.values():
            handlers.worker = None


class SyncJobs:
    """The awaitable methods of `Jobs`, blocking. Workers that `start` makes run on a background thread."""

    def __init__(self, jobs: Jobs) -> None:
        self._jobs = jobs

    def __enter__(self) -> Self:
        run_sync(self._jobs.__aenter__())
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def flow(self, root: FlowNode[R]) -> SyncHandle[R]:
        return run_for_handle(self._jobs.flow(root))

    def start(self, *names: str, **options: Unpack[StartOptions]) -> None:
        run_sync(on_loop(self._jobs.start(*names, **options), worker_loop))

    def wait(self) -> None:
        run_sync(_unless_it_blocks_a_worker("wait", self._jobs.wait))

    def close(self) -> None:
        run_sync(_unless_it_blocks_a_worker("close", self._jobs.close) if self._jobs.workers else self._jobs.close())


async def _unless_it_blocks_a_worker(name: str, method: Callable[[], Awaitable[None]]) -> None:
    require_may_block(name)
    await method()


async def _close_on(loop: asyncio.AbstractEventLoop, closing: Coroutine[Any, Any, None]) -> None:
    """Closes something on the loop that it belongs to. A loop that has ended has closed it already."""
    if loop.is_running():
        await await_on(loop, closing)
    else:
        closing.close()
