"""One or more commands on their way to a server, and their encoding."""

import asyncio
import time
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from oneunit_redis.client import commands, faults
from oneunit_redis.client.commands import Args
from oneunit_redis.client.config import Address, ServerConfig
from oneunit_redis.client.connection import PipelinedConnection
from oneunit_redis.client.nodes import NodeConnections
from oneunit_redis.client.protocol import pack
from oneunit_redis.client.receipts import Receipt
from oneunit_redis.client.redis_compat import Encoder
from oneunit_redis.client.script import Script
from oneunit_redis.redaction import redact_error
from oneunit_redis.runtime.cache import BoundedCache

_ASKING = pack(("ASKING",))
_EMPTY_ARGUMENT = b"$0\r\n\r\n"


@dataclass(slots=True)
class Request:
    """A command, or a batch of commands for one server, and how to send it."""

    commands: Sequence[Args]
    decode: bool
    idempotent: bool | None = None
    """Whether it may be sent again after a lost reply. None leaves that to the table of commands."""
    script: Script | None = None
    extra_timeout: float = 0.0
    """How much longer than usual the server may stay silent."""
    replies: int = 0
    """The length of a batch, whose reply is a list. It is 0 for a lone command."""
    exclusive: bool = False
    """Whether it needs a connection to itself."""
    blocks: bool = False
    """Whether it holds up the shared connection, as WAIT does."""
    node: Address | None = None
    """The cluster node to send it to, in place of its key's."""
    once: bool = False
    """Whether its first fault is final."""
    receipt: Receipt | None = None
    """Set for an exactly-once script. The fields below are kept only for those."""
    may_have_run: bool = False
    connection: PipelinedConnection | None = None
    """The shared connection to the server that it was last sent to."""
    nodes: NodeConnections | None = None
    """The connections that `connection` is one of."""

    @classmethod
    def for_script(
        cls, script: Script, keys: Sequence[Any], args: Iterable[Any], decode: bool, idempotent: bool, extra: float
    ) -> "Request":
        """Returns the request that calls a script, with `extra` as its `extra_timeout`."""
        return cls((("EVALSHA", script.sha, len(keys), *keys, *args),), decode, idempotent, script, extra)

    def name(self) -> str:
        """Returns what to call the request in an error."""
        return "The pipeline" if self.replies else "The script" if self.script else str(self.commands[0][0])

    def key(self) -> Any:
        """Returns the key that decides the cluster node."""
        return commands.key_of(self.commands[self.commands[0][0] == "MULTI"])

    def keeps_order(self) -> bool:
        """Returns whether this is an exactly-once script, such as an add, which must not pass an earlier one."""
        return bool(self.receipt or (self.script and self.script.with_receipt))

    def safe_to_repeat(self) -> bool:
        """Returns whether a second run would leave the same data and give the same reply."""
        return commands.idempotent_batch(self.commands) if self.idempotent is None else self.idempotent

    def spoils_connection(self) -> bool:
        """Returns whether the connection is unfit for other callers afterwards."""
        return any(args[0] in commands.DISPOSABLE for args in self.commands)

    def classify_blocking(self, *, may_block: bool = True) -> None:
        """Marks a request that blocks or changes its connection, so that it does not disturb other callers."""
        for args in self.commands:
            commands.refuse_stateful(args)
            if may_block and (block := commands.blocks_for(args)):
                self.extra_timeout += block
                if args[0].startswith("WAIT"):  # WAIT counts its own connection's writes, so it stays with them.
                    self.blocks = True
                else:
                    self.exclusive = True
        self.exclusive |= self.spoils_connection()

    def send(
        self, packed: bytes, connection: PipelinedConnection, nodes: NodeConnections, asking: bool = False
    ) -> asyncio.Future[Any]:
        """Queues the request's bytes, and returns the future of its reply. `asking` follows a cluster's ASK."""
        if self.receipt:
            self.connection, self.nodes = connection, nodes
            if time.monotonic() >= connection.replicas_stale_at:
                connection.refresh_replicas()
        if asking:
            connection.send(_ASKING)
        return connection.send(packed, self.decode, self.replies, self.extra_timeout, None, self.blocks)

    def fault(self, reply: Any) -> Exception | None:
        """Returns the error that concerns the request as a whole. For a batch, that is one which a resend may cure."""
        if isinstance(reply, Exception):
            return reply
        if not self.replies or not (errors := [each for each in reply if isinstance(each, Exception)]):
            return None
        if self.commands[0][0] == "MULTI" and not isinstance(reply[0], Exception):
            curable = (each for each in errors if faults.is_transient(each) or faults.is_redirect(each))
            return next(curable, None) if isinstance(reply[-1], Exception) else None
        no_write_ran = all(
            commands.is_read(args)
            or args[0] in ("SCRIPT", "MULTI")
            or (isinstance(each, Exception) and faults.is_transient(each))
            for args, each in zip(self.commands, reply, strict=True)
        )
        return next(filter(faults.is_transient, errors), None) if no_write_ran or self.safe_to_repeat() else None


class Packer:
    """Encodes requests in a client's encoding."""

    def __init__(self, config: ServerConfig) -> None:
        options = config.options
        self._encoder = Encoder(options.get("encoding", "utf-8"), options.get("encoding_errors", "strict"), True)
        self._utf8 = self._encoder.encoding == "utf-8"
        self._heads: BoundedCache[Args, bytes] = BoundedCache(1000)

    def request(self, request: Request, connection: PipelinedConnection) -> bytes:
        """Encodes a request. A script's first call on a connection carries its source."""
        if request.replies:
            return self.batch(request.commands)
        args = request.commands[0]
        if request.script and request.script.sha not in connection.scripts:
            packed = self.command(("EVAL", request.script.source, *args[2:]))
            connection.scripts.add(request.script.sha)
            return packed
        return self.command(args)

    def repeated(self, start: Args, value: bytes, sequence: int = 0) -> bytes:
        """Encodes the command `(*start, value)`, where `start` is encoded once for all the commands that have it.

        A receipt's `sequence`, which has 16 digits, is one more argument. One `start` must always or never have it.
        """
        if not (head := self._heads.get(start)):
            rest = (b"", b"") if sequence else (b"",)
            head = self._heads[start] = self.command((*start, *rest))[: -len(_EMPTY_ARGUMENT) * len(rest)]
        if sequence:
            return b"%b$%d\r\n%b\r\n$16\r\n%d\r\n" % (head, len(value), value, sequence)
        return b"%b$%d\r\n%b\r\n" % (head, len(value), value)

    def batch(self, batch: Iterable[Args]) -> bytes:
        """Encodes several commands."""
        return b"".join(map(self.command, batch))

    def command(self, args: Args) -> bytes:
        """Encodes one command. An error does not quote its arguments."""
        if self._utf8:
            try:
                return pack(args)
            except (TypeError, UnicodeError):
                pass  # redis-py's encoder takes a few more types, and names the ones that it refuses.
        try:
            return pack(tuple(bytes(self._encoder.encode(arg)) for arg in args))
        except UnicodeError as error:
            safe = redact_error(error)
        raise safe
