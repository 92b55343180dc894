"""An exactly-once script is acknowledged only when the replicas have it."""

import asyncio
import itertools
import signal
import time
from contextlib import contextmanager

import pytest

from oneunit_redis import InvalidOptionError, OutcomeUnknownError, create_client
from oneunit_redis.client.replicas import unreplicated_writes
from oneunit_redis.client.replication import INFO_REPLIES
from oneunit_redis.client.request import Packer
from oneunit_redis.client.script import Script
from oneunit_redis.runtime.sync import run_sync
from tests.support.ports import HOST
from tests.support.proxy import FaultProxy
from tests.support.servers import Cluster, SentinelGroup
from tests.support.servers.single import REPLICATION
from tests.support.waiting import Recorder, eventually, wait_until

APPEND = Script("return redis.call('RPUSH', KEYS[1], ARGV[1])", exactly_once=True)
REPLICA_NOTICED_WITHIN = 0.1
"""Seconds for which a client goes on without a missing replica that has come back."""


def append(client, item="item"):
    """Appends to the list `log`, and returns the item's place in it."""
    return client._transport.run(APPEND, ["log"], [item])


def append_in_a_thread(client, item="item"):
    return asyncio.to_thread(run_sync, append(client, item))


both_forms = pytest.mark.parametrize("write", [append, append_in_a_thread])


def calls(server, command):
    return server.admin.info("commandstats").get(f"cmdstat_{command}", {}).get("calls", 0)


def is_waiting(server):
    return server.admin.info("clients")["blocked_clients"]


@contextmanager
def frozen(*servers):
    for server in servers:
        server.process.send_signal(signal.SIGSTOP)
    try:
        yield
    finally:
        for server in servers:
            server.process.send_signal(signal.SIGCONT)


@pytest.fixture
def primary(start_server):
    return start_server(*REPLICATION, "--appendonly", "yes", "--appendfsync", "always")


@pytest.fixture
def replica(start_server, primary):
    replica = start_server("--replicaof", HOST, primary.port)
    wait_until(replica.is_in_sync)
    return replica


@both_forms
async def test_a_write_waits_for_the_replica_and_delays_no_other_command(primary, replica, own, write):
    client = own(create_client(primary.url))
    await write(client)
    with frozen(replica):
        writing = asyncio.ensure_future(write(client))
        await eventually(lambda: is_waiting(primary))
        assert await client.llen("log") == 2
        assert not writing.done()
    assert await writing == replica.admin.llen("log") == 2


async def test_concurrent_writes_share_a_wait(primary, replica, own):
    client = own(create_client(primary.url))
    await append(client)
    assert await asyncio.gather(*(append(client) for _ in range(200))) == list(range(2, 202))
    assert replica.admin.llen("log") == 201
    assert 2 <= calls(primary, "wait") < 50


@both_forms
async def test_a_server_with_no_replica_gets_no_wait(server, own, write):
    client = own(create_client(server.url))
    for _ in range(100):
        await write(client)
    assert (calls(server, "wait"), calls(server, "getex")) == (0, 0)
    assert calls(server, "info") < 50


@both_forms
async def test_a_dead_replica_is_waited_for_once_and_again_when_it_is_back(primary, replica, own, write):
    client = own(create_client(primary.url, logger=(log := Recorder())))
    await write(client)
    with frozen(replica):
        await write(client)
        waits = calls(primary, "wait")
        for _ in range(5):
            await asyncio.sleep(0.05)
            await write(client)
        assert calls(primary, "wait") == waits
        assert (log.events("warning"), unreplicated_writes.pop(primary.url)) == (["redis.replica_missing"], 6)

    async def is_back():
        await write(client)
        return "redis.replica_back" in log.events()

    await eventually(is_back)
    assert await write(client) == replica.admin.llen("log")
    assert calls(primary, "wait") > waits


@contextmanager
def disconnected(replica, primary):
    """The primary lists no replica meanwhile, as in the moments before a failover."""
    with frozen(replica):
        primary.admin.client_kill_filter(_type="slave")  # redis-py 6.2 does not know "replica".
        yield


def time_passes_unused(client):
    """Waits until the client no longer relies on what it last heard of the replicas."""
    return asyncio.sleep(client._transport.connections().ready("log").replicas.fresh_for)


async def waits_of_a_later_write(primary, client, write):
    """Returns how many WAITs a write sends once the client's report of the replicas has grown old."""
    await time_passes_unused(client)
    before = calls(primary, "wait")
    await write(client)
    return calls(primary, "wait") - before


@both_forms
async def test_a_replica_that_came_back_and_went_between_two_writes_is_waited_for(primary, replica, own, write):
    client = own(create_client(primary.url))
    await append(client)
    with disconnected(replica, primary):
        await write(client)
    replica.catch_up_with(primary)
    with disconnected(replica, primary):
        assert await waits_of_a_later_write(primary, client, write) > 0
        assert await waits_of_a_later_write(primary, client, write) == 0


@both_forms
async def test_a_replica_that_was_syncing_at_one_write_and_gone_at_the_next_is_waited_for(primary, replica, own, write):
    client = own(create_client(primary.url))
    await append(client)
    replica.kill()
    await write(client)
    (replica.directory / "dump.rdb").unlink()  # With that file, the replica could go on from where it was.
    primary.admin.config_set("repl-diskless-sync", "yes")
    primary.admin.config_set("repl-diskless-sync-delay", 600)
    replica.start()
    await eventually(lambda: primary.admin.info("replication")["connected_slaves"])
    await time_passes_unused(client)
    await write(client)
    primary.admin.config_set("repl-diskless-sync-delay", 0)
    replica.catch_up_with(primary)
    with disconnected(replica, primary):
        assert await waits_of_a_later_write(primary, client, write) > 0


async def test_a_write_does_not_rely_on_a_report_that_grew_old_while_the_loop_was_blocked(server, own):
    client = own(create_client(server.url))
    await append(client)
    await time_passes_unused(client)
    server.admin.config_resetstat()
    first = asyncio.ensure_future(append(client))
    await asyncio.sleep(0)
    client._transport.connections().ready("log").flush()
    time.sleep(1.1)
    assert await asyncio.gather(first, append(client)) == [2, 3]
    assert calls(server, "info") == 2 * INFO_REPLIES


async def test_a_new_client_of_a_sentinel_group_waits_once_for_a_replica_that_has_just_gone(start_server, own):
    group = start_server(kind=SentinelGroup)
    primary, replica = group.servers
    with disconnected(replica, primary):
        await append(own(create_client(group.url, logger=(log := Recorder()))))
    assert (calls(primary, "wait"), log.events("warning")) == (1, ["redis.replica_missing"])


async def test_a_lone_server_that_once_sent_a_backup_gets_no_wait(primary, replica, own):
    replica.kill()  # To the primary, `redis-cli --rdb` is a replica that leaves.
    wait_until(lambda: not primary.admin.info("replication")["connected_slaves"])
    await append(own(create_client(primary.url, logger=(log := Recorder()))))
    assert (calls(primary, "wait"), log.events("warning")) == (0, [])


@pytest.mark.parametrize("forbidden", ["-wait", "-getex"])
@both_forms
async def test_a_host_that_forbids_the_wait_takes_writes_without_it(primary, replica, own, forbidden, write):
    primary.admin.execute_command("ACL", "SETUSER", "default", forbidden)
    client = own(create_client(primary.url, logger=(log := Recorder())))
    assert [await write(client) for _ in range(3)] == [1, 2, 3]
    assert (log.events().count("redis.replica_wait_refused"), log.events("warning")) == (1, [])


async def test_a_user_who_may_not_run_info_still_waits_for_the_replica(primary, replica, own):
    primary.admin.execute_command("ACL", "SETUSER", "app", "on", ">secret", "~*", "+@all", "-@dangerous")

    async def a_client_that_found_the_replica():  # On a busy machine, the replica can miss the brief probe.
        await append(client := own(create_client(primary.url, username="app", password="secret")))
        return client._transport.connections().ready(None).replicas.wanted and [client]

    (client,) = await eventually(a_client_that_found_the_replica)
    with frozen(replica):
        writing = asyncio.ensure_future(append(client))
        await eventually(lambda: is_waiting(primary))
    assert await writing == replica.admin.llen("log")


async def test_closing_lets_a_write_finish_its_wait(primary, replica):
    client = create_client(primary.url)
    assert await asyncio.gather(append(client), client.aclose()) == [1, None]


async def test_durability_off_does_not_wait(primary, replica, own):
    await append(own(create_client(f"{primary.url}?durability=off")))
    assert calls(primary, "wait") == 0


async def test_a_number_of_replicas_is_never_given_up(primary, replica, own):
    client = own(create_client(f"{primary.url}?durability=1", socket_timeout=1))
    with frozen(replica), pytest.raises(OutcomeUnknownError, match="only 0 of the 1 replicas") as caught:
        await append(client)
    assert await caught.value.retry() == replica.admin.llen("log") == 1


async def test_durability_on_disk_waits_for_it_or_writes_nothing(primary, server, own):
    with pytest.raises(InvalidOptionError, match="appendonly yes, so nothing was written"):
        await append(own(create_client(server.url, durability="disk")))
    assert server.admin.dbsize() == 0
    client = own(create_client(primary.url, durability="disk"))
    if "waitaof" in primary.admin.command():
        assert [await append(client), await append_in_a_thread(client)] == [1, 2]
        assert calls(primary, "waitaof") >= 3
    else:
        with pytest.raises(InvalidOptionError, match=r"needs Redis 7\.2"):
            await append(client)


@both_forms
async def test_a_write_that_waitaof_does_not_confirm_is_not_acknowledged(server, own, monkeypatch, write):
    def with_a_stand_in_for_waitaof(packer, args):  # Redis has WAITAOF only from 7.2.
        return encode(packer, ("EVAL", f"return {{{synced}, 0}}", 0) if args[0] == "WAITAOF" else args)

    encode, synced = Packer.command, 1
    monkeypatch.setattr(Packer, "command", with_a_stand_in_for_waitaof)
    client = own(create_client(server.url, durability="disk", socket_timeout=1))
    assert await write(client) == 1
    synced = 0
    with pytest.raises(OutcomeUnknownError, match="not reached the disk") as caught:
        await write(client)
    synced = 1
    assert await caught.value.retry() == server.admin.llen("log") == 2


@pytest.mark.parametrize("value", [0, True, "all", 1.5])
def test_a_wrong_durability_is_refused(value):
    with pytest.raises(InvalidOptionError, match="durability must be"):
        create_client("redis://unused.invalid", durability=value)


async def test_a_reply_from_a_primary_that_is_then_replaced_is_not_returned(primary, replica, own):
    with FaultProxy(primary.port) as address:
        client = own(create_client(address.url))
        await append(client, "first")
        replica.admin.replicaof("NO", "ONE")
        replica.admin.rpush("log", "another client's")
        writing = asyncio.ensure_future(append(client, "mine"))
        await eventually(lambda: is_waiting(primary))
        address.retarget(replica.port)
        primary.admin.replicaof(HOST, replica.port)
        assert await writing == 3
        assert replica.admin.lrange("log", 0, -1) == ["first", "another client's", "mine"]
        await client.aclose()


async def test_a_write_has_a_deadline_of_its_own_on_the_next_primary(primary, replica, own):
    with FaultProxy(primary.port) as address:
        client = own(create_client(f"{address.url}?durability=1", socket_timeout=1))
        await append(client)
        replica.admin.replicaof("NO", "ONE")
        writing = asyncio.ensure_future(append(client))
        await eventually(lambda: is_waiting(primary))
        address.retarget(replica.port)
        primary.kill()
        with pytest.raises(OutcomeUnknownError, match="only 0 of the 1 replicas"):
            await writing
        assert calls(replica, "wait") == 2  # The first wait outlasted the deadline that began on the old primary.
        await client.aclose()


async def test_a_new_primary_with_no_replica_does_not_confirm_the_old_ones_write(primary, replica, own):
    with FaultProxy(primary.port) as address:
        client = own(create_client(address.url))
        await append_in_a_thread(client, "first")
        replica.admin.replicaof("NO", "ONE")
        writing = asyncio.ensure_future(append_in_a_thread(client, "during"))
        await eventually(lambda: is_waiting(primary))
        address.retarget(replica.port)
        await append(client, "after")  # This loop's new connection learns that the primary has no replica.
        primary.admin.replicaof(HOST, replica.port)
        assert await writing == replica.admin.lpos("log", "during") + 1
        await client.aclose()


async def assert_nothing_is_lost_or_doubled(client, fail_over):
    """Writes from tasks and threads throughout a failover. Each write must be at the place that it was told."""
    places, items, stop = {}, map(str, itertools.count()), False

    async def keep_writing(write):
        while not stop:
            item = next(items)
            places[item] = await write(client, item)
            await asyncio.sleep(0.002)

    async def write_more():
        target = len(places) + 50
        await eventually(lambda: len(places) > target or writers.done(), 30)

    writers = asyncio.gather(*map(keep_writing, [append] * 4 + [append_in_a_thread] * 2))
    try:
        await write_more()
        survivor = await asyncio.to_thread(fail_over)
        await write_more()
    finally:
        stop = True
        await writers
    assert survivor.admin.lrange("log", 0, -1) == sorted(places, key=places.get)
    assert sorted(places.values()) == list(range(1, len(places) + 1))


@pytest.mark.parametrize("replicas", [1, 2])
async def test_sentinel_failovers_lose_and_double_nothing(start_server, own, replicas):
    group = start_server(kind=SentinelGroup, replicas=replicas)
    client = own(create_client(group.url, socket_timeout=30))
    await assert_nothing_is_lost_or_doubled(client, group.failover)
    await client.delete("log")
    await asyncio.sleep(REPLICA_NOTICED_WITHIN)
    await assert_nothing_is_lost_or_doubled(client, lambda: group.kill_primary(catch_up=False))


async def test_cluster_failovers_lose_and_double_nothing(start_server, own):
    cluster = start_server(kind=Cluster, replicas=1)
    client = own(create_client(cluster.url, socket_timeout=30))
    for fail_over in (
        lambda: cluster.failover("log"),
        lambda: cluster.failover("log", "TAKEOVER"),
        lambda: cluster.kill_owner("log", catch_up=False),
    ):
        await client.delete("log")
        await asyncio.sleep(REPLICA_NOTICED_WITHIN)
        await assert_nothing_is_lost_or_doubled(client, fail_over)


async def test_a_clusters_new_primary_is_expected_to_have_the_replicas_of_the_old_one(start_server, own):
    cluster, log = start_server(kind=Cluster, replicas=1), Recorder()
    client = own(create_client(cluster.url, socket_timeout=30, logger=log))
    await append(client)
    await asyncio.to_thread(cluster.kill_owner, "log")
    assert await append(client) == 2
    assert "redis.replica_missing" in log.events("warning")


async def promote_unnoticed(group):
    """Promotes the replica in a failover that Sentinel never sees end, so that the old primary stays in place."""
    old, new = group.servers
    for sentinel in group.sentinels:
        sentinel.admin.execute_command("SENTINEL", "SET", group.name, "failover-timeout", 60_000)
        sentinel.admin.execute_command("SENTINEL", "SET", group.name, "rename-command", "SLAVEOF", "ECHO")
    await eventually(
        lambda: (
            group._failed_over(old) or "failover_in" in group.sentinels[0].admin.sentinel_master(group.name)["flags"]
        )
    )
    new.admin.execute_command("ACL", "SETUSER", "default", "-info")
    new.admin.replicaof("NO", "ONE")
    await eventually(lambda: not old.admin.info("replication")["connected_slaves"])


async def test_a_primary_whose_replica_was_promoted_acknowledges_nothing(start_server, own):
    group = start_server(kind=SentinelGroup)
    used, fresh = (own(create_client(group.url, socket_timeout=1, socket_connect_timeout=30)) for _ in range(2))
    await append(used)
    await promote_unnoticed(group)
    for error in await asyncio.gather(append(used), append(fresh), return_exceptions=True):
        assert isinstance(error, OutcomeUnknownError)
        assert "being replaced" in str(error)


async def test_a_replica_that_caught_up_and_was_promoted_between_two_writes_loses_neither(start_server, own):
    group = start_server(kind=SentinelGroup)
    old, new = group.servers
    for sentinel in group.sentinels:
        sentinel.admin.sentinel_set(group.name, "down-after-milliseconds", 60_000)
    client = own(create_client(group.url, socket_timeout=3, socket_connect_timeout=30))
    await append(client)
    with frozen(new):
        await append(client)
    new.catch_up_with(old)
    await promote_unnoticed(group)
    await time_passes_unused(client)
    with pytest.raises(OutcomeUnknownError, match="being replaced"):
        await append(client)


async def test_wait_on_a_cluster_counts_the_clients_own_writes(start_server, own):
    cluster = start_server("--cluster-node-timeout", 15_000, kind=Cluster, replicas=1)
    client = own(create_client(cluster.url))
    await eventually(lambda: client.wait(1, 500))
    with frozen(cluster._replica_of(cluster.owner("key"))):
        await client.set("key", "value")
        assert await client.wait(1, 200) == 0


async def test_a_write_that_its_replica_lacks_is_not_acknowledged_while_no_sentinel_answers(start_server, own):
    group = start_server(kind=SentinelGroup)
    for sentinel in group.sentinels:
        sentinel.admin.sentinel_set(group.name, "down-after-milliseconds", 60_000)
    client = own(create_client(group.url))
    await append(client)
    with frozen(group.servers[1], *group.sentinels), pytest.raises(OutcomeUnknownError, match="no sentinel") as caught:
        await append(client)
    assert await caught.value.retry() == 2


async def test_a_write_that_its_replica_lacks_is_not_acknowledged_while_no_other_primary_answers(start_server, own):
    cluster = start_server("--cluster-node-timeout", 60_000, kind=Cluster, replicas=1)
    owner, client = cluster.owner("log"), own(create_client(cluster.url))
    await append(client)
    others = [node for node in cluster.nodes if node is not owner]
    with frozen(*others), pytest.raises(OutcomeUnknownError, match="no other primary") as caught:
        await append(client)
    assert await caught.value.retry() == 2


async def test_a_write_goes_on_when_its_replica_dies_with_one_other_primary(start_server, own):
    cluster = start_server("--cluster-node-timeout", 60_000, kind=Cluster, replicas=1)
    owner = cluster.owner("log")
    clients = [own(create_client(cluster.url, socket_timeout=30)) for _ in range(4)]
    await asyncio.gather(*map(append, clients))
    with frozen(cluster._replica_of(owner), next(node for node in cluster.primaries() if node is not owner)):
        assert sorted(await asyncio.gather(*map(append, clients))) == [5, 6, 7, 8]


async def test_a_write_goes_on_when_its_replica_dies_with_one_sentinel(start_server, own):
    group = start_server(kind=SentinelGroup)
    client = own(create_client(group.url, socket_timeout=30))
    await append(client)
    with frozen(group.servers[1], group.sentinels[-1]):
        assert await append(client) == 2
