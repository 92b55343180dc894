"""Jobs that crash their worker, and the jobs beside them."""

import asyncio

import pytest

from tests.queues.worker.rig import Gate, Rig, echo, program, stays
from tests.support.node import node_peer
from tests.support.waiting import eventually

STALLED = "job stalled more than allowable limit"
SINGLY_FOR = "oneunit_redis.queues.worker.quarantine.SINGLY_FOR"
CRASHING = """
    import asyncio, json, os, sys
    from oneunit_redis import create_worker
    from oneunit_redis.queues.worker import quarantine

    options = json.loads(sys.argv[2])
    quarantine.SINGLY_FOR = options.pop("singly_for", 60)

    async def work(jobs):
        await asyncio.sleep(0.02)
        if any(job.data == "poison" for job in (jobs if isinstance(jobs, list) else [jobs])):
            os._exit(9)
        await asyncio.sleep(0.02)

    async def main():
        await create_worker("q", work, sys.argv[1], **options).run()

    asyncio.run(main())
"""


async def crash_until_done(rig, raw, options, total):
    """Restarts a worker after each crash, with its locks lapsed, and returns the number of crashes."""

    async def done():
        return await rig.queue.getJobCountByTypes("completed", "failed") == total

    for crashes in range(15):
        with program(CRASHING, rig.url, options) as process:
            await eventually(lambda process=process: process.poll() is not None or done(), 30)
        if await done():
            return crashes
        for lock in await raw.keys("*:lock"):
            await raw.delete(lock)
    raise AssertionError("The worker kept crashing")


async def stall(raw, jobs, times, **fields):
    for job in jobs:
        await raw.hset(f"bull:q:{job.id}", mapping={"stc": times, **fields})


@pytest.mark.parametrize(
    "options", ['{"concurrency": 8}', '{"concurrency": 8, "singly_for": 0}', '{"concurrency": 2, "batch_size": 4}']
)
async def test_only_the_jobs_that_crash_the_worker_fail(rig, raw, options):
    await rig.queue.addBulk([{"name": "job", "data": "poison" if n in (1, 5, 9) else n} for n in range(14)])
    await crash_until_done(rig, raw, options, 14)
    assert [(job.data, job.failedReason) for job in await rig.queue.getFailed()] == [("poison", STALLED)] * 3


@pytest.mark.parametrize(("options", "crashes"), [("{}", 2), ('{"max_stalled_count": 0, "concurrency": 2}', 1)])
async def test_a_job_gets_no_extra_run_if_it_ran_alone_anyway_or_may_never_stall(rig, raw, options, crashes):
    await rig.add("poison")
    assert await crash_until_done(rig, raw, options, 1) == crashes
    await rig.until(failed=1, timeout=0)


async def test_after_one_crash_the_jobs_run_together_again(rig, raw):
    await stall(raw, await rig.fill(5), 1)
    rig.worker(gate := Gate(), concurrency=5)
    await gate.holds(5)
    gate.open()


async def test_a_suspect_waits_for_every_worker_of_the_process_and_they_wait_for_it(rig, raw, monkeypatch):
    monkeypatch.setattr(SINGLY_FOR, 60)
    other, earlier, suspect = rig.other("other"), Gate(), Gate()
    await other.add("earlier")
    other.worker(earlier, concurrency=5)
    await earlier.holds()
    await stall(raw, await rig.fill(2), 2, defa=STALLED)  # As a Node worker's check leaves them.
    rig.worker(suspect, concurrency=5)
    await rig.told("active")
    await other.add("later")
    await stays(lambda: (suspect.started, earlier.started) == ([], ["earlier"]), 0.1)
    earlier.open()
    await suspect.holds()
    await stays(lambda: (suspect.started, earlier.started) == ([0], ["earlier"]), 0.1)
    suspect.open()
    await rig.until(completed=2)
    await other.until(completed=2)


async def test_a_suspect_and_a_job_that_wait_for_each_other_both_run_in_the_end(rig, raw, monkeypatch):
    monkeypatch.setattr("oneunit_redis.queues.worker.quarantine.LONGEST_PAUSE", 0.05)
    await rig.add("running")
    rig.worker(gate := Gate(), concurrency=3)
    await gate.holds()
    await rig.queue.pause()
    await stall(raw, [await rig.add("suspect")], 2)
    await rig.queue.resume()
    await gate.holds(2)
    await rig.add("later")
    await gate.holds(3)
    gate.open()


async def test_a_suspect_that_survived_its_run_alone_is_not_blamed_for_a_later_crash(rig, raw):
    await stall(raw, [await rig.add()], 3, ats=4, suspect="2:3:alone")
    rig.worker(echo, concurrency=2)
    await rig.told("completed")


async def test_slow_suspects_run_in_groups_and_the_members_of_a_group_that_stalled_run_alone(rig, raw, monkeypatch):
    monkeypatch.setattr(SINGLY_FOR, 0)
    jobs = await rig.fill(11)
    await stall(raw, jobs, 3, ats=3)
    await stall(raw, jobs[-2:], 3, suspect="2:3:group")
    rig.worker(echo, concurrency=30)
    await rig.until(completed=11)
    groups = [line["job_ids"] for line in rig.log.fields("job.quarantined")]
    assert groups[:3] == [["10"], ["11"], ["1", "2", "3"]]


async def test_a_close_hands_back_the_suspects_that_wait(rig, raw, monkeypatch):
    monkeypatch.setattr(SINGLY_FOR, 60)
    await stall(raw, await rig.fill(3), 2)
    worker = rig.worker(gate := Gate(), concurrency=6)
    await gate.holds()
    closing = asyncio.create_task(worker.close())
    await rig.until(waiting=2)
    gate.open()
    await closing
    assert (await rig.waiting(), gate.started) == ([1, 2], [0])


async def test_a_culprit_that_is_retried_by_hand_runs_again_even_on_a_full_server(start_server, own):
    server = start_server()
    rig = Rig(server.url, own)
    job = await rig.add()
    server.admin.hset(f"bull:q:{job.id}", mapping={"stc": 3, "ats": 3, "suspect": "2:3:alone"})
    async with rig.worker(echo, concurrency=2):
        await rig.until(failed=1)
    await job.retry()
    server.admin.config_set("maxmemory", 1)
    rig.worker(echo, concurrency=2)
    await rig.told("completed")


@pytest.mark.parametrize("major", [5, 6])
async def test_a_node_worker_runs_a_suspect_that_our_check_put_back(rig, raw, url, major):
    await stall(raw, [await rig.add("innocent")], 1)
    await raw.lmove("bull:q:wait", "bull:q:active")
    worker = rig.worker(echo, autorun=False)
    await worker.pause()
    worker.start()
    await rig.told("stalled")
    async with node_peer("new Worker('q', async (job) => emit(job.data), { connection })", url, major=major) as peer:
        assert await peer.next() == "innocent"
