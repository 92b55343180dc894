"""Lost replies, outages, lost locks and failovers."""

import asyncio
import time
from collections import Counter
from types import SimpleNamespace

import pytest
import redis.asyncio

from oneunit_redis import ServerFullError
from oneunit_redis.queues import finish_and_claim
from oneunit_redis.queues.scripts import script
from oneunit_redis.queues.worker import rejected_outcomes
from oneunit_redis.queues.worker.locks import renew
from oneunit_redis.queues.worker.stalled import StalledChecker
from tests.queues.worker.rig import SHORT_LOCKS, Gate, Rig, echo, stays
from tests.support.servers import Cluster, SentinelGroup
from tests.support.waiting import eventually


@pytest.mark.parametrize("ending", ["kept", "removed", "retried", "failed"])
async def test_a_lost_reply_to_a_step_that_finished_and_claimed_loses_and_repeats_nothing(rig, raw, proxy, ending):
    ran, dropped = [], []

    async def processor(job):
        ran.append(job.data)
        if ran == [0]:
            dropped.append(proxy.drop_reply(containing=b"this reply is lost"))
            if ending in ("retried", "failed"):
                raise ValueError("this reply is lost")
            return "this reply is lost"
        return None

    await rig.fill(3, attempts=2 if ending == "retried" else 1, backoff=0, removeOnComplete=ending == "removed")
    worker = rig.worker(processor, proxy.url, dead_letter=True)
    await eventually(lambda: len(rig.heard["completed"]) == (2 if ending == "failed" else 3))
    await eventually(lambda: worker.active_count == 0)
    assert dropped[0].is_set()
    assert ran == ([0, 1, 2, 0] if ending == "retried" else [0, 1, 2])
    assert len(rig.heard["failed"]) == (ending in ("retried", "failed"))
    assert await raw.llen("bull:q_dlq:wait") == (ending == "failed")
    assert not rig.heard["error"] and not await raw.keys("*:lock")


async def test_a_lost_reply_to_a_claim_of_several_jobs_runs_each_once(rig, proxy):
    worker = rig.worker(gate := Gate(), proxy.url, concurrency=8)
    await rig.told("drained")
    dropped = proxy.drop_reply(containing=worker.id.encode())
    await rig.fill(10)
    await gate.holds(8)
    await rig.until(active=8, timeout=0)
    gate.open()
    await rig.until(completed=10)
    assert dropped.is_set() and sorted(gate.started) == list(range(10))


@pytest.mark.parametrize("ends_meanwhile", [True, False])
async def test_a_job_runs_once_through_an_outage_longer_than_its_lock(rig, raw, proxy, ends_meanwhile):
    await rig.fill(3)
    rig.worker(gate := Gate(), proxy.url, concurrency=3, **SHORT_LOCKS)
    await gate.holds(3)
    await asyncio.sleep(0.15)
    proxy.refuse()
    if ends_meanwhile:
        gate.open()

    async def lapsed():
        return not await raw.keys("*:lock")

    await eventually(lapsed)
    proxy.restore()
    if not ends_meanwhile:
        await eventually(lambda: raw.exists("bull:q:3:lock"))
        await asyncio.sleep(0.3)
        gate.open()
    await rig.told("completed", 3)
    assert gate.started == [0, 1, 2] and not rig.heard["stalled"] and "job.lock_lost" not in rig.log.events()


async def test_a_lost_reply_to_a_renewal_is_no_error(rig, proxy):
    await rig.add()
    rig.worker(gate := Gate(), proxy.url, **SHORT_LOCKS)
    await gate.holds()
    await asyncio.sleep(0.25)
    dropped = proxy.drop_reply(containing=script("renew").sha.encode())
    await eventually(dropped.is_set)
    await stays(lambda: not rig.log.events("error"), 0.1)
    gate.open()


async def test_a_result_is_dropped_and_reported_if_another_worker_has_had_the_job(rig, proxy):
    job = await rig.add("theirs")
    rig.worker(gate := Gate(), proxy.url, **SHORT_LOCKS)
    await gate.holds()
    proxy.refuse()
    gate.open()
    rig.worker(echo, **SHORT_LOCKS)
    await rig.told("completed")
    proxy.restore()
    await eventually(lambda: "job.lock_lost" in rig.log.events("error"))
    assert (await rig.stored(job)).returnvalue == "theirs" and len(rig.heard["completed"]) == 1


async def test_a_lost_lock_aborts_the_signal_and_the_next_attempt_keeps_its_own(rig, raw):
    signals, gate = [], Gate()

    async def processor(job, token, signal):
        signals.append(signal)
        await gate(job)

    await rig.add()
    rig.worker(processor, concurrency=2, lock_duration=1.2, stalled_interval=0.02)
    await gate.holds()
    await raw.delete("bull:q:1:lock")
    await gate.holds(2)
    assert await rig.told("lockRenewalFailed") == [(["1"],)]
    assert [signal.aborted for signal in signals] == [True, False]
    gate.open()
    await rig.until(completed=1)


async def test_a_handler_that_blocks_the_loop_keeps_its_lock_and_those_of_unread_claims(rig, server, proxy):
    ran = []

    async def processor(job):
        ran.append(job.data)
        if job.data == 0:
            proxy.delay, worker.concurrency = 0.05, 3
            await asyncio.sleep(0.02)  # The claims are on their way.
            time.sleep(1.8)
            return sorted(server.admin.keys("*:lock"))
        return None

    await rig.fill(3)
    worker = rig.worker(processor, proxy.url, lock_duration=1.2, stalled_interval=0.1)
    results = {job.data: result for job, result in await rig.told("completed", 3)}
    assert results[0] == [f"bull:q:{n}:lock" for n in (1, 2, 3)]
    assert ran == [0, 1, 2]


@pytest.mark.parametrize("checked_lately", [False, True])
async def test_an_orphan_is_recovered_at_start(rig, raw, checked_lately):
    if checked_lately:  # As the worker that died will have.
        await rig.queue.backend.moveStalledJobsToWait(1, 30_000)
    await rig.add()
    await raw.lmove("bull:q:wait", "bull:q:active")
    rig.worker(echo)
    await rig.told("completed")
    assert rig.heard["stalled"] == [("1",)]


async def test_a_worker_started_with_redis_down_logs_and_starts_when_redis_does(rig, proxy, no_polling):
    proxy.refuse()
    await rig.add()
    worker = rig.worker(echo, f"{proxy.url}?socket_timeout=0.3")
    await rig.told("error")
    assert worker.alive and "worker.error" in rig.log.events("error") and not rig.heard["ready"]
    proxy.restore()
    await rig.told("completed")
    await rig.told("ready")


async def test_a_worker_resumes_promptly_after_a_restart(start_server, own, no_polling):
    server = start_server()
    rig = Rig(server.url, own)
    rig.worker(echo)
    await rig.told("drained")
    server.kill()
    await asyncio.sleep(0.5)
    await asyncio.to_thread(server.start)
    await rig.add()
    await rig.told("completed")


async def test_a_result_sent_into_a_half_open_socket_is_stored_once(rig, proxy):
    await rig.fill(2)
    rig.worker(gate := Gate(), f"{proxy.url}?socket_timeout=0.5")
    await gate.holds()
    proxy.go_half_open()
    gate.open()
    await rig.told("completed", 2)
    assert gate.started == [0, 1]


@pytest.mark.parametrize("fault", [None, "forgotten script", "lost reply", "closed socket"])
async def test_a_step_is_written_at_once_and_sent_again_only_after_a_fault(rig, server, proxy, monkeypatch, fault):
    again, real = [], finish_and_claim.Steps.send

    def noting(steps, endings, *args, **options):
        again.extend(ending.job.id for ending in endings)
        return real(steps, endings, *args, **options)

    async def processor(job):
        if job.data == 0 and fault == "forgotten script":
            server.admin.script_flush()
        elif job.data == 0 and fault == "lost reply":
            proxy.drop_reply(containing=b"the result")
        elif job.data == 0 and fault == "closed socket":
            proxy.cut()
        return "the result"

    monkeypatch.setattr(finish_and_claim.Steps, "send", noting)
    await rig.fill(3)
    rig.worker(processor, proxy.url)
    await rig.told("completed", 3)
    assert again == (["1"] if fault else [])
    assert [job.data for job, _ in rig.heard["active"]] == [0, 1, 2] and not rig.heard["error"]


async def test_a_close_on_half_open_sockets_still_stores_a_result_whose_lock_had_lapsed(rig, raw, proxy, monkeypatch):
    real = rejected_outcomes.renew

    def into_silence(*args):
        monkeypatch.setattr(rejected_outcomes, "renew", real)
        proxy.go_half_open()
        return real(*args)

    # The checks that a worker makes as it starts would race this test for the job whose lock it deletes.
    monkeypatch.setattr(StalledChecker, "watch", lambda *_: asyncio.Event().wait())
    monkeypatch.setattr(rejected_outcomes, "renew", into_silence)
    job = await rig.add()
    worker = rig.worker(gate := Gate(), proxy.url)
    await gate.holds()
    await raw.delete("bull:q:1:lock")
    rig.heard["active"][0][0]._locked_at -= 60
    gate.open()
    await eventually(lambda: rejected_outcomes.renew is real)
    await worker.close(force=True)
    assert await job.getState() == "completed" and "worker.jobs_left" not in rig.log.events()


async def test_flushing_the_scripts_changes_nothing(rig, raw):
    async def processor(job):
        await raw.script_flush()

    await rig.fill(10)
    rig.worker(processor, concurrency=4)
    await rig.told("completed", 10)
    assert not rig.heard["error"]


async def test_on_a_full_server_locks_are_kept_and_jobs_finish_and_make_room(start_server, own):
    server = start_server()
    rig = Rig(server.url, own)
    await rig.queue.addBulk([{"name": "job", "data": "x" * 100_000, "opts": {"removeOnComplete": True}}] * 30)
    server.admin.config_set("maxmemory", server.admin.info("memory")["used_memory"] - 1_000_000)
    with pytest.raises(ServerFullError):
        await rig.add()
    rig.worker(gate := Gate(), **SHORT_LOCKS)
    await rig.told("ready")
    await stays(lambda: server.admin.exists("bull:q:1:lock"), 0.8)
    gate.open()
    await rig.told("completed", 30)
    await rig.add()
    await rig.told("completed", 31)
    assert len(gate.started) == 31


async def test_a_stalled_job_is_recovered_on_a_full_server(start_server, own):
    server = start_server()
    rig = Rig(server.url, own)
    await rig.add()
    server.admin.lmove("bull:q:wait", "bull:q:active")
    server.admin.config_set("maxmemory", 1)
    rig.worker(echo)
    await rig.told("completed")
    assert rig.heard["stalled"] == [("1",)] and not rig.heard["error"]


async def test_a_primary_demoted_behind_a_fixed_address_is_left_for_the_new_one(
    rig, server, start_server, proxy, no_polling
):
    old = start_server()
    proxy.retarget(old.port)
    rig.worker(echo, proxy.url)
    await rig.told("drained")
    await rig.add()
    proxy.retarget(server.port)
    async with redis.asyncio.Redis.from_url(old.url) as admin:
        await admin.replicaof("127.0.0.1", server.port)
    await rig.told("completed")


async def _through(rig, *upheavals):
    """Works through a backlog while each upheaval happens, and returns how often each job ran."""
    runs, calm = Counter(), asyncio.Event()

    async def processor(job):
        runs[job.data] += 1
        await asyncio.sleep(0 if calm.is_set() else 0.2)

    await rig.fill(400)
    rig.worker(processor, concurrency=4, lock_duration=2, stalled_interval=0.3, max_stalled_count=5)
    await rig.told("completed", 4)
    for upheaval in upheavals:
        await asyncio.to_thread(upheaval)
        await rig.told("completed", min(len(rig.heard["completed"]) + 4, 400))
    calm.set()
    await rig.until(completed=400, timeout=20)
    await rig.add("afterwards")
    await rig.until(completed=401)
    return runs


async def test_a_worker_carries_on_through_a_sentinel_failover(start_server, own):
    group = await asyncio.to_thread(start_server, kind=SentinelGroup)
    runs = await _through(Rig(group.url, own), group.kill_primary)
    assert len(runs) == 401 and max(runs.values()) <= 2  # A write that had not reached the replica is lost.


async def test_each_job_runs_once_through_a_slot_migration_and_a_cluster_failover(start_server, own):
    cluster = await asyncio.to_thread(start_server, kind=Cluster, replicas=1)
    rig = Rig(cluster.url, own, "{q}")
    runs = await _through(rig, lambda: cluster.migrate("{q}", pause=0.5), lambda: cluster.failover("{q}"))
    assert len(runs) == 401 and set(runs.values()) == {1}


async def test_a_lock_that_another_renewal_takes_back_meanwhile_is_not_lost(rig, raw):
    await rig.add()
    rig.worker(gate := Gate(), lock_duration=600)
    await rig.told("active")
    job, lock_ms = rig.heard["active"][0][0], 600_000
    job._locked_at = time.monotonic() - 599.8

    async def run_as_the_lock_expires(*args):
        backend.run = job.backend.run
        await asyncio.sleep(0.25)
        await raw.delete("bull:q:1:lock")
        reply = await backend.run(*args)
        job._locked_at = time.monotonic() - 601  # The worker's first stalled check may have renewed it meanwhile.
        assert await renew(backend, [job], lock_ms) == []
        return reply

    backend = SimpleNamespace(run=run_as_the_lock_expires)
    assert await renew(backend, [job], lock_ms) == []
    gate.open()
    await rig.told("completed")
