"""What an `on_add` hook sees: one call that adds jobs, and those jobs before they are checked and encoded."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Literal, TypeAlias

from oneunit_redis import codec
from oneunit_redis.errors import InvalidOptionError


class NewJob:
    """A job that is about to be added. A hook may change its `name`, `data` and `opts` before it yields."""

    __slots__ = ("_data", "id", "name", "opts", "parent", "queue")

    def __init__(self, queue: str, name: Any, data: Any, opts: object, parent: "NewJob | None" = None) -> None:
        self.queue = queue
        """The name of the job's queue."""
        self.name: str = name
        self._data = data
        self.opts = _copied(opts)
        """A copy of the options that the caller gave, without the queue's defaults."""
        self.parent = parent
        """The job above this one, in a flow."""
        self.id: str | None = None
        """The job's id, which is set after the hook's `yield`."""

    def __repr__(self) -> str:
        return f"<NewJob {self.name!r} for {self.queue!r}>"

    @property
    def data(self) -> Any:
        """The caller's own object, not a copy. A contract's payload comes as JSON, and is decoded when read."""
        if type(self._data) is codec.Encoded:
            if self._data == b"null":  # It stays encoded, as None would be stored as {}.
                return None
            self._data = codec.loads(bytes(self._data))
        return self._data

    @data.setter
    def data(self, value: Any) -> None:
        self._data = value


@dataclass(frozen=True, slots=True)
class AddCall:
    """One call of `add` or `addBulk`, on a queue or on a flow producer."""

    operation: Literal["add", "addBulk", "addFlow", "addBulkFlows"]
    queue: str
    """The name of the queue. For flows, it is the queue of the first root."""
    jobs: Sequence[NewJob]
    """Every job of the call. In a flow, each parent comes before its children."""


AddHook: TypeAlias = Callable[[AddCall], AbstractContextManager[object]]


def _copied(opts: object) -> dict[str, Any]:
    if opts is None:
        return {}
    if not isinstance(opts, Mapping):
        raise InvalidOptionError(f"the job options must be a dict, not {type(opts).__name__}")
    return {key: dict(value) if type(value) is dict else value for key, value in opts.items() if value is not None}
