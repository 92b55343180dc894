"""Sends each command to the right server, once, within a deadline."""

import asyncio
import re
import time
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar
from urllib.parse import quote

from oneunit_redis.client import commands, faults
from oneunit_redis.client.batch import raise_first_error, scatter, transact
from oneunit_redis.client.blocking import NO_SOCKET
from oneunit_redis.client.cluster_nodes import ClusterConnections
from oneunit_redis.client.commands import Args
from oneunit_redis.client.config import Address, ServerConfig
from oneunit_redis.client.exactly_once import ExactlyOnce
from oneunit_redis.client.loops import PerLoopConnections
from oneunit_redis.client.nodes import NodeConnections
from oneunit_redis.client.prepared import PreparedScript
from oneunit_redis.client.request import Packer, Request
from oneunit_redis.client.retrying import RetryBudget, RetryingRequest
from oneunit_redis.client.script import Script
from oneunit_redis.log import Log
from oneunit_redis.runtime.background import sync_loop
from oneunit_redis.runtime.sync import is_sync, needs_loop, on_loop

_T = TypeVar("_T")
_CLOSE_GRACE = 1.0


class Transport:
    """Sends raw commands and returns raw replies, from any event loop, sync call or forked process.

    A call that surely did not run, or is safe to repeat, is retried until `socket_timeout` is nearly up, and then
    raises `UnavailableError`. Any other call that loses its reply raises `OutcomeUnknownError`, unless it is an
    exactly-once script. Command names must be in upper case, and one word.
    """

    def __init__(self, config: ServerConfig, log: Log) -> None:
        self.config = config
        self.log = log
        self.clustered = config.kind == "cluster"
        self._packer = Packer(config)
        self._loops = PerLoopConnections(config, log)
        self._by_loop = self._loops.by_loop
        self._exactly_once = ExactlyOnce(config, log, self._packer)
        self._keeps_receipts = config.kind != "memory"  # That server has no network before it, and no replica.

    async def call(self, *args: Any, decode: bool = True, idempotent: bool | None = None) -> Any:
        """Runs one command. A blocking one gets a connection to itself, and that much longer to reply."""
        return await self.execute(args, decode, idempotent)

    def execute(self, args: Args, decode: bool, idempotent: bool | None = None) -> Any:
        """Does what `call` does with one coroutine fewer, for the client's hot path. Await the result."""
        request = Request((args,), decode, idempotent)
        if args[0] in commands.SPECIAL:
            request.classify_blocking()
            if self.clustered and args[0] in ("WAIT", "WAITAOF"):
                return self._wait_on_primaries(request)
        return self._send(request)

    def run(
        self,
        script: Script,
        keys: Sequence[Any],
        args: Iterable[Any] = (),
        *,
        decode: bool = True,
        idempotent: bool = False,
        extra_timeout: float = 0.0,
    ) -> Any:
        """Runs a script. Await the result. `extra_timeout` is more seconds for a script that is known to be long."""
        if script.with_receipt and self._keeps_receipts:
            return self._exactly_once.run(self._send, script, keys, tuple(args), decode, extra_timeout)
        idempotent = idempotent or script.idempotent
        return self._send(Request.for_script(script, keys, args, decode, idempotent, extra_timeout))

    def prepare(self, script: Script) -> PreparedScript:
        """Returns a way to call an exactly-once script with less delay than `run` has."""
        return PreparedScript(script, self._by_loop, self._packer, self._exactly_once, self._send)

    def send_nowait(self, script: Script, keys: Sequence[str], args: Sequence[Any], reply: asyncio.Future[Any]) -> bool:
        """Writes a script call at once. Returns False if that needs a connection or the script's source first.

        `reply` gets the reply as bytes, or any fault as a value, with no retry. This is for a hot loop whose script is
        safe to send again, through `run`, after any fault.
        """
        nodes = self._by_loop.get(reply.get_loop())
        connection = nodes and nodes.ready(keys[0])
        if not (connection and script.sha in connection.scripts):
            return False
        start = "EVALSHA", script.sha, len(keys), *keys
        if len(args) == 1 and type(args[0]) is bytes:
            connection.send(self._packer.repeated(start, args[0]), False, 0, 0.0, reply)
        else:
            connection.send(self._packer.command((*start, *args)), False, 0, 0.0, reply)
        connection.flush()
        return True

    async def batch(
        self,
        batch: Sequence[Args],
        *,
        transaction: bool = False,
        decode: bool = True,
        extra_timeout: float = 0.0,
        ordinary: bool = False,
    ) -> list[Any]:
        """Runs commands in one round trip to each node. A failed command's error stands in its reply's place.

        If a transaction is refused as a whole, every command has an error.
        With `ordinary`, the caller vouches that no command blocks or changes its connection, which spares the check.
        """
        if not batch:
            return []
        request = Request(batch, decode, extra_timeout=extra_timeout, replies=len(batch))
        if not ordinary and any(args[0] in commands.SPECIAL for args in batch):
            request.classify_blocking(may_block=not transaction)
        if transaction:
            replies = await transact(self._send, request)
        else:
            replies = await (self._scatter(request) if self.clustered else self._send(request))
        return [
            faults.translate_error(reply, self.config) if isinstance(reply, Exception) else reply for reply in replies
        ]

    async def on_primaries(self, *args: Any, once: bool = False) -> list[Any]:
        """Runs a harmless command on every primary, and returns the replies. With `once`, the first fault is final."""
        nodes = await self._primaries(once)
        return [await self._send(Request((args,), True, True, node=node, once=once)) for node in nodes]

    async def scan(self, prefix: str, suffix: str = "", *, kind: str | None = None) -> AsyncIterator[list[bytes]]:
        """Yields pages of the keys that start and end with the given literal text. A key may come twice."""
        pattern = "*".join(re.sub(r"([\\*?\[\]])", r"\\\1", part) for part in (prefix, suffix))
        filters = ("MATCH", pattern, "COUNT", 1000, *(("TYPE", kind) if kind else ()))
        for node in await self._primaries():
            cursor = None
            while cursor != b"0":
                cursor, keys = await self._send(Request((("SCAN", cursor or 0, *filters),), False, node=node))
                if keys:
                    yield keys

    @needs_loop
    async def with_retries(self, attempt: Callable[[], Awaitable[_T]], *, once: bool = False) -> _T:
        """Gives work on redis-py's own connections the retries and the errors that a command has."""
        return await RetryBudget(self.connections(), time.monotonic()).repeat(attempt, once=once)

    def for_blocking_reads(self, name: str) -> "Transport":
        """Returns a transport for a long-running reader, whose connection is named `name`. The caller closes it."""
        printable = quote(name, safe="".join(map(chr, range(33, 127))))
        # A blocking read gets its block time on top of this timeout, so a shorter one is enough.
        options = self.config.options | {"socket_timeout": min(self.config.options["socket_timeout"], 2.0)}
        return Transport(replace(self.config, options=options, reader_name=printable), self.log)

    async def claim_connection(self, key: str) -> None:
        """Opens the connection that blocking reads of `key` will use, so that it is listed from the start."""
        await self._send(Request((("EXISTS", key),), False, exclusive=True))

    def connections(self) -> NodeConnections:
        """Returns the running loop's connections."""
        return self._loops.current()

    @needs_loop
    async def close(self, *, final: bool = False) -> None:
        """Closes every connection, after a second at most for the calls in flight.

        Unless `final`, a later call connects again.
        """
        deadline = time.monotonic() + _CLOSE_GRACE
        try:
            # A write may still need a connection after its reply, to wait for the replicas.
            while self._exactly_once.in_flight and time.monotonic() < deadline:  # noqa: ASYNC110 (other threads write)
                await asyncio.sleep(0.005)
        finally:
            await self._loops.close(final, deadline - time.monotonic())

    def reopen(self) -> None:
        """Lets calls connect again after `close(final=True)`."""
        self._loops.reopen()

    async def _send(self, request: Request) -> Any:
        """Returns a request's reply. The first try on an open connection is made here, and others in the slow path."""
        started, sync = time.monotonic(), is_sync()
        nodes = self._by_loop.get(sync_loop() if sync else asyncio.get_running_loop())
        if (
            nodes is None
            or request.exclusive
            or request.node
            or (nodes.resuming and request.keeps_order())
            or (connection := nodes.ready(request.key() if self.clustered else None)) is None
        ):
            return await on_loop(self._send_slowly(request, started))
        if not sync:
            reply = await request.send(self._packer.request(request, connection), connection, nodes)
        elif request.blocks or not connection.blocking or (request.receipt and started >= connection.replicas_stale_at):
            return await on_loop(self._send(request))
        else:
            request.connection, request.nodes = connection, nodes
            packed, check = self._packer.request(request, connection), not request.safe_to_repeat()
            reply = await connection.blocking.call(
                packed, request.decode, request.replies, request.extra_timeout, check
            )
            if reply is NO_SOCKET:
                return await on_loop(self._send(request))
        if isinstance(reply, Exception) or (request.replies and request.fault(reply)):
            return await on_loop(RetryingRequest(request, self._packer, nodes, started).run(connection, reply))
        return reply

    async def _send_slowly(self, request: Request, started: float) -> Any:
        nodes = self.connections()
        if request.keeps_order():
            await nodes.wait_for_turn()
        return await RetryingRequest(request, self._packer, nodes, started).run()

    @needs_loop
    async def _scatter(self, request: Request) -> list[Any]:
        nodes = self.connections()
        assert isinstance(nodes, ClusterConnections)
        self._packer.batch(request.commands)  # A bad argument must stop the batch before any node has its part.
        if not nodes.mapped:
            await self._primaries()
        return await scatter(self._send, request, nodes)

    @needs_loop
    async def _wait_on_primaries(self, request: Request) -> Any:
        """Runs WAIT or WAITAOF on each connection that carries our writes, and returns the lowest counts."""
        # Before Redis 7.2, any command brings a connection's offset up to date. PING so covers redis-py's sockets too.
        batch = replace(request, commands=[("PING",), *request.commands], replies=2)
        sending = (self._send(replace(batch, node=node)) for node in await self._primaries())
        parts = raise_first_error(await asyncio.gather(*sending, return_exceptions=True))
        counts = raise_first_error([count for _, count in parts])
        return [min(column) for column in zip(*counts, strict=True)] if isinstance(counts[0], list) else min(counts)

    @needs_loop
    async def _primaries(self, once: bool = False) -> Sequence[Address | None]:
        budget = RetryBudget(self.connections(), time.monotonic())

        async def ask() -> Sequence[Address | None]:
            async with budget.limit():
                return await budget.nodes.primaries()

        return await budget.repeat(ask, once=once)
