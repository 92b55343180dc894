"""Writes the first try of an exactly-once script straight to the socket, for the calls that a producer makes most.

A call that succeeds makes no `Request`, and passes through one coroutine where `Transport.run` has three.
Anything but a plain success goes to `ExactlyOnce`, under the same receipt.
"""

import asyncio
import time
from collections.abc import Awaitable, Coroutine, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, TypeAlias

from oneunit_redis.client.batch import Send
from oneunit_redis.client.blocking import NO_SOCKET
from oneunit_redis.client.commands import Args
from oneunit_redis.client.connection import PipelinedConnection
from oneunit_redis.client.exactly_once import ExactlyOnce
from oneunit_redis.client.nodes import NodeConnections
from oneunit_redis.client.receipts import Receipt
from oneunit_redis.client.request import Packer, Request
from oneunit_redis.client.retrying import RetryingRequest
from oneunit_redis.client.script import Script
from oneunit_redis.runtime.background import sync_loop
from oneunit_redis.runtime.sync import is_sync, on_loop

FirstTry: TypeAlias = Coroutine[Any, Any, Any]
"""A call that has been written. It returns or raises what `Transport.run` would. Await it or close it."""


@dataclass(slots=True)
class PreparedScript:
    """An exactly-once script, with the parts of a transport that send it. `Transport.prepare` makes it."""

    script: Script
    by_loop: Mapping[asyncio.AbstractEventLoop, NodeConnections]
    packer: Packer
    exactly_once: ExactlyOnce
    send: Send

    def send_now(self, keys: Sequence[str], args: Args, value: bytes | None = None) -> FirstTry | None:
        """Writes a call, which a sync call does only when it awaits the reply.

        Give the last argument apart, as `value`, if later calls are likely to have the same `args`.
        Returns None if the call needs more than a write, such as a connection. Give it to `Transport.run` then.
        """
        started, sync, key, script = time.monotonic(), is_sync(), keys[0], self.script.with_receipt
        nodes = self.by_loop.get(sync_loop() if sync else asyncio.get_running_loop())
        if not (
            nodes
            and not nodes.resuming
            and script
            and (connection := nodes.ready(key))
            and script.sha in connection.scripts  # So `ExactlyOnce` has sent it here, after its checks of the server.
            and started < connection.replicas_stale_at
            and key not in self.exactly_once.receipts_denied
        ):
            return None
        receipt = Receipt(keys)
        start = "EVALSHA", script.sha, len(keys) + 1, *keys, receipt.key, *args
        if value is None:
            packed = self.packer.command((*start, receipt.sequence))
        else:
            packed, args = self.packer.repeated(start, value, receipt.sequence), (*args, value)
        if not sync:
            answering: Awaitable[Any] = connection.send(packed)
        elif connection.blocking:
            answering = connection.blocking.call(packed, True, 0, 0.0)
        else:
            receipt.release()
            return None
        return self._reply(answering, keys, args, receipt, nodes, connection, started)

    async def _reply(
        self,
        answering: Awaitable[Any],
        keys: Sequence[str],
        args: Args,
        receipt: Receipt,
        nodes: NodeConnections,
        connection: PipelinedConnection,
        started: float,
    ) -> Any:
        in_flight = self.exactly_once.in_flight
        in_flight.add(receipt)
        try:
            answer = await answering
        except BaseException:
            receipt.release()
            raise
        finally:
            in_flight.discard(receipt)
        replicas = connection.replicas
        if not (isinstance(answer, Exception) or replicas.must_wait or replicas.degraded):
            receipt.release()
            return answer
        send = self.send if answer is NO_SOCKET else partial(self._resume, answer, receipt, nodes, connection, started)
        return await self.exactly_once.run(send, self.script, keys, args, True, 0.0, receipt)

    async def _resume(
        self,
        answer: Any,
        receipt: Receipt,
        nodes: NodeConnections,
        connection: PipelinedConnection,
        started: float,
        request: Request,
    ) -> Any:
        """Does what `send` does, but takes `answer` as the outcome of the first try of the request under `receipt`."""
        if request.receipt is not receipt or request.connection:
            return await self.send(request)
        request.connection, request.nodes = connection, nodes
        if not isinstance(answer, Exception):
            return answer
        return await on_loop(RetryingRequest(request, self.packer, nodes, started).run(connection, answer))
