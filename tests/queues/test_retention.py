"""Default retention deletes only our own finished jobs, and only those that are past its limits."""

import asyncio
import json
import random
import time

import pytest

from oneunit_redis import create_flow_producer, create_queue, create_worker
from oneunit_redis.queues import sweeper
from oneunit_redis.queues.sweeper import Limits, Sweeper
from tests.support.waiting import Recorder, eventually

DAY = 86_400_000
OURS, FOREIGN = '{"attempts":3,"dr":1}', '{"attempts":0}'
FINISH = """
local state, name, count, opts, finishedOn, result = unpack(ARGV)
for n = 1, count do
  redis.call("HSET", "bull:q:" .. name .. n, "name", "job", "opts", opts, "returnvalue", result)
  redis.call("ZADD", "bull:q:" .. state, finishedOn + math.floor(n / 7), name .. n)
end
"""


class History:
    """A queue with default options, and finished jobs as another library's worker leaves them."""

    def __init__(self, server, own):
        self.admin, self.url, self.own = server.admin, server.url, own
        self.queue = own(create_queue("q", self.url))

    def finish(self, state, name, count, opts=OURS, age=200_000, result="null"):
        self.admin.eval(FINISH, 0, state, name, count, opts, int(time.time() * 1000) - age, result)

    def ids(self, state="completed"):
        return self.admin.zrange(f"bull:q:{state}", 0, -1)

    def bytes_of_completed(self):
        return sum(self.admin.memory_usage(f"bull:q:{job_id}", samples=0) for job_id in self.ids())

    async def sweep(self):
        """Sweeps until nothing is left to do, and returns how many pages that took."""
        pages, sweeping = 1, Sweeper(self.queue.backend.run)
        while (await sweeping._sweep_page()).more:
            pages += 1
        return pages

    async def work(self, count, handler=None, opts=None, **options):
        """Adds jobs, and runs a worker until they have ended."""
        jobs = await self.queue.addBulk([{"name": "job", "data": n, "opts": opts} for n in range(count)])
        await self.drain(handler, **options)
        return [job.id for job in jobs]

    async def drain(self, handler=None, **options):
        worker = self.own(create_worker("q", handler or succeed, self.url, logger=Recorder(), **options))
        await eventually(lambda: not self.admin.exists("bull:q:wait", "bull:q:active"), 60)
        await worker.close()


async def succeed(job):
    return None


async def fail(job):
    raise ValueError("no")


@pytest.fixture
def history(server, own):
    return History(server, own)


@pytest.fixture
def limits(monkeypatch):
    return lambda **changes: monkeypatch.setattr(sweeper, "LIMITS", Limits(**changes))


async def test_default_jobs_leave_other_producers_history_alone(history):
    for state in ("completed", "failed"):
        history.finish(state, state, 1200, FOREIGN, age=40 * DAY)
    await history.work(1)
    await history.work(1, fail, {"attempts": 1})
    await history.sweep()
    assert (len(history.ids()), len(history.ids("failed"))) == (1201, 1201)


async def test_every_failure_is_kept(history):
    await history.work(1200, fail, {"attempts": 1}, concurrency=100)
    await history.sweep()
    assert len(history.ids("failed")) == 1200


@pytest.mark.parametrize(("state", "age"), [("completed", DAY), ("failed", 30 * DAY)])
async def test_jobs_expire_with_all_their_keys(history, state, age):
    history.finish(state, "old", 600, age=age + 60_000)
    history.finish(state, "young", 1, age=age - 60_000)
    history.admin.rpush("bull:q:old1:logs", "line")
    await history.sweep()
    assert history.ids(state) == ["young1"]
    assert not history.admin.keys("bull:q:old*")


@pytest.mark.parametrize(("state", "other"), [("completed", "removeOnFail"), ("failed", "removeOnComplete")])
async def test_a_rule_for_one_state_leaves_the_default_for_the_other(history, state, other):
    own_rule = ({"removeOnFail", "removeOnComplete"} - {other}).pop()
    history.finish(state, "default", 1, json.dumps({"dr": 1, other: False}), age=40 * DAY)
    history.finish(state, "ruled", 1, json.dumps({"dr": 1, own_rule: False}), age=40 * DAY)
    history.finish(state, "lookalike", 1, json.dumps({"correlationId": "dr", "x": {"dr": 1}}), age=40 * DAY)
    history.finish(state, "damaged", 1, '{"dr":1', age=40 * DAY)
    await history.sweep()
    assert set(history.ids(state)) == {"ruled1", "lookalike1", "damaged1"}


async def test_the_newest_are_kept_once_a_burst_is_over(history, limits):
    limits(completed_count=20, burst_count=50)
    kept = await history.work(3, opts={"removeOnComplete": False})
    ids = await history.work(80)
    await history.sweep()
    assert set(history.ids()) == {*kept, *ids[-50:]}
    limits(completed_count=20, burst_age=0)
    await history.sweep()
    assert set(history.ids()) == {*kept, *ids[-20:]}


async def test_the_documented_count_holds_for_jobs_that_another_library_completed(history):
    history.finish("completed", "job", 10_300, age=3_600_000)
    history.finish("completed", "foreign", 500, FOREIGN, age=3_600_000)
    await history.sweep()
    assert set(history.ids()) == {f"job{n}" for n in range(301, 10_301)} | {f"foreign{n}" for n in range(1, 501)}


async def test_a_job_from_a_worker_with_a_slow_clock_is_counted(history, limits):
    limits(burst_count=5)
    history.finish("completed", "prompt", 5, age=1000)
    await history.sweep()
    history.finish("completed", "slow", 5, age=90_000)
    await history.sweep()
    assert history.ids() == [f"prompt{n}" for n in range(1, 6)]


@pytest.mark.parametrize("source", ["result", "data", "logs", "progress", "another library"])
async def test_completed_jobs_are_bounded_in_bytes(history, limits, source):
    limits(completed_bytes=1_000_000)
    text = "x" * 50_000

    async def handler(job):
        if source in ("logs", "progress"):
            await (job.log(text) if source == "logs" else job.updateProgress({"text": text}))
        return text if source == "result" else None

    if source == "another library":
        history.finish("completed", "job", 60, result=text)
    else:
        await history.queue.addBulk([{"name": "job", "data": text if source == "data" else 0}] * 60)
        await history.drain(handler, concurrency=8)
    await history.sweep()
    assert 14 <= len(history.ids()) <= 20


@pytest.mark.parametrize("rule", [False, 100, {"age": 3600}])
@pytest.mark.parametrize("state", ["completed", "failed"])
async def test_a_workers_rule_replaces_the_default(history, limits, state, rule):
    limits(completed_age=0, failed_age=0)
    handler = succeed if state == "completed" else fail
    ids = await history.work(5, handler, {"attempts": 1}, remove_on_complete=rule, remove_on_fail=rule)
    await history.work(5, handler, {"attempts": 1})
    await history.sweep()
    assert history.ids(state) == ids


async def test_a_job_that_was_retried_or_whose_id_is_in_use_again_is_not_deleted(history, limits):
    for job_id in ("retried", "waiting", "kept"):
        await history.work(1, opts={"jobId": job_id})
    await history.queue.remove("kept")
    await history.work(1, opts={"jobId": "kept", "removeOnComplete": False})
    await (await history.queue.getJob("retried")).retry("completed")
    await history.queue.remove("waiting")
    await history.queue.add("job", None, {"jobId": "waiting"})
    limits(completed_age=0)
    await history.sweep()
    assert history.admin.exists("bull:q:retried", "bull:q:waiting", "bull:q:kept") == 3
    assert not history.admin.exists("bull:q:meta:history")


@pytest.mark.parametrize("rule", [None, True, 1, {"age": 0}, {"age": 0, "limit": 5}])
async def test_a_failed_child_stays_while_its_parent_waits(history, limits, own, rule):
    limits(failed_age=0)
    child = {"name": "job", "queueName": "q", "opts": {"attempts": 1, "removeOnFail": rule, "jobId": "child"}}
    flow = await own(create_flow_producer(history.url)).add({"name": "job", "queueName": "up", "children": [child]})
    await history.work(5, fail, {"attempts": 1, "removeOnFail": rule})
    await history.sweep()
    assert "child" in history.ids("failed")
    assert len(history.ids("failed")) <= 2
    assert await flow["job"].getState() == "waiting-children"
    await (await history.queue.getJob("child")).retry()
    await history.drain()
    assert await flow["job"].getState() == "waiting"


async def test_a_failed_child_expires_once_its_parent_is_gone(history):
    history.finish("failed", "child", 1, age=40 * DAY)
    history.admin.hset("bull:q:child1", "parentKey", "bull:up:1")
    history.admin.sadd("bull:up:1:dependencies", "bull:q:child1")
    await history.sweep()
    assert history.ids("failed") == ["child1"]
    history.admin.delete("bull:up:1:dependencies")

    async def expired():
        await history.sweep()
        return not history.ids("failed")

    await eventually(expired)


async def test_a_rule_gets_past_any_number_of_children_that_must_stay(history):
    history.finish("failed", "child", 700, FOREIGN, age=2 * DAY)
    history.finish("failed", "old", 700, FOREIGN, age=DAY)
    with history.admin.pipeline() as pipeline:
        for n in range(1, 701):
            pipeline.hset(f"bull:q:child{n}", "parentKey", "bull:up:1")
            pipeline.sadd("bull:up:1:dependencies", f"bull:q:child{n}")
        pipeline.execute()
    await history.work(1, fail, {"attempts": 1, "removeOnFail": 1})
    assert len(history.ids("failed")) == 701


async def test_other_producers_jobs_are_read_a_page_at_a_time_and_not_by_every_sweep(history):
    history.finish("completed", "old", 5000, FOREIGN, age=2 * DAY)
    history.finish("completed", "new", 5000, FOREIGN)
    history.finish("failed", "failed", 5000, FOREIGN, age=40 * DAY)
    history.finish("failed", "ours", 1, age=35 * DAY)
    assert await history.sweep() >= 20
    assert len(history.ids("failed")) == 5000
    history.admin.config_resetstat()
    assert await history.sweep() == 1
    assert "cmdstat_hmget" not in (stats := history.admin.info("commandstats")) or stats["cmdstat_hmget"]["calls"] < 5


async def test_a_sweep_leaves_no_key_in_a_queue_with_no_finished_jobs(history):
    await history.sweep()
    assert not history.admin.keys("bull:q:meta:*")


@pytest.mark.parametrize("form", ["async", "sync", "short-lived"])
async def test_a_producer_sweeps(history, form):
    history.finish("completed", "old", 1200, age=2 * DAY)
    if form == "sync":
        await asyncio.to_thread(history.queue.sync.add, "job", {})
    else:
        await history.queue.add("job", {})
    if form == "short-lived":
        await history.queue.close()
    await eventually(lambda: not history.ids())


async def test_an_idle_worker_sweeps(history):
    history.finish("failed", "old", 1, age=40 * DAY)
    history.own(create_worker("q", succeed, history.url))
    await eventually(lambda: not history.ids("failed"))


async def test_completed_jobs_take_at_most_a_tenth_of_maxmemory(start_server, own):
    history = History(start_server("--maxmemory", "20mb"), own)

    async def handler(job):
        return "x" * 20_000

    await history.work(1500, handler, concurrency=10)
    assert 2**20 < history.bytes_of_completed() <= 2 * 2**20
    assert history.admin.memory_usage("bull:q:events", samples=0) <= 2 * 2**20
    assert "1500" in history.ids()


async def test_a_sweep_ends_on_a_server_whose_maxmemory_leaves_no_room_for_history(start_server, own):
    history = History(start_server(), own)
    await history.queue.add("job", {})
    history.admin.config_set("maxmemory", 1)
    sweeper = history.queue.backend.sweeper
    await sweeper._sweep_page()
    sweeper.start()
    await eventually(lambda: not sweeper._sweeping.task)


async def test_completed_jobs_make_way_for_an_add_on_a_full_server(start_server, own):
    history = History(start_server(), own)
    await history.queue.add("job", {})
    history.finish("completed", "ours", 40, result="x" * 60_000)  # The sweep's first calls take up to 1 MB.
    history.finish("completed", "foreign", 1, FOREIGN)
    history.finish("failed", "failed", 1)
    history.admin.setrange("other data", 30_000_000, "x")
    history.admin.config_set("maxmemory", history.admin.info("memory")["used_memory"] - 300_000)
    await history.queue.add("job", {})
    assert len(history.ids()) < 41
    assert history.admin.exists("bull:q:foreign1", "bull:q:failed1") == 2


async def test_the_event_stream_is_bounded_in_bytes_and_its_events_stay_whole(history, limits):
    limits(event_bytes=1_000_000)

    async def handler(job):
        return "x" * 50_000

    ids = await history.work(100, handler, {"removeOnComplete": True})
    assert history.admin.memory_usage("bull:q:events", samples=0) < 1_100_000
    results = {e["jobId"]: e["returnvalue"] for _, e in history.admin.xrange("bull:q:events") if "returnvalue" in e}
    assert len(results) >= 10
    assert json.loads(results[ids[-1]]) == "x" * 50_000


async def test_retention_works_on_every_kind_of_server(any_url, own, limits):
    limits(burst_count=10)
    queue = own(create_queue("{q}", any_url))
    await queue.addBulk([{"name": "job"}] * 30)
    ended = []
    own(create_worker("{q}", succeed, any_url, concurrency=5)).on("completed", lambda *_: ended.append(1))

    async def swept():
        return len(ended) == 30 and await queue.getCompletedCount() == 10

    await eventually(swept, 30)


@pytest.mark.parametrize("seed", range(5))
async def test_the_historys_totals_match_its_entries_and_nothing_foreign_goes(history, limits, seed):
    rng, foreign = random.Random(seed), set()
    limits(burst_count=40, completed_bytes=60_000, page=16)
    for turn in range(12):
        count, age = rng.randint(1, 30), 190_000 - 1000 * turn
        history.finish("completed", f"ours{turn}-", count, age=age, result="x" * rng.choice([1, 3000]))
        history.finish("completed", f"foreign{turn}-", count, FOREIGN, age=age)
        foreign |= {f"foreign{turn}-{n + 1}" for n in range(count)}
        await history.sweep()
        entries = [json.loads(entry) for entry in history.admin.zrange("bull:q:meta:history", 0, -1)]
        listed = [job_id for _, ids in entries for job_id in ids]
        jobs, size = map(int, history.admin.hmget("bull:q:meta:sweep", "jobs", "bytes"))
        assert (jobs, size) == (len(listed), sum(int(each) for each, _ in entries))
        assert jobs <= 40
        assert size <= 60_000
        assert sorted(history.ids()) == sorted([*listed, *foreign])


async def test_a_job_with_an_age_of_its_own_stays_for_that_long_and_removes_no_other(server, raw, own, monkeypatch):
    monkeypatch.setattr(sweeper, "LIMITS", Limits(burst_count=2))
    history = History(server, own)
    opts = json.dumps({"dr": 1, "keepFor": {"completed": 7 * 86_400, "failed": 7 * 86_400}})
    for state in ("completed", "failed"):
        history.finish(state, f"foreign-{state}", 1, FOREIGN, age=9 * DAY)
        history.finish(state, f"old-{state}", 1, opts, age=8 * DAY)
        history.finish(state, f"kept-{state}", 1, opts, age=6 * DAY)
    history.finish("failed", "default", 1, age=8 * DAY)
    history.finish("failed", "long", 1, json.dumps({"dr": 1, "keepFor": {"failed": 90 * 86_400}}), age=40 * DAY)
    fresh = await history.work(5, opts={"keepFor": {"completed": 86_400}})
    await history.sweep()
    assert set(history.ids()) == {"foreign-completed1", "kept-completed1", *fresh}
    assert set(history.ids("failed")) == {"foreign-failed1", "kept-failed1", "default1", "long1"}


async def test_deleting_a_plain_job_takes_little_more_than_one_lookup(history, limits):
    await history.work(1000, concurrency=50)
    limits(burst_count=0)
    history.admin.config_resetstat()
    await history.sweep()
    assert history.admin.info("stats")["keyspace_misses"] < 1500
    assert not history.ids()


async def test_a_numbered_job_that_was_given_a_child_leaves_no_key(history, limits, own):
    ids = await history.work(400, concurrency=50)
    await own(create_queue("down", history.url)).add("job", {}, {"parent": {"id": ids[77], "queue": "bull:q"}})
    limits(burst_count=0)
    await history.sweep()
    assert not history.admin.keys("bull:q:[0-9]*")


async def test_once_another_librarys_children_are_noticed_every_job_is_looked_at(history, limits):
    for parents in (slice(100, 120), slice(77, 78)):
        limits()
        for job_id in (await history.work(400, concurrency=50))[parents]:
            history.admin.hset(f"bull:q:{job_id}:failed", "bull:down:1", "no")
        limits(burst_count=0)
        await history.sweep()
        assert not history.admin.keys("bull:q:[0-9]*")


async def test_a_parent_that_another_library_completed_leaves_no_key(history, limits):
    history.finish("completed", "", 200)
    history.admin.hset("bull:q:77:processed", "bull:down:1", "null")
    limits(burst_count=0)
    await history.sweep()
    assert not history.admin.keys("bull:q:[0-9]*")


async def test_a_job_that_was_on_its_way_during_a_sweep_is_counted_by_the_next(history, limits):
    limits(burst_count=5)
    history.finish("completed", "prompt", 5, age=1000)
    await history.sweep()
    history.finish("completed", "delayed", 5, age=20_000)
    await history.sweep()
    assert history.ids() == [f"prompt{n}" for n in range(1, 6)]
