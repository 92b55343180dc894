"""The connections that one event loop holds to a server."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import redis.exceptions
from redis.asyncio import ConnectionPool
from redis.asyncio.client import PubSub
from redis.crc import key_slot

from oneunit_redis.client.config import Address, ServerConfig
from oneunit_redis.client.connection import PipelinedConnection
from oneunit_redis.client.protocol import pack
from oneunit_redis.client.redis_compat import connect
from oneunit_redis.client.replicas import ReplicaTracker
from oneunit_redis.errors import ClosedError, UnavailableError
from oneunit_redis.log import Log
from oneunit_redis.redaction import redact_error
from oneunit_redis.runtime.backoff import honouring_cancellation

_MAX_SPARE = 8
_LOG_EVERY = 10.0


@dataclass
class _SharedAttempt:
    done: asyncio.Event = field(default_factory=asyncio.Event)
    succeeded: bool = False
    error: Exception | None = None


class NodeConnections:
    """The connections to a single server: one that is shared, and one more for each blocking call in progress.

    Subclasses add Sentinel and Cluster. An address names a node of a cluster, and is None everywhere else.
    """

    def __init__(self, config: ServerConfig, log: Log, tracker: ReplicaTracker) -> None:
        self.config = config
        self.on_close: list[Callable[[], Awaitable[object]]] = []
        self.subscribers: WeakSet[PubSub] = WeakSet()
        self.closed = False
        """Whether closing has begun."""
        self.finished = False
        """Whether closing is over."""
        self.final = False
        """Whether no other connections will follow these."""
        self.resuming = 0
        """Above 0 while calls that have waited for a connection are about to resume, and a new one would pass them."""
        self._log = log
        self._tracker = tracker
        self._open_connections: set[PipelinedConnection] = set()
        self._shared: dict[Address | None, PipelinedConnection] = {}
        self._spare: defaultdict[Address | None, list[PipelinedConnection]] = defaultdict(list)
        self._pools: dict[Address | None, ConnectionPool] = {}
        self._attempts: dict[object, _SharedAttempt] = {}
        self._quiet_until = 0.0
        config.on_new_login(self._log_in_again)

    def check_open(self) -> None:
        """Raises if these connections are closed, so that a call which the close overtook does not connect again."""
        if self.closed:
            raise (ClosedError if self.final else UnavailableError)("The connection was closed during the call")

    def ready(self, key: Any) -> PipelinedConnection | None:
        """Returns the shared connection for `key`, if it is open. Any thread may call this."""
        connection = self._shared.get(None)
        return connection if connection and connection.usable else None

    async def wait_for_turn(self) -> None:
        """Lets the calls that have waited for a connection be written before the caller's."""
        if self.resuming:
            self.resuming += 1
            try:
                await asyncio.sleep(0)
            finally:
                self.resuming -= 1

    async def locate(self, key: Any) -> Address | None:
        """Returns the address of the primary that serves `key`."""
        return None

    async def primaries(self) -> Sequence[Address | None]:
        """Returns the address of every primary."""
        return [None]

    def mark_suspect(self, address: Address | None) -> None:
        """Records that `address` failed, or is no longer the right server."""

    async def is_being_replaced(self, connection: PipelinedConnection) -> bool:
        """Returns whether a failover is taking, or has taken, the role of primary from `connection`'s server.

        Raises `ConnectionError` if nobody answers. That is how it looks to be cut off together with an old primary.
        """
        return False

    async def shared(self, address: Address | None) -> PipelinedConnection:
        """Returns the connection that all callers share, and opens it if need be."""

        async def connect() -> None:
            self._shared[address] = await self._connect(address)

        if not ((connection := self._shared.get(address)) and connection.usable):
            await self._single_flight(address, connect)
        return self._shared[address]

    async def exclusive(self, address: Address | None) -> PipelinedConnection:
        """Returns a connection for one caller, who then gives it to `release` or aborts it."""
        spare = self._spare[address]
        while spare:
            if (connection := spare.pop()).usable:
                return connection
        connection = await self._connect(address)
        if name := self.config.reader_name:
            # Readers are counted by name, so a connection to a node that no longer has the reader's slot must go.
            for stale in (stale for spares in self._spare.values() for stale in spares):
                stale.abort()
            connection.send(pack(("CLIENT", "SETNAME", name)))  # The reply is ignored, as some hosts forbid CLIENT.
        return connection

    def release(self, connection: PipelinedConnection) -> None:
        """Keeps an exclusive connection for a later caller."""
        if len(self._spare[connection.address]) < _MAX_SPARE:
            self._spare[connection.address].append(connection)
        else:
            connection.abort()

    def pool(self, address: Address | None = None) -> ConnectionPool:
        """Returns the redis-py pool whose connections lead to `address`."""
        if address not in self._pools:
            self._pools[address] = self.config.pool(address)
        return self._pools[address]

    def retire(self) -> None:
        """Makes the next call connect afresh, and lets the calls in flight finish."""
        for connection in list(self._open_connections):
            connection.retire()

    async def close(self, grace: float) -> None:
        """Closes everything. Calls in flight have `grace` seconds to get their replies."""
        self.closed = True
        self.retire()
        connections = self._open_connections
        try:
            if connections and grace > 0:
                await asyncio.wait([each.closed for each in connections], timeout=grace)
        finally:
            for connection in connections:
                connection.abort()
        if connections:
            await asyncio.wait([each.closed for each in connections])
        for close in [*(each.aclose for each in self._redis_py_objects()), *self.on_close]:
            with suppress(redis.exceptions.RedisError, OSError):
                await close()
        self.finished = True

    def _redis_py_objects(self) -> list[Any]:
        """Returns the objects of redis-py's that hold sockets of their own."""
        return [*self.subscribers, *self._pools.values()]

    def _data_connections(self) -> list[PipelinedConnection]:
        return list(self._open_connections)

    def _log_in_again(self, login: tuple[str, ...]) -> None:
        """Sends rotated credentials on every open connection, and retires one that refuses them."""

        def log_in(connection: PipelinedConnection) -> None:
            reply = connection.send(pack(("AUTH", *login)))
            reply.add_done_callback(lambda _: connection.retire() if isinstance(reply.result(), Exception) else None)
            if connection.blocking:
                connection.blocking.reset()

        for connection in self._data_connections():
            log_in(connection)

    async def _connect(self, address: Address | None) -> PipelinedConnection:
        """Opens a connection within `socket_connect_timeout`, and logs how that went."""
        where = {"address": "{}:{}".format(*address)} if address else {}
        (self._log.debug if self._quiet_until else self._log.info)("redis.connect", **where)
        try:
            async with asyncio.timeout(self.config.options["socket_connect_timeout"]):
                connection = await self._open(self.pool(address), address)
        except TimeoutError:
            failure: Exception = redis.exceptions.TimeoutError("timed out connecting")
        except redis.exceptions.RedisError as error:
            failure = redact_error(error, *self.config.secrets())
        else:
            self._quiet_until = 0.0
            self._log.info("redis.ready", **where)
            return connection
        self.check_open()
        if time.monotonic() >= self._quiet_until:
            self._quiet_until = time.monotonic() + _LOG_EVERY
            self._log.error("redis.error", error=str(failure), **where)
        raise failure

    async def _open(self, pool: ConnectionPool, address: Address | None) -> PipelinedConnection:
        """Has redis-py connect and log in, and takes over the socket."""
        self.check_open()
        theirs = pool.make_connection()
        theirs.socket_timeout = None
        try:
            with honouring_cancellation():
                await connect(theirs)
            self.check_open()
        except BaseException:
            await theirs.disconnect(nowait=True)
            raise
        connection = PipelinedConnection(theirs, address, self.config.options, self._tracker)
        self._open_connections.add(connection)
        connection.closed.add_done_callback(lambda _: self._forget(connection))
        return connection

    def _forget(self, connection: PipelinedConnection) -> None:
        self._open_connections.discard(connection)
        if fault := connection.closed.result():
            self.mark_suspect(connection.address)
            self._log.warning("redis.reconnecting", error=fault)
        else:
            self._log.info("redis.close")

    async def _single_flight(self, name: object, work: Callable[[], Awaitable[None]]) -> None:
        """Runs `work` once for all concurrent callers, who resume in order.

        The first caller does the work itself, so that no task outlives the callers.
        """
        while attempt := self._attempts.get(name):
            await attempt.done.wait()
            if attempt.error:
                raise redact_error(attempt.error)
            if attempt.succeeded:  # Otherwise its caller was cancelled, and another takes over.
                return
        attempt = self._attempts[name] = _SharedAttempt()
        try:
            await work()
            attempt.succeeded = True
        except Exception as error:
            attempt.error = error
            raise
        finally:
            del self._attempts[name]
            attempt.done.set()
        self.resuming += 1
        asyncio.get_running_loop().call_soon(self._on_resumed)  # The loop runs this right after it resumes the others.

    def _on_resumed(self) -> None:
        self.resuming -= 1


def slot_of(key: Any) -> int:
    """Returns the cluster slot of a key. A call with no key goes to slot 0."""
    if not isinstance(key, bytes | bytearray | memoryview):
        key = str("" if key is None else key).encode(errors="replace")
    return key_slot(bytes(key))
