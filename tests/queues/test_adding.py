import asyncio
import itertools
import json
import random
import time
from datetime import date, timedelta
from uuid import UUID

import pytest
import structlog
from hypothesis import given, settings
from hypothesis import strategies as st

from oneunit_redis import (
    ClosedError,
    InvalidOptionError,
    InvalidPayloadError,
    JobStateError,
    OutcomeUnknownError,
    QueueFullError,
    ServerFullError,
    UnavailableError,
    __version__,
    attach_queue_events,
    create_client,
    create_flow_producer,
    create_queue,
    run_until_empty,
)
from oneunit_redis.queues import add_request
from tests.support.node import run_node
from tests.support.waiting import Recorder, eventually

ORPHAN = {"parent": {"id": "gone", "queue": "bull:mail"}}


def bulk(count, **opts):
    return [{"name": "send", "data": n, "opts": opts} for n in range(count)]


def settled(*calls):
    return asyncio.gather(*calls, return_exceptions=True)


async def waiting_data(queue):
    return [job.data for job in await queue.getWaiting()]


async def test_a_job_gets_the_safe_defaults_and_an_object_for_data(mail, raw):
    job = await mail.add("send")

    stored = await raw.hgetall("bull:mail:1")
    assert (job.id, job.data, stored["data"], int(stored["timestamp"])) == ("1", {}, "{}", job.timestamp)
    assert json.loads(stored["opts"]) == {
        "attempts": 3,
        "backoff": {"type": "exponential", "delay": 1000},
        "dr": 1,
    }
    assert await raw.hgetall("bull:mail:meta") == {
        "opts.maxLenEvents": "10000",
        "version": f"oneunit-redis:{__version__}",
    }


async def test_options_merge_key_by_key_and_none_means_not_given(own, url):
    queue = own(create_queue("mail", url, default_job_options={"attempts": 5, "removeOnFail": None, "keepLogs": 2}))

    job = await queue.add("send", {}, {"removeOnComplete": False, "attempts": None, "backoff": 50})

    assert (await queue.getJob(job.id)).opts == job.opts
    assert job.opts == {
        "attempts": 5,
        "backoff": {"type": "fixed", "delay": 50},
        "removeOnComplete": False,
        "dr": 1,
        "keepLogs": 2,
        "delay": 0,
    }


async def test_no_options_are_shared_between_jobs_or_queues(mail, own, url):
    opts = {"backoff": {"type": "fixed", "delay": 1}}
    first, second = await mail.add("send", {}, opts), await mail.add("send", {}, opts)
    first.opts["backoff"]["delay"] = 2
    opts["backoff"]["delay"] = 3
    mail.jobsOpts["backoff"]["delay"] = 4

    assert second.opts["backoff"]["delay"] == 1
    assert (await mail.add("send", {}, opts)).opts["backoff"]["delay"] == 3
    assert (await own(create_queue("other", url)).add("send")).opts["backoff"]["delay"] == 1000


async def test_a_change_to_the_default_options_applies_to_every_later_add(mail):
    async def attempts():
        jobs = [await mail.add("a"), await mail.add("b", 1, {"priority": 1}), *await mail.addBulk(bulk(1, jobId=None))]
        return {(await mail.getJob(job.id)).attempts for job in jobs}

    assert await attempts() == {3}
    mail.defaultJobOptions["attempts"] = 5
    assert await attempts() == {5}
    mail.defaultJobOptions = {"attempts": 7}
    assert await attempts() == {7}
    mail.defaultJobOptions["attempts"] = "9"
    with pytest.raises(InvalidOptionError, match="attempts"):
        await mail.add("a")


async def test_a_timedelta_serves_for_any_duration(mail):
    minute = timedelta(minutes=1)
    opts = {
        "delay": minute,
        "backoff": {"type": "exponential", "delay": minute, "maxDelay": 2 * minute},
        "deduplication": {"id": "key", "ttl": minute},
        "removeOnFail": {"age": minute},
    }
    stored = (await mail.getJob((await mail.add("send", 1, opts)).id)).opts
    assert {key: stored[key] for key in opts} == {
        "delay": 60_000,
        "backoff": {"type": "exponential", "delay": 60_000, "maxDelay": 120_000},
        "deduplication": {"id": "key", "ttl": 60_000},
        "removeOnFail": {"age": 60},
    }


async def test_timestamps_and_delays_follow_the_servers_clock(mail, raw, monkeypatch):
    async def server_time():
        seconds, microseconds = await raw.time()
        return seconds * 1000 + microseconds // 1000

    true_time = time.time_ns
    monkeypatch.setattr(time, "time_ns", lambda: true_time() - 3600 * 10**9)
    before = await server_time()
    job = await mail.add("send", 1, {"delay": 60_000})

    assert before <= job.timestamp == (await mail.getJob(job.id)).timestamp <= await server_time()
    assert await raw.zscore("bull:mail:delayed", job.id) // 4096 == job.timestamp + 60_000


@pytest.mark.parametrize("opts", [{"jobId": "once"}, {"deduplication": {"id": "key"}}])
async def test_a_repeated_add_returns_the_id_and_timestamp_of_the_stored_job(anywhere, opts):
    first = await anywhere.add("send", 1, {**opts, "timestamp": 1234})
    again = [await anywhere.add("send", 2, opts), *await anywhere.addBulk(bulk(2, **opts))]
    assert {(job.id, job.timestamp) for job in (first, *again)} == {(first.id, 1234)}


async def test_a_closed_queue_can_be_entered_again(any_url):
    queue = create_queue("{mail}", any_url)
    for count in (1, 2):
        async with queue:
            await queue.add("send")
            assert await queue.count() == count
        with pytest.raises(ClosedError):
            await queue.add("send")


async def test_a_jobs_own_options_can_be_given_to_another_add(mail):
    first = await mail.add("send", 1, {"priority": 2, "keepLogs": 3, "telemetry": {"metadata": "{}"}})
    assert (await mail.add("send", 2, (await mail.getJob(first.id)).opts)).opts == first.opts


async def test_jobs_run_by_lifo_then_age_then_priority_then_delay(anywhere):
    options = [{"delay": 70_000}, {"delay": 60_000}, {"priority": 2}, {"priority": 1}, {}, {}, {"lifo": True}]
    await anywhere.addBulk([{"name": "send", "data": n, "opts": opts} for n, opts in enumerate(options)])

    done = await run_until_empty(anywhere, lambda job: None)

    assert [job.data for job in done.completed] == [6, 4, 5, 3, 2, 1, 0]


async def test_a_repeated_id_or_deduplication_id_adds_no_second_job(anywhere):
    for opts in ({"jobId": "once"}, {"deduplication": {"id": "key"}}):
        assert (await anywhere.add("send", "first", opts)).id == (await anywhere.add("send", "second", opts)).id
    assert await waiting_data(anywhere) == ["first", "first"]

    assert await anywhere.removeDeduplicationKey("key") == 1
    await anywhere.add("send", "third", {"deduplication": {"id": "key"}})
    assert await anywhere.count() == 3


async def test_deduplication_can_replace_a_delayed_job(anywhere):
    for n in range(3):
        await anywhere.add("send", n, {"delay": 60_000, "deduplication": {"id": "key", "replace": True, "ttl": 60_000}})
    assert [job.data for job in await anywhere.getDelayed()] == [2]


async def test_replace_finished_replaces_only_a_job_that_has_finished(anywhere):
    opts = {"jobId": "report", "replaceFinished": True}
    await anywhere.add("send", 1, opts)
    await anywhere.add("send", 2, opts)
    assert [job.data for job in (await run_until_empty(anywhere, lambda job: None)).completed] == [1]

    await anywhere.add("send", 3, opts)
    assert (await waiting_data(anywhere), await anywhere.getCompletedCount()) == ([3], 0)


@pytest.mark.parametrize("opts", [{}, {"priority": 5}, {"delay": 60_000}])
async def test_a_large_bulk_keeps_its_order(mail, opts):
    jobs = await mail.addBulk(bulk(5000, **opts))
    assert await mail.getRanges(None, asc=True) == [job.id for job in jobs] == [str(n) for n in range(1, 5001)]


async def test_a_bulk_takes_any_iterable_and_an_empty_one_does_nothing(mail, raw):
    assert await mail.addBulk([]) == []
    assert await raw.keys() == []
    assert len(await mail.addBulk({"name": "send"} for _ in range(3))) == 3


async def test_a_child_of_a_job_whose_id_ends_in_a_number_writes_no_other_jobs_key(mail, raw):
    parent = await mail.add("parent", None, {"jobId": "tenant:order:42", "delay": 60_000})
    await mail.add("child", None, {"parent": {"id": parent.id, "queue": mail.qualifiedName}})
    assert await raw.keys("*:meta") == ["bull:mail:meta"]


async def test_a_bulk_with_a_missing_parent_adds_nothing(mail, raw):
    with pytest.raises(JobStateError, match="Missing key for parent job bull:mail:gone"):
        await mail.addBulk([*bulk(2), *bulk(1, **ORPHAN)])
    assert [key for key in await raw.keys() if ":receipt:" not in key] == []


async def test_a_cold_script_cache_costs_no_job(mail, server):
    await mail.add("send")
    server.admin.script_flush()
    await asyncio.gather(mail.addBulk(bulk(3)), *(mail.add("send") for _ in range(120)))
    assert await mail.count() == 124


async def test_concurrent_adds_share_script_calls_and_keep_their_order(mail, server):
    await mail.add("send", -1)
    server.admin.config_resetstat()

    jobs = await asyncio.gather(*(mail.add("send", n) for n in range(200)))

    assert server.admin.info("commandstats")["cmdstat_evalsha"]["calls"] <= 9
    assert [(job.data, job.id) for job in jobs] == [(n, str(n + 2)) for n in range(200)]
    assert await waiting_data(mail) == list(range(-1, 200))


@pytest.mark.parametrize("reader", [False, True])
async def test_adds_and_bulks_keep_their_order_on_a_new_connection(anywhere, own, reader):
    if reader:
        own(attach_queue_events(anywhere))
    adds = [
        anywhere.add("send", n) if n % 40 != 5 else anywhere.addBulk([{"name": "b", "data": n}]) for n in range(150)
    ]
    await asyncio.gather(*adds)
    assert await waiting_data(anywhere) == list(range(150))


@pytest.mark.parametrize("any_url", ["single", "sentinel", "cluster"], indirect=True)
@pytest.mark.parametrize("each_turn", [1, 30])
async def test_adds_that_start_while_the_connection_opens_keep_their_order(any_url, own, each_turn):
    for name in ("{a}", "{b}", "{c}", "{d}"):
        queue, adds = own(create_queue(name, any_url)), []
        for _ in range(150):
            adds += [asyncio.create_task(queue.add("send")) for _ in range(each_turn)]
            await asyncio.sleep(0)
            if adds[0].done():
                break
        assert [int(job.id) for job in await asyncio.gather(*adds)] == list(range(1, len(adds) + 1))


async def test_each_concurrent_add_has_its_own_error(mail):
    results = await settled(
        mail.add("send", 0),
        mail.add("send", 1, ORPHAN),
        mail.add("send", float("nan")),
        mail.add("send", 3),
    )
    assert [type(result) for result in results[1:3]] == [JobStateError, InvalidPayloadError]
    assert await waiting_data(mail) == [results[0].data, results[3].data] == [0, 3]


async def test_a_cancelled_add_is_not_sent_and_disturbs_no_other(mail):
    await mail.waitUntilReady()
    tasks = [asyncio.create_task(mail.add("send", n)) for n in range(4)]
    await asyncio.sleep(0)
    tasks[0].cancel()  # Already on its way.
    tasks[2].cancel()

    results = await settled(*tasks)

    assert [results[1].id, results[3].id] == ["2", "3"]
    assert await waiting_data(mail) == [0, 1, 3]


@pytest.mark.parametrize("turns", [2, 3])
async def test_adds_end_when_the_task_that_carries_them_is_cancelled(own, proxy, turns):
    queue = own(create_queue("mail", proxy.url))
    await queue.add("send")
    proxy.delay = 0.1
    others = asyncio.all_tasks()
    callers = [asyncio.create_task(queue.add("send")) for _ in range(3)]
    for _ in range(turns):
        await asyncio.sleep(0)
    (carrier,) = asyncio.all_tasks() - others - set(callers)
    carrier.cancel()

    results = await asyncio.wait_for(settled(*callers), 30)

    assert [type(result) for result in results[1:]] == [OutcomeUnknownError] * 2


async def test_closing_waits_for_the_adds_in_progress_and_refuses_later_ones(url, mail):
    queue = create_queue("mail", url)
    adds = asyncio.gather(queue.addBulk(bulk(2)), *(queue.add("send") for _ in range(3)))
    await asyncio.sleep(0)
    await asyncio.gather(queue.close(), queue.close(), adds)

    assert await mail.count() == 5
    for call in (queue.add("send"), queue.addBulk(bulk(1)), queue.upsertJobScheduler("tick", {"every": 1000})):
        with pytest.raises(ClosedError):
            await call


async def test_adds_fail_while_redis_is_down_and_then_work_again(own, proxy):
    queue = own(create_queue("mail", proxy.url))
    own(attach_queue_events(queue, logger=Recorder()))
    proxy.refuse()

    results = await asyncio.wait_for(settled(*(queue.add("send") for _ in range(60)), queue.addBulk(bulk(2))), 30)

    assert {type(result) for result in results} == {UnavailableError}
    proxy.restore()
    assert (await queue.add("send")).id == "1"


async def test_a_full_server_refuses_adds_and_still_lets_jobs_be_read_and_removed(own, start_server):
    server = start_server()
    queue = own(create_queue("mail", server.url))
    jobs = await queue.addBulk([*bulk(3), *bulk(2, delay=60_000), *bulk(2, priority=1)])
    server.admin.config_set("maxmemory", 1)

    for call in (queue.add("send"), queue.add("send", 1, {"deduplication": {"id": "a"}}), queue.addBulk(bulk(2))):
        with pytest.raises(ServerFullError, match="maxmemory"):
            await call
    assert len(await queue.getJobs()) == await queue.count() == 7
    await jobs[0].remove()
    assert len(await queue.clean(0, 0, "waiting")) == 2
    await queue.drain()
    assert await queue.count() == 2
    await queue.obliterate()
    assert [key for key in server.admin.scan_iter() if ":receipt:" not in key] == []

    server.admin.config_set("maxmemory", 0)
    assert (await queue.add("send")).id == "1"


async def test_an_eviction_policy_is_warned_of_once_for_each_client(own, start_server):
    client, log = own(create_client(start_server("--maxmemory-policy", "allkeys-lru").url)), Recorder()
    for name in ("mail", "mail", "other"):
        await own(create_queue(name, client, logger=log)).add("send")
    assert [fields["policy"] for fields in log.fields("redis.eviction_policy")] == ["allkeys-lru"]


async def test_a_bulk_past_the_limits_is_refused_before_it_is_all_read(mail, raw):
    with pytest.raises(InvalidPayloadError, match="250,000 jobs"):
        await mail.addBulk([{"name": "send"}] * (add_request.MAX_BULK_JOBS + 1))
    with pytest.raises(InvalidPayloadError, match="250,000 jobs"):
        await mail.addBulk(itertools.repeat({"name": "send"}))
    with pytest.raises(InvalidPayloadError, match="256 MiB"):
        await mail.addBulk(itertools.repeat({"name": "send", "data": "x" * 2**24}))
    assert await raw.keys() == []


async def test_max_length_counts_every_job_that_has_yet_to_start(own, any_url):
    queue = own(create_queue("{mail}", any_url, max_length=3))
    await queue.addBulk([*bulk(1), *bulk(1, priority=1), *bulk(1, delay=60_000)])
    with pytest.raises(QueueFullError, match="max_length is 3"):
        await queue.add("send")

    await run_until_empty(queue, lambda job: None)

    with pytest.raises(QueueFullError):
        await queue.addBulk(bulk(4))
    assert len(await queue.addBulk(bulk(3))) == await queue.count() == 3


async def test_max_length_holds_under_adds_from_several_connections(own, url):
    queues = [own(create_queue("mail", url, max_length=100)) for _ in range(4)]

    results = await settled(
        *(queue.add("send") for _ in range(60) for queue in queues), *(queue.addBulk(bulk(7)) for queue in queues)
    )

    refused = [result for result in results if isinstance(result, Exception)]
    added = sum(len(result) if isinstance(result, list) else 1 for result in results if result not in refused)
    assert {type(error) for error in refused} == {QueueFullError}
    assert added == await queues[0].count() == 100


async def test_an_add_that_makes_no_job_needs_no_room(own, url):
    queue = own(create_queue("mail", url, max_length=2))
    results = await settled(queue.add("a", 1, {"jobId": "a"}), queue.add("b", 1, ORPHAN), queue.add("c"))
    assert [type(result) for result in results].count(JobStateError) == 1
    assert await queue.remove(results[2].id)

    await queue.addBulk(bulk(3, deduplication={"id": "key"}))
    await queue.add("a", 2, {"jobId": "a"})
    await queue.add("d", 2, {"jobId": "d", "deduplication": {"id": "key"}})
    assert await queue.count() == 2


async def test_a_deduplication_key_that_has_lost_its_job_does_not_pass_max_length(own, url, raw):
    queue = own(create_queue("mail", url, max_length=1))
    await queue.add("send")
    await raw.set("bull:mail:de:key", "gone")
    with pytest.raises(QueueFullError):
        await queue.add("send", 1, {"deduplication": {"id": "key"}})


async def test_a_correlation_id_travels_into_the_handler_and_the_jobs_that_it_adds(mail):
    seen = {}

    async def handle(job):
        seen[job.name] = structlog.contextvars.get_contextvars()
        if job.name == "first":
            await mail.addBulk([{"name": "child"}, {"name": "own", "opts": {"correlationId": "mine"}}])

    for name, correlation_id in (("first", "req-1"), ("second", 2)):
        with structlog.contextvars.bound_contextvars(correlation_id=correlation_id):
            await mail.add(name)
    await mail.add("plain")
    await run_until_empty(mail, handle)

    assert seen["first"] == {"correlation_id": "req-1", "queue": "mail", "job_id": "1"}
    assert {name: context.get("correlation_id") for name, context in seen.items()} == {
        "first": "req-1",
        "second": "2",
        "plain": None,
        "child": "req-1",
        "own": "mine",
    }


async def test_max_events_bounds_the_event_stream(own, url, raw):
    queue = own(create_queue("mail", url, max_events=50))
    await queue.addBulk(bulk(1000))
    assert 50 <= await raw.xlen("bull:mail:events") < 200
    for _ in range(200):
        await queue.add("send")
    assert 50 <= await raw.xlen("bull:mail:events") < 200
    assert (await queue.getMeta())["maxLenEvents"] == 50


async def test_a_queues_listeners_hear_its_calls_and_cannot_break_them(own, url):
    log, heard = Recorder(), []
    queue = own(create_queue("mail", url, logger=log))

    async def later(job):
        heard.append(("async", job.id))

    queue.on("waiting", lambda job: 1 / 0)
    queue.once("waiting", later)
    for event in ("paused", "resumed", "removed"):
        queue.on(event, lambda *args, event=event: heard.append((event, *args)))

    await queue.add("send")
    await queue.add("send")
    await eventually(lambda: heard)
    await queue.pause()
    await queue.resume()
    await queue.remove("1")

    assert heard == [("async", "1"), ("paused",), ("resumed",), ("removed", "1")]
    assert log.events("error") == ["listener.error"] * 2


JSON = st.recursive(
    st.booleans() | st.integers(-(2**53) + 1, 2**53 - 1) | st.floats(allow_nan=False, allow_infinity=False) | st.text(),
    lambda inner: st.lists(inner | st.none(), max_size=3) | st.dictionaries(st.text(), inner, max_size=3),
    max_leaves=6,
)


def test_any_name_data_and_deduplication_id_come_back_as_they_were(url):
    queue = create_queue("mail", url)

    async def round_trip(name, data, key):
        job = await queue.getJob((await queue.add(name, data, {"deduplication": {"id": key}})).id)
        await job.remove()
        return job.name, job.data, job.deduplicationId

    @settings(max_examples=60)
    @given(st.tuples(st.text(), JSON, st.text(min_size=1)))
    def check(values):
        assert runner.run(round_trip(*values)) == values

    with asyncio.Runner(loop_factory=asyncio.new_event_loop) as runner:
        check()


async def test_an_id_may_start_like_a_key_of_the_queue_that_it_cannot_be(mail):
    await mail.add("send", 1, {"jobId": "receipt:order:7"})
    assert (await mail.getJob("receipt:order:7")).data == 1
    with pytest.raises(InvalidOptionError, match="must not start with 'meta:'"):
        await mail.add("send", 1, {"jobId": "meta:staged:7"})


async def test_default_jobs_and_flows_trim_no_history_when_node_ends_them(mail, own, url, raw):
    await raw.zadd("bull:mail:completed", {f"old-{n}": n for n in range(300)})
    await mail.add("send")
    await own(create_flow_producer(url)).add({"name": "send", "queueName": "mail"})
    work = """
    let done = 0;
    const worker = new Worker('mail', async () => {}, { connection });
    await new Promise((end) => worker.on('completed', () => ++done > 1 && end()));
    """
    await run_node(work, url)
    assert await raw.zcard("bull:mail:completed") == 302


@pytest.mark.parametrize(
    ("good", "bad"),
    [
        ({"correlationId": str(UUID(int=7))}, {"correlationId": UUID(int=7)}),
        ({"context": {"day": "2020-01-02"}}, {"context": {"day": date(2020, 1, 2)}}),
        ({"context": {"1": "one"}}, {"context": {1: "one"}}),
        ({"delay": None}, {"delay": float("nan")}),
        ({"attempts": 1}, {"attempts": True}),
    ],
)
async def test_options_are_refused_even_after_others_with_the_same_json(mail, good, bad):
    await mail.add("send", opts=good)
    with pytest.raises(InvalidOptionError):
        await mail.add("send", opts=bad)
    await mail.add("send", opts=good)
    assert await mail.count() == 2


@pytest.mark.parametrize("seed", range(5))
async def test_each_job_of_a_mixed_bulk_keeps_its_own_options(mail, seed):
    dice = random.Random(seed)
    choices = [{}, {"priority": 3}, {"delay": 60_000}, {"attempts": 7}, {"group": {"id": "a"}}, {"group": {"id": "b"}}]
    given = [options for _ in range(40) for options in [dice.choice(choices)] * dice.choice([1, 1, 2, 3])]
    given = [{**options, "jobId": f'"é{n}'} if dice.random() < 0.2 else options for n, options in enumerate(given)]

    added = await mail.addBulk([{"name": "send", "data": n, "opts": options} for n, options in enumerate(given)])

    for n, (job, options) in enumerate(zip(added, given, strict=True)):
        stored, expected = await mail.getJob(job.id), {"attempts": 3, "delay": 0, **options}
        assert stored.opts == job.opts
        assert {key: value for key, value in stored.opts.items() if key not in ("backoff", "dr")} == expected
        assert (stored.data, stored.priority, stored.delay) == (n, options.get("priority", 0), options.get("delay", 0))
        assert job.id == options.get("jobId", job.id)
