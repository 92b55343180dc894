"""Readers share their connections, and each read is bounded in bytes."""

import asyncio
import random

import pytest

from oneunit_redis import attach_queue_events, create_client, create_queue, run_until_empty
from oneunit_redis.queues.event_pages import PAGE_BYTES
from tests.queues.test_events import echo, heard
from tests.support.waiting import Recorder, eventually, wait_until


async def test_a_hundred_readers_on_one_client_need_three_connections(proxy, own):
    client = own(create_client(proxy.url))
    queues = [own(create_queue(f"q{n}", client)) for n in range(100)]
    readers = [own(attach_queue_events(queue)) for queue in queues]
    records = [heard(reader, "added") for reader in readers]

    await asyncio.gather(*(queue.add(queue.name) for queue in queues))

    await eventually(lambda: all(records))
    assert [[args["name"] for _, args in record] for record in records] == [[queue.name] for queue in queues]
    await eventually(lambda: proxy.connections <= 3)
    await asyncio.gather(*(reader.close() for reader in readers))
    await eventually(lambda: proxy.connections == 1)


@pytest.mark.parametrize("seed", range(2))
async def test_readers_that_come_and_go_each_get_exactly_their_events(any_url, own, seed):
    dice, client = random.Random(seed), own(create_client(any_url))
    queues = [own(create_queue(f"{{q{n}}}", client)) for n in range(3)]
    added, readers = {queue: [] for queue in queues}, []

    async def leave(reader, record, queue, first):
        await eventually(lambda: len(record) >= len(added[queue]) - first)
        await reader.close()
        assert [args["jobId"] for _, args in record] == added[queue][first:]

    for _ in range(60):
        queue, action = dice.choice(queues), dice.random()
        if action < 0.3:
            start = dice.choice([None, "0"])
            reader = own(attach_queue_events(queue, last_event_id=start))
            readers.append((reader, heard(reader, "added"), queue, 0 if start else len(added[queue])))
        elif action < 0.45 and readers:
            await leave(*readers.pop(dice.randrange(len(readers))))
        else:
            added[queue] += [job.id for job in await queue.addBulk([{"name": "send"}] * dice.choice([1, 12]))]
    for each in readers:
        await leave(*each)


async def test_a_stream_that_cannot_be_read_stops_no_other_reader(client, own, raw):
    good, bad = (own(attach_queue_events(name, connection=client, logger=Recorder())) for name in ("good", "bad"))
    records, errors = [heard(good, "added"), heard(bad, "added")], []
    good.on("error", errors.append)
    bad.on("error", lambda error: errors.append("bad"))
    await asyncio.gather(good.ready(), bad.ready())
    await raw.set("bull:bad:events", "not a stream")
    for count in (1, 2):
        await raw.xadd("bull:good:events", {"event": "added"})
        await eventually(lambda count=count: len(records[0]) == count and errors)

    await raw.delete("bull:bad:events")
    await raw.xadd("bull:bad:events", {"event": "added"})
    await eventually(lambda: records[1])
    assert errors == ["bad"]


async def test_readers_of_a_cluster_behind_one_address_read_each_slot_apart(start_server, own):
    server = start_server("--cluster-enabled", "yes")
    server.admin.execute_command("CLUSTER", "ADDSLOTS", *range(16384))
    await eventually(lambda: "ok" in str(server.admin.execute_command("CLUSTER INFO")), 20)
    client, log = own(create_client(server.url)), Recorder()
    queues = [own(create_queue(f"{{q{n}}}", client)) for n in range(3)]
    records = [heard(own(attach_queue_events(queue, logger=log)), "added") for queue in queues]
    await asyncio.gather(*(queue.add("send") for queue in queues))
    await eventually(lambda: all(records))
    assert log.events("error") == []


@pytest.mark.parametrize("forbidden", [(), ("--rename-command", "MEMORY", "")])
async def test_a_reader_takes_a_stream_of_large_results_in_bounded_pages(start_server, own, forbidden):
    server = start_server("--client-output-buffer-limit", "normal", 2 * PAGE_BYTES, 0, 0, *forbidden)
    pipeline = server.admin.pipeline(transaction=False)
    for n in range(3150):
        result = str(n) if n < 3000 else f'"{"x" * 200_000}"'
        pipeline.xadd("bull:mail:events", {"event": "completed", "jobId": n, "returnvalue": result})
    pipeline.execute()
    events = own(attach_queue_events("mail", connection=server.url, last_event_id="0", log_jobs=False))
    ids = []
    events.on("completed", lambda args, _: ids.append(int(args["jobId"])))

    await eventually(lambda: len(ids) == 3150, 30)
    assert ids == list(range(3150))
    assert len(await events.wait_for("3149", 30)) == 200_000


async def test_a_reader_that_is_behind_has_its_next_page_on_the_way_while_its_listeners_run(start_server, own):
    server, ranges = start_server(), []
    events = own(attach_queue_events("mail", connection=server.url, log_jobs=False))
    await events.ready()

    def count_ranges():
        return server.admin.info("commandstats")["cmdstat_xrange"]["calls"]

    def block_the_loop(*_):
        wait_until(lambda: count_ranges() > 3, 30)
        ranges.append(count_ranges())

    pipeline = server.admin.pipeline()
    for n in range(100):
        pipeline.xadd("bull:mail:events", {"event": "added", "jobId": n}, id=f"1-{n}")
    pipeline.execute()
    events.once("added", block_the_loop)
    await eventually(lambda: ranges, 30)
    assert ranges == [4]  # Each page takes two: one looks for a gap, and one reads.


@pytest.mark.parametrize("seed", range(3))
async def test_a_live_reader_gets_each_event_once_as_bursts_change_in_size_and_pace(start_server, own, seed):
    server = start_server("--client-output-buffer-limit", "normal", 2 * PAGE_BYTES, 0, 0)
    dice, log, millisecond, count = random.Random(seed), Recorder(), 1, 0
    events = own(attach_queue_events("mail", connection=server.url, log_jobs=False, logger=log))
    record = heard(events, "added")
    await events.ready()

    for sizes in [[1] * dice.choice([1, 9, 10, 11, 300]) for _ in range(12)] + [[1] * 20 + [200_000] * 100, [1] * 50]:
        pipeline = server.admin.pipeline()
        for size in sizes:
            millisecond += dice.choice([1, 2, 49, 50, 51, 5000])
            fields = {"event": "added", "jobId": count, "name": "x" * size}
            pipeline.xadd("bull:mail:events", fields, id=f"{millisecond}-0")
            count += 1
        pipeline.execute()
        await asyncio.sleep(dice.choice([0, 0.005]))

    await eventually(lambda: len(record) >= count, 30)
    assert [int(args["jobId"]) for _, args in record] == list(range(count))
    assert log.events("error") == log.events("warning") == []


@pytest.mark.parametrize("small_first", [0, 20])
async def test_a_sudden_burst_of_large_events_is_not_asked_for_again_and_again(start_server, own, small_first):
    server = start_server("--client-output-buffer-limit", "normal", 2 * PAGE_BYTES, 0, 0)
    log = Recorder()
    events = own(attach_queue_events("mail", connection=server.url + "?socket_timeout=600", logger=log))
    record = heard(events, "added")
    await events.ready()
    pipeline = server.admin.pipeline()
    for n in range(small_first + 100):
        name = "x" * (1 if n < small_first else 200_000)
        pipeline.xadd("bull:mail:events", {"event": "added", "jobId": n, "name": name}, id=f"1-{n}")
    pipeline.execute()

    await eventually(lambda: len(record) >= small_first + 100, 30)
    assert [int(args["jobId"]) for _, args in record] == list(range(small_first + 100))
    assert log.events("error") == []
    assert small_first or log.events("warning") == []


async def test_a_page_that_is_always_refused_is_reported_once(start_server, own):
    server, log = start_server(), Recorder()
    events = own(attach_queue_events("mail", connection=server.url, logger=log))
    record = heard(events, "added")
    await events.ready()
    server.admin.execute_command("ACL", "SETUSER", "default", "-@scripting")
    pipeline = server.admin.pipeline()
    for n in range(50):
        pipeline.xadd("bull:mail:events", {"event": "added", "jobId": n})
    pipeline.execute()

    await eventually(lambda: server.admin.info("errorstats").get("errorstat_NOPERM", {"count": 0})["count"] >= 4, 25)
    assert log.events("error") == ["events.error"]
    server.admin.execute_command("ACL", "SETUSER", "default", "+@scripting")
    await eventually(lambda: len(record) == 50, 25)


async def test_a_stream_that_breaks_while_it_is_behind_stops_no_other_reader(client, own, raw, server):
    good, bad = (own(attach_queue_events(name, connection=client, logger=Recorder())) for name in ("good", "bad"))
    record, errors = heard(good, "added"), []
    good.on("error", errors.append)
    bad.on("error", lambda error: errors.append("bad"))
    await asyncio.gather(good.ready(), bad.ready())
    pipeline = server.admin.pipeline()
    for n in range(50):
        pipeline.xadd("bull:bad:events", {"event": "added", "jobId": n})
    bad.once("added", lambda *_: server.admin.set("bull:bad:events", "not a stream"))
    pipeline.execute()

    await eventually(lambda: errors, 30)
    await raw.xadd("bull:good:events", {"event": "added"})
    await eventually(lambda: record, 30)
    assert errors == ["bad"]


async def test_many_large_results_are_read_in_bounded_pages(start_server, own):
    server = start_server("--client-output-buffer-limit", "normal", 2 * PAGE_BYTES, 0, 0)
    queue = own(create_queue("mail", server.url))
    jobs = await queue.addBulk([{"name": "send", "data": "x" * 200_000}] * 80)
    await run_until_empty(queue, echo)
    events = own(attach_queue_events(queue))
    assert set(await asyncio.gather(*(events.wait_for(job, 30) for job in jobs))) == {"x" * 200_000}


async def test_a_reader_with_nothing_to_log_or_tell_sends_nothing(proxy, own):
    events = own(attach_queue_events("mail", connection=proxy.url, log_jobs=False))
    assert (len(asyncio.all_tasks()), events.running, proxy.accepted) == (1, False, 0)


async def test_a_closed_reader_can_be_entered_again(mail):
    events = attach_queue_events(mail)
    record = heard(events, "added")
    for count in (1, 2):
        async with events:
            job = await mail.add("send", count)
            await run_until_empty(mail, echo)
            assert await events.wait_for(job) == count
            await eventually(lambda count=count: len(record) == count)


async def test_a_listener_can_ask_for_one_job(mail, own):
    events, calls = own(attach_queue_events(mail)), []
    events.on("added", lambda args, _: calls.append(args["jobId"]), job_id="2")
    events.off("added", events.on("added", calls.append, job_id="1"), job_id="1")
    record = heard(events, "added")
    await mail.addBulk([{"name": "send"}] * 3)
    await eventually(lambda: len(record) == 3)
    assert calls == ["2"]
