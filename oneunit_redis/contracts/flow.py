"""Typed flows: a tree of contracts' jobs, and the results that a parent's handler reads."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

from oneunit_redis.codec import Encoded
from oneunit_redis.contracts.connections import Connections
from oneunit_redis.contracts.declaration import Declaration
from oneunit_redis.contracts.types import R
from oneunit_redis.errors import InvalidOptionError
from oneunit_redis.queues.child_jobs import CHILD_ID, TypedChild, child_id, family_of, name_digest
from oneunit_redis.queues.job_options import over_defaults

_DERIVED_ID = "A child's id is derived from its parent's, so only the root takes a job_id"


@dataclass(frozen=True, eq=False, repr=False)
class FlowNode(TypedChild[R]):
    """A validated job with its children. `Contract.job` makes it, and `Jobs.flow` or `Job.run_children` adds it."""

    _declaration: Declaration
    _data: bytes
    _options: Mapping[str, Any]
    _children: "tuple[FlowNode[Any], ...]"

    def __post_init__(self) -> None:
        for child in self._children:
            require_node(child, "Each child")
            if "jobId" in child._options:
                raise InvalidOptionError(_DERIVED_ID)

    def __repr__(self) -> str:
        return f"<FlowNode {self._declaration.job_name!r} with {len(self._children)} children>"

    def _as_flow_job(self, job_id_for: Callable[[str], str]) -> dict[str, Any]:
        if "jobId" in self._options:
            raise InvalidOptionError(_DERIVED_ID)
        return _tree(self, job_id_for(self._declaration.job_name), self._declaration.connections)

    def _typed_result(self, plain: Any) -> R:
        result: R = self._declaration.typed_result(plain)
        return result


def require_node(value: object, what: str) -> None:
    if not isinstance(value, FlowNode):
        raise InvalidOptionError(f"{what} must come from contract.job(payload), but is a {type(value).__name__}")


def to_flow_job(root: FlowNode[Any], connections: Connections) -> Any:
    """Returns the tree in the form that `FlowProducer.add` takes."""
    return _tree(root, root._options.get("jobId") or uuid4().hex, connections)


def queues_of(root: FlowNode[Any]) -> set[str]:
    """Returns the names of the queues that a tree has jobs in."""
    nodes = [root]
    for node in nodes:
        nodes += node._children
    return {node._declaration.queue_name for node in nodes}


def _tree(root: FlowNode[Any], root_id: str, connections: Connections) -> dict[str, Any]:
    tree: dict[str, Any] = {}
    pending = [(root, root_id, tree)]
    for node, job_id, entry in pending:
        declaration = node._declaration
        if declaration.connections is not connections:
            raise InvalidOptionError(f"The job {declaration.job_name!r} was declared by another create_jobs()")
        options = {**over_defaults(declaration.job_options, node._options), "jobId": job_id}
        entry.update(name=declaration.job_name, queueName=declaration.queue_name, opts=options, children=[])
        entry["data"] = Encoded(node._data)
        entry["prefix"] = connections.prefix
        family = family_of(declaration.queue_name, job_id)
        for position, child in enumerate(node._children):
            entry["children"].append(below := dict[str, Any]())
            pending.append((child, child_id(family, position, child._declaration.job_name), below))
    return tree


async def results_of_children(declaration: Declaration, parent: Any) -> list[Any]:
    """Returns the typed results of those children of `parent` that are jobs of `declaration`, in their order.

    The ids of children that another producer added tell nothing. All of those in the queue follow, ordered by id.
    """
    if not hasattr(parent, "getChildrenValues"):
        raise InvalidOptionError("results takes the parent's job, which is its handler's second argument")
    values = parent.getChildrenValues()  # In a plain def handler, the job's methods block.
    values = await values if inspect.isawaitable(values) else values
    base, name = f"{declaration.connections.prefix}:{declaration.queue_name}:", name_digest(declaration.job_name)
    declared, foreign = {}, {}
    for key, value in values.items():
        if not key.startswith(base):
            continue
        if not (found := CHILD_ID.fullmatch(key, len(base))):
            foreign[key] = value
        elif found["name"] == name:
            declared[found["family"], int(found["position"])] = value
    ordered = [*map(declared.get, sorted(declared)), *map(foreign.get, sorted(foreign))]
    return [declaration.typed_result(value) for value in ordered]
