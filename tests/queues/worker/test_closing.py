"""Pausing and closing."""

import asyncio
import signal
import threading
from contextlib import suppress

import pytest

from oneunit_redis import ClosedError, create_queue, create_worker, shutdown
from tests.queues.worker.rig import SHORT_LOCKS, Gate, echo, program, stays
from tests.support.waiting import eventually


async def test_close_lets_running_jobs_finish_and_takes_no_more(rig, raw):
    await rig.fill(5)
    worker = rig.worker(gate := Gate(), concurrency=2)
    await gate.holds(2)
    closing = [asyncio.create_task(each) for each in (worker.close(), worker.close(), worker.run())]
    await stays(lambda: not any(task.done() for task in closing), 0.05)
    gate.open()
    await asyncio.gather(*closing)
    await worker.close()
    await rig.until(completed=2, waiting=3, timeout=0)
    assert rig.heard["closing"] == rig.heard["closed"] == [()]
    assert worker.closed and worker.alive and not worker.isRunning()
    with pytest.raises(ClosedError):
        worker.start()


async def test_close_leaves_no_task_thread_connection_or_lock(rig, raw, client):
    await rig.fill(20)
    await client.ping()
    connections, tasks = len(await raw.client_list()), asyncio.all_tasks()
    worker = rig.worker(lambda job: job.log("row"), client, concurrency=5, timeout=30, **SHORT_LOCKS)
    await rig.until(completed=20)
    await worker.close()
    assert asyncio.all_tasks() == tasks
    assert not [thread for thread in threading.enumerate() if thread.name == "oneunit-redis q"]
    assert not await raw.keys("*:lock")

    async def as_before():
        return len(await raw.client_list()) == connections

    await eventually(as_before)


async def test_jobs_past_the_deadline_go_back_in_their_order_with_no_attempt_used(rig, raw):
    async def processor(job):
        try:
            await gate(job)
        finally:
            await asyncio.sleep(0.01 * (job.data % 3))  # So they end in another order.

    gate = Gate()
    jobs = await rig.fill(10)
    worker = rig.worker(processor, concurrency=7)
    await gate.holds(7)
    await worker.close(timeout=0.05)
    assert await rig.waiting() == list(range(10))
    assert (await rig.stored(jobs[0])).attemptsMade == 0
    assert not await raw.keys("*:lock") and not rig.heard["failed"] and not rig.log.events("warning")


@pytest.mark.parametrize("stop", ["close", "force", "pause"])
async def test_jobs_on_their_way_when_it_stops_go_back_in_their_order(rig, proxy, stop):
    await rig.fill(12)
    worker = rig.worker(gate := Gate(), proxy.url)
    await gate.holds()
    proxy.delay = 0.2
    worker.concurrency = 9
    await rig.until(active=9)
    stopping = asyncio.create_task(worker.pause() if stop == "pause" else worker.close(force=stop == "force"))
    if stop != "force":
        gate.open()
    await stopping
    assert gate.started == [0]
    assert await rig.waiting() == list(range(0 if stop == "force" else 1, 12))


async def test_a_second_close_can_bring_the_deadline_nearer(rig):
    await rig.add()
    worker = rig.worker(gate := Gate())
    await gate.holds()
    await asyncio.wait_for(asyncio.gather(worker.close(), worker.close(timeout=0.05), worker.close(timeout=99)), 15)
    await rig.until(waiting=1, timeout=0)


@pytest.mark.parametrize("call", ["close", "run"])
async def test_cancelling_close_or_run_hands_the_jobs_back(rig, call):
    await rig.add()
    worker = rig.worker(gate := Gate())
    await gate.holds()
    with pytest.raises(TimeoutError):
        await asyncio.wait_for(getattr(worker, call)(), 0.05)
    await rig.told("closed")
    await rig.until(waiting=1, timeout=0)


@pytest.mark.parametrize("how", [lambda worker: worker.close(), shutdown], ids=["close", "shutdown"])
@pytest.mark.parametrize("caller", ["handler", "listener"])
async def test_a_handler_or_a_listener_can_close_its_own_worker(rig, caller, how):
    returned = []

    async def close(*_):
        await how(worker)
        returned.append(True)

    await rig.add()
    worker = rig.worker(close if caller == "handler" else echo)
    if caller == "listener":
        worker.on("completed", close)
    await asyncio.wait_for(worker.run(), 15)
    await rig.until(completed=1, timeout=0)
    assert returned


async def test_a_worker_that_never_ran_or_has_only_just_started_closes(rig):
    await rig.add()
    for autorun in (False, True):
        worker = rig.worker(echo, autorun=autorun)
        await worker.close()
        await worker.run()
        assert worker.closed
    await rig.until(waiting=1, timeout=0)


@pytest.mark.parametrize(("fault", "busy"), [("refuse", False), ("go_silent", True)])
async def test_close_ends_in_time_with_redis_down(rig, proxy, fault, busy):
    await rig.fill(int(busy))
    worker = rig.worker(Gate(), proxy.url)
    await rig.told("active" if busy else "drained")
    getattr(proxy, fault)()
    await asyncio.wait_for(worker.close(timeout=0.1 if busy else None), 15)
    assert ("worker.jobs_left" in rig.log.events("warning")) == busy


async def test_a_handler_that_ignores_cancellation_does_not_hold_up_close(rig):
    released = asyncio.Event()

    async def stubborn(job):
        while not released.is_set():
            with suppress(asyncio.CancelledError):
                await released.wait()

    await rig.add()
    worker = rig.worker(stubborn)
    await rig.told("active")
    await asyncio.wait_for(worker.close(force=True), 15)
    released.set()
    await stays(lambda: not rig.heard["completed"], 0.05)
    await rig.until(waiting=1, timeout=0)
    assert "job.abandoned" in rig.log.events("warning")


async def test_pause_waits_for_running_jobs_and_resume_carries_on(rig):
    await rig.fill(3)
    worker = rig.worker(gate := Gate())
    await gate.holds()
    pausing = asyncio.create_task(worker.pause())
    await stays(lambda: worker.isPaused() and not pausing.done(), 0.05)
    gate.open()
    await pausing
    await stays(lambda: gate.started == [0], 0.05)
    worker.resume()
    await rig.until(completed=3)
    assert rig.heard["paused"] == rig.heard["resumed"] == [()]


async def test_resuming_ends_a_pause_that_is_still_waiting(rig):
    await rig.add()
    worker = rig.worker(gate := Gate())
    await gate.holds()
    pausing = asyncio.create_task(worker.pause())
    await asyncio.sleep(0)
    worker.resume()
    await asyncio.wait_for(pausing, 15)
    gate.open()


async def test_a_handler_can_pause_its_own_worker(rig):
    await rig.fill(2)
    worker = rig.worker(lambda job: worker.pause())
    await rig.until(completed=1, waiting=1)


@pytest.mark.parametrize("stop", ["close", "pause"])
async def test_a_worker_that_stops_passes_on_a_delayed_job_that_only_it_knew_of(rig, stop, no_polling):
    first = rig.worker(echo)
    await rig.told("drained")
    await asyncio.sleep(0.05)
    second = rig.worker(echo)
    await rig.told("drained", 2)
    await asyncio.sleep(0.05)
    await rig.add(delay=400)
    await asyncio.sleep(0.05)
    await getattr(first, stop)()
    await rig.told("completed")
    assert second.alive


async def test_closing_the_worker_of_an_obliterated_queue_leaves_no_key(rig, raw):
    worker = rig.worker(echo)
    await rig.add()
    await rig.told("completed")
    await eventually(lambda: raw.exists("bull:q:stalled-check"))  # That check writes the meta key too.
    await rig.queue.obliterate()
    await worker.close()
    assert await raw.keys() == []


@pytest.mark.parametrize("moment", ["running", "claiming", "closing"])
async def test_a_loop_that_ends_with_the_worker_open_hands_every_job_back(rig, proxy, moment):
    async def main():
        worker = create_worker("q", gate := Gate(), proxy.url, concurrency=2, logger=rig.log)
        await gate.holds(2)
        if moment == "claiming":
            proxy.delay = 0.2
            worker.concurrency = 6
            await rig.until(active=6)
        elif moment == "closing":
            main.closing = asyncio.create_task(worker.close())
            await asyncio.sleep(0.02)
        return worker

    await rig.fill(8)
    worker = await asyncio.to_thread(asyncio.run, main())
    assert await rig.waiting() == list(range(8))
    assert worker.closed and not rig.log.events("error")


async def test_a_loop_that_is_closed_under_the_worker_lets_its_locks_lapse(rig, url, raw):
    source = """
        import asyncio, sys, time
        from oneunit_redis import create_worker

        async def main():
            started = asyncio.Event()
            async def processor(job):
                started.set()
                await asyncio.sleep(60)
            worker = create_worker("q", processor, sys.argv[1], lock_duration=0.3)
            await started.wait()
            return worker

        loop = asyncio.new_event_loop()
        worker = loop.run_until_complete(main())
        loop.close()
        time.sleep(60)
    """
    await rig.add()
    with program(source, url):
        await rig.until(active=1)

        async def lapsed():
            return not await raw.exists("bull:q:1:lock")

        await eventually(lapsed)


async def test_ctrl_c_hands_the_jobs_back_and_exits_with_nothing_unclosed(rig, url):
    source = """
        import asyncio, signal, sys
        from oneunit_redis import create_worker

        async def processor(job):
            await asyncio.sleep(60)

        async def main():
            create_worker("q", processor, sys.argv[1], concurrency=2)
            await asyncio.Event().wait()

        signal.signal(signal.SIGINT, signal.default_int_handler)
        try:
            asyncio.run(main())
        except KeyboardInterrupt:
            pass
    """
    await rig.fill(3)
    with program(source, url) as process:
        await rig.until(active=2)
        process.send_signal(signal.SIGINT)
        assert await asyncio.to_thread(process.wait, 10) == 0
        assert process.output.read_text() == ""
    assert await rig.waiting() == [0, 1, 2]


@pytest.mark.parametrize(("ends", "state"), [(False, "waiting"), (True, "completed")])
async def test_a_worker_that_closes_on_half_open_sockets_still_stores_its_jobs(url, proxy, own, ends, state):
    started, release = asyncio.Event(), asyncio.Event()

    async def handler(job):
        started.set()
        await release.wait()

    job = await own(create_queue("q", url)).add("job", {})
    worker = create_worker("q", handler, proxy.url)
    await started.wait()
    proxy.go_half_open()
    if ends:
        release.set()
    await shutdown(worker, timeout=0.5)
    assert await job.getState() == state


async def test_the_last_sweep_does_not_lengthen_a_close_on_a_silent_server(url, proxy, own, monkeypatch):
    monkeypatch.setattr("oneunit_redis.queues.sweeper._INTERVAL", 3600)
    job = await own(create_queue("q", url)).add("job", {})
    worker, completed = create_worker("q", echo, proxy.url + "?socket_timeout=600"), asyncio.Event()
    worker.on("completed", lambda *_: completed.set())
    await completed.wait()
    worker.backend.sweeper.is_due(1)  # A sweep is now owed, whenever the worker's first one ran.
    proxy.go_silent()
    await asyncio.wait_for(worker.close(force=True), 30)
    assert await job.getState() == "completed"
