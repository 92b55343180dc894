"""The connections that one event loop holds to a cluster, and its map from slots to primaries."""

import asyncio
import itertools
import random
from collections.abc import Sequence
from typing import Any

import redis.exceptions
from redis.crc import REDIS_CLUSTER_HASH_SLOTS

from oneunit_redis.client.config import Address, ServerConfig
from oneunit_redis.client.connection import PipelinedConnection
from oneunit_redis.client.faults import not_a_cluster
from oneunit_redis.client.nodes import NodeConnections, slot_of
from oneunit_redis.client.protocol import pack
from oneunit_redis.client.replicas import ReplicaTracker
from oneunit_redis.log import Log

_ASK_TIMEOUTS = (0.1, 0.4, 1.6)
"""Seconds for each try to ask another primary. The first is short, as that primary may have died with the replica."""


class ClusterConnections(NodeConnections):
    """Has one shared connection for each primary. It routes by itself, as redis-py's routing cannot share a socket."""

    def __init__(self, config: ServerConfig, log: Log, tracker: ReplicaTracker) -> None:
        super().__init__(config, log, tracker)
        self.mapped = False
        """Whether the map of slots has been read at least once."""
        self._slots: list[Address | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        self._known = set(config.nodes)
        self._suspects: set[Address | None] = {None}

    def owner(self, key: Any) -> Address | None:
        """Returns the node that the map names for `key`, without refreshing the map."""
        return self._slots[slot_of(key)]

    def ready(self, key: Any) -> PipelinedConnection | None:
        connection = self._shared.get(self._slots[slot_of(key)])
        return connection if connection and connection.usable else None

    async def locate(self, key: Any) -> Address:
        if (address := self.owner(key)) is None or address in self._suspects:
            await self._single_flight("slots", self._refresh)
        if (address := self.owner(key)) is None:
            raise redis.exceptions.ConnectionError(f"no node of the cluster serves slot {slot_of(key)}")
        return address

    async def primaries(self) -> Sequence[Address | None]:
        await self._single_flight("slots", self._refresh)
        if not any(self._slots):
            raise redis.exceptions.ConnectionError("no node of the cluster serves any slot")
        return sorted({address for address in self._slots if address})

    def mark_suspect(self, address: Address | None) -> None:
        self._suspects.add(address)

    async def is_being_replaced(self, connection: PipelinedConnection) -> bool:
        # Only other primaries are asked. This one may be the last to hear, and its replica may be the one that hangs.
        others = list(set(self._slots) - {connection.address, None})
        if not others:
            return False
        random.shuffle(others)
        for timeout, other in zip(_ASK_TIMEOUTS, itertools.cycle(others)):
            if not isinstance(ranges := await self._ask_for_slots(other, timeout), Exception):
                self._learn(ranges, other)
                return connection.address not in self._slots
        raise redis.exceptions.ConnectionError("no other primary of the cluster says that this one is still a primary")

    def redirected(self, error: redis.exceptions.AskError, source: Address | None) -> Address:
        """Returns the node that a MOVED or ASK reply points to."""
        address = self._remap(error.host, error.port, source)
        if isinstance(error, redis.exceptions.MovedError):
            self._slots[error.slot_id] = address
        return address

    async def _refresh(self) -> None:
        """Reads the map from the first node that answers. Suspect nodes are asked last."""
        failure: Exception | None = None
        for node in sorted(self._known, key=lambda node: (node in self._suspects, random.random())):
            ranges = await self._ask_for_slots(node, self.config.options["socket_connect_timeout"])
            if not isinstance(ranges, Exception):
                return self._learn(ranges, node)
            if wrong_url := not_a_cluster(ranges, self.config):
                raise wrong_url
            self._suspects.add(node)
            failure = ranges
        raise failure if isinstance(failure, redis.exceptions.RedisError) else redis.exceptions.TimeoutError("no reply")

    async def _ask_for_slots(self, node: Address | None, timeout: float) -> Any:
        """Returns a node's reply to CLUSTER SLOTS, or the fault."""
        try:
            async with asyncio.timeout(timeout):
                return await (await self.shared(node)).send(pack(("CLUSTER", "SLOTS")))
        except (redis.exceptions.RedisError, TimeoutError) as error:
            return error

    def _learn(self, ranges: list[Any], source: Address | None) -> None:
        slots: list[Address | None] = [None] * REDIS_CLUSTER_HASH_SLOTS
        self._known = set(self.config.nodes)
        for first, last, *nodes in ranges:
            addresses = [self._remap(host, port, source) for host, port, *_ in nodes]
            slots[first : last + 1] = [addresses[0]] * (last + 1 - first)
            self._known.update(addresses)
        self._slots = slots
        self._suspects.clear()
        self.mapped = True

    def _remap(self, host: str | None, port: int, source: Address | None) -> Address:
        # A node that does not know its own name gives no host.
        address = (host or (source or self.config.nodes[0])[0], port)
        remap = self.config.options.get("address_remap")
        return remap(address) if remap else address
