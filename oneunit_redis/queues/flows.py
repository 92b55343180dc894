"""Trees of jobs, in which a parent waits for its children."""

import asyncio
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import TYPE_CHECKING, Any, NamedTuple
from uuid import uuid4

import bullmq

from oneunit_redis.client.factory import ClientRef, Connection
from oneunit_redis.client.receipts import map_result
from oneunit_redis.errors import ClosedError, InvalidOptionError
from oneunit_redis.log import Log
from oneunit_redis.options import checks_keywords, flag, integer, text
from oneunit_redis.queues import names
from oneunit_redis.queues.add_batcher import ADD_GRACE
from oneunit_redis.queues.add_call import AddCall, AddHook, NewJob
from oneunit_redis.queues.add_hooks import active_hooks, record_ids
from oneunit_redis.queues.add_request import require_bulk_size
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.emitter import Emitter
from oneunit_redis.queues.encoder import EncodedJob, require_entry
from oneunit_redis.queues.factory_made import FactoryMade
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.job_options import Check, checked, default_options, job_options
from oneunit_redis.queues.queue import Queue
from oneunit_redis.queues.types import FlowJob, JobOptions
from oneunit_redis.runtime.cache import BoundedCache
from oneunit_redis.runtime.hooks import hooks_option, inside_hooks
from oneunit_redis.runtime.lifecycle import Resource
from oneunit_redis.runtime.sync import HasSync, needs_loop

if TYPE_CHECKING:
    from oneunit_redis.queues.flows_sync import FlowProducerSync

MAX_DEPTH = 500

_NODE_KEYS = frozenset({"name", "queueName", "data", "opts", "prefix", "children"})


class _Node(NamedTuple):
    """One job of a flow, before it is encoded."""

    queue: Queue
    job: NewJob
    has_children: bool


@checks_keywords
def create_flow_producer(
    connection: Connection = None,
    *,
    prefix: str | None = None,
    default_job_options: JobOptions | None = None,
    on_add: Sequence[AddHook] | None = None,
    telemetry: bool | None = None,
    logger: Any = None,
) -> "FlowProducer":
    """Returns a `bullmq.FlowProducer` that connects on first use. Its jobs get the defaults that a queue's do."""
    opts = {
        "prefix": names.key_prefix(prefix),
        "defaultJobOptions": default_options(default_job_options),
        "onAdd": hooks_option("on_add", on_add),
        "telemetry": telemetry is None or flag(telemetry, "telemetry"),
    }
    return FlowProducer(ClientRef(connection, log := Log(logger)), opts, log)


class FlowProducer(FactoryMade, Emitter, Resource, bullmq.FlowProducer, HasSync):
    """Made by `create_flow_producer`. A tree is `{"job": Job, "children": [tree, ...]}`, where leaves have no list."""

    sync: "FlowProducerSync"
    _made_by = "create_flow_producer(connection)"

    def __init__(self, client_ref: ClientRef, opts: dict[str, Any], log: Log) -> None:
        Emitter.__init__(self, log)
        self.opts, self.prefix, self.closing = opts, opts["prefix"], False
        self._client_ref = client_ref
        self._queues: BoundedCache[tuple[str, str], Queue] = BoundedCache(1000)

    async def add(self, flow: FlowJob, opts: Mapping[str, Any] | None = None) -> dict[str, Any]:  # type: ignore[override]
        """Adds the whole tree or nothing. `opts` is `{"queuesOptions": {queue: {"defaultJobOptions": ...}}}`."""
        per_queue = checked(opts or {}, {"queuesOptions": _queues_options}, "the options").get("queuesOptions", {})
        tree: dict[str, Any] = await self._add([flow], per_queue, bulk=False)
        return tree

    async def addBulk(self, flows: Iterable[FlowJob]) -> list[dict[str, Any]]:  # type: ignore[override]
        """Adds every tree or none."""
        if isinstance(flows, Mapping | str) or not isinstance(flows, Iterable):
            raise InvalidOptionError(f"addBulk takes a list of flows, not a {type(flows).__name__}")
        trees: list[dict[str, Any]] = await self._add(list(flows), {}, bulk=True)
        return trees

    @needs_loop
    async def getFlow(self, opts: Mapping[str, Any]) -> dict[str, Any] | None:
        """Returns the tree under `{"id", "queueName"}`, by default to a `depth` of 10 and `maxChildren` of 20."""
        checks: dict[str, Check] = {
            "id": text,
            "queueName": text,
            "prefix": text,
            "depth": integer,
            "maxChildren": integer,
        }
        asked = checked(opts, checks, "the options", ["id", "queueName"])
        queue = self._queue(asked.get("prefix"), asked["queueName"])
        return await self._read_tree(queue, asked["id"], asked.get("depth", 10), asked.get("maxChildren", 20))

    def queueFromNode(self, node: Mapping[str, Any], prefix: str | None = None) -> Queue:
        return self._queue(prefix, node.get("queueName"))

    async def waitUntilReady(self) -> None:
        await self._client_ref.transport.call("PING")

    async def disconnect(self) -> None:
        await self.close()

    async def _read_tree(self, queue: Queue, job_id: str, depth: int, max_children: int) -> dict[str, Any] | None:
        if (job := await queue.getJob(job_id)) is None:
            return None
        kinds = (await job.getDependencies()).values() if depth > 1 else ()
        keys = [key for kind in kinds for key in list(kind)[:max_children]]
        reading = [
            self._read_tree(self._queue(*names.split_base(base)), child_id, depth - 1, max_children)
            for base, child_id in await queue.backend.split_job_keys(keys)
        ]
        children = list(filter(None, await asyncio.gather(*reading)))
        return {"job": job, "children": children} if children else {"job": job}

    async def _add(self, flows: list[Any], per_queue: Mapping[str, Any], *, bulk: bool) -> Any:
        """Returns the trees if `bulk`, and else the only one. So does the `retry()` of an `OutcomeUnknownError`."""
        if self._close_task:
            raise ClosedError("This flow producer is closed. Enter it again with `async with`, or create a new one")
        if not flows:
            return []
        nodes = self._walk(flows)
        root = nodes[0].queue
        call = AddCall("addBulkFlows" if bulk else "addFlow", root.name, tuple(node.job for node in nodes))

        def finish(jobs: list[Job]) -> Any:
            record_ids(call, jobs)
            trees = _trees(nodes, jobs)
            return trees if bulk else trees[0]

        with inside_hooks(active_hooks(self.opts["onAdd"], self.opts["telemetry"]), call):
            added = await map_result(root._batcher.add_all(_encode(nodes, per_queue)), finish)
        await root.backend.check_server(self._log)
        return added

    def _walk(self, flows: list[Any]) -> list[_Node]:
        """Checks the shape of the trees, and returns their jobs with each parent before its children."""
        nodes: list[_Node] = []
        pending: list[tuple[Any, NewJob | None, int]] = [(flow, None, 1) for flow in reversed(flows)]
        while pending:
            entry, parent, depth = pending.pop()
            if type(entry) is not dict or not _NODE_KEYS.issuperset(entry):
                require_entry(entry, _NODE_KEYS, "flow job")
            queue, children = self._queue(entry.get("prefix"), entry.get("queueName")), entry.get("children") or []
            if nodes and queue.backend.transport.clustered:
                names.require_same_slot(nodes[0].queue.qualifiedName, queue.qualifiedName, "the queues of a flow")
            if children and (depth >= MAX_DEPTH or not isinstance(children, list | tuple)):
                raise InvalidOptionError(f"A flow's children must be a list, at most {MAX_DEPTH} levels deep")
            job = NewJob(queue.name, entry.get("name"), entry.get("data"), entry.get("opts"), parent)
            nodes.append(_Node(queue, job, bool(children)))
            require_bulk_size(len(nodes))
            if children:
                pending += [(child, job, depth + 1) for child in reversed(children)]
        return nodes

    def _queue(self, prefix: Any, name: Any) -> Queue:
        key = (text(prefix or self.prefix, "prefix"), text(name, "queueName"))
        if not (queue := self._queues.get(key)):
            queue = self._queues[key] = Queue(Backend(self._client_ref, name, key[0]), self.opts, self._log)
        return queue

    def _reopen(self) -> None:
        self.closing = False
        self._client_ref.reopen()

    async def _release(self, grace: float) -> None:
        self.closing = True
        with suppress(TimeoutError):
            async with asyncio.timeout(ADD_GRACE):
                for queue in list(self._queues.values()):
                    await queue._batcher.drain()
        await asyncio.gather(*(queue.backend.stop_maintenance() for queue in list(self._queues.values())))
        await self._client_ref.close()


def _encode(nodes: list[_Node], per_queue: Mapping[str, Any]) -> list[EncodedJob]:
    """Gives each job an id and a link to its parent, and encodes it."""
    encoded: list[EncodedJob] = []
    links: dict[NewJob, dict[str, str]] = {}
    size, root_key = 0, ""
    for queue, job, has_children in nodes:
        options = per_queue.get(queue.name, {}) | (job.opts and job_options(job.opts))
        if job.parent and options.setdefault("parent", links[job.parent]) is not links[job.parent]:
            raise InvalidOptionError("Only the root of a flow can have the option parent")
        if has_children and ("deduplication" in options or "replaceFinished" in options):
            raise InvalidOptionError("A job that has children cannot have deduplication or replaceFinished")
        job_id = options.get("jobId") or str(uuid4())
        if not job.parent:
            root_key = queue.backend.base + job_id
        elif queue.backend.base + job_id == root_key:  # The add script catches a repeat of any other ancestor.
            raise InvalidOptionError(f"Job {job_id} is twice in its flow, and would wait for itself")
        encoded.append(queue._encoder.encode_in_flow(job.name, job._data, options, job_id, has_children=has_children))
        require_bulk_size(len(encoded), size := size + len(encoded[-1].data))
        if has_children:
            links[job] = {"id": job_id, "queue": queue.qualifiedName}
    return encoded


def _trees(nodes: list[_Node], jobs: list[Job]) -> list[dict[str, Any]]:
    """Arranges the stored jobs in the shape of the flows that they came from."""
    children: dict[NewJob | None, list[dict[str, Any]]] = {None: []}
    for node, job in zip(nodes, jobs, strict=True):
        tree: dict[str, Any] = {"job": job}
        children[node.job.parent].append(tree)
        if node.has_children:
            tree["children"] = children[node.job] = []
    return children[None]


def _queues_options(value: Any, name: str) -> dict[str, Any]:
    def defaults(options: object, name: str) -> Any:
        checks = {"defaultJobOptions": lambda given, _: default_options(given, {})}
        return checked(options, checks, name).get("defaultJobOptions", {})

    return checked(value, dict.fromkeys(value if isinstance(value, Mapping) else (), defaults), name)
