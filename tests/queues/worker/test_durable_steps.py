"""Steps, sleeps and children that a handler does not repeat, and timeouts by job name."""

import asyncio
import threading
from datetime import date

import pytest

from oneunit_redis import JobStateError
from tests.queues.worker.rig import Rig, echo
from tests.support.node import run_node
from tests.support.waiting import eventually

CHILDREN = [{"name": "double", "data": n} for n in range(12)]


async def order_async(job):
    if job.name == "double":
        return job.data * 2
    first = await job.step("plain", lambda: job.attemptsStarted)
    day = await job.step("async", asyncio.sleep, 0, result=date(2030, 1, 2))
    if job.attemptsMade == 0:
        raise RuntimeError("once")
    try:
        await job.sleep("nap", 0.01)
    except Exception:
        await job.log("undone")
    return [first, day, await job.run_children("doubles", CHILDREN), await job.run_children("none", [])]


def order_plain(job):
    if job.name == "double":
        return job.data * 2
    first = job.step("plain", lambda: job.attemptsStarted)
    day = job.step("async", asyncio.sleep, 0, result=date(2030, 1, 2))
    if job.attemptsMade == 0:
        raise RuntimeError("once")
    job.sleep("nap", 0.01)
    return [first, day, job.run_children("doubles", CHILDREN), job.run_children("none", [])]


async def check_order(rig, processor, **options):
    job = await rig.add({"order": 1}, attempts=2)
    rig.worker(processor, max_started_attempts=2, **options)
    await eventually(job.isCompleted, 50)
    stored = await rig.stored(job)
    assert stored.returnvalue == [1, "2030-01-02", [*range(0, 24, 2)], []]
    assert (stored.data, stored.attemptsMade, stored.attemptsStarted) == ({"order": 1}, 2, 4)
    assert list(stored.steps) == ["plain", "async", "nap", "doubles", "none"]
    await rig.until(completed=13, failed=0)
    assert (rig.heard["error"], len(rig.heard["failed"]), (await rig.queue.getJobLogs(job.id))["count"]) == ([], 1, 0)


@pytest.mark.parametrize("processor", [order_async, order_plain])
async def test_a_handler_goes_on_where_it_left_off(any_url, own, processor):
    await check_order(Rig(any_url, own, "{q}"), processor)


@pytest.mark.parametrize("processor", [order_async, order_plain])
async def test_so_does_one_in_a_child_process(rig, processor):
    await check_order(rig, processor, executor="process")


def tell_context(job):
    if job.name == "child":
        return job.opts.get("context")
    own = {"context": {"user": "bob"}}
    return job.run_children("both", [{"name": "child"}, {"name": "child", "opts": own}])


@pytest.mark.parametrize("executor", ["thread", "process"])
async def test_children_take_their_parents_context(rig, executor):
    job = await rig.add(context={"tenant": "acme", "user": "ada"})
    rig.worker(tell_context, executor=executor)
    await eventually(job.isCompleted, 50)
    assert (await rig.stored(job)).returnvalue == [{"tenant": "acme", "user": user} for user in ("ada", "bob")]


async def test_a_context_of_another_form_from_node_stays_with_the_parent(rig, url):
    await run_node("await new Queue('q', { connection }).add('parent', {}, { context: { tenant: 7 } })", url)
    rig.worker(tell_context)
    await rig.until(completed=3)
    assert (await rig.queue.getJob("1")).returnvalue == [None, {"user": "bob"}]


async def test_a_sleeping_job_frees_its_slot_and_can_be_woken(rig):
    async def processor(job):
        if job.data == 0:
            await job.sleep("long", 3600)

    first, _ = await rig.fill(2)
    rig.worker(processor)
    await rig.until(delayed=1, completed=1)
    stored = await rig.stored(first)
    assert stored.attemptsMade == 0
    assert stored.steps["long"]["sleepsUntil"] >= stored.timestamp + 3_600_000
    await first.promote()
    await rig.until(completed=2)


async def test_a_finished_step_survives_a_hand_back(rig):
    calls, reached = [], asyncio.Event()

    async def processor(job):
        await job.step("once", calls.append, 1)
        if job.attemptsStarted == 1:
            reached.set()
            await asyncio.Future()

    await rig.add()
    worker = rig.worker(processor)
    await reached.wait()
    await worker.close(force=True)
    rig.worker(processor)
    await rig.until(completed=1)
    assert calls == [1]


async def test_a_step_is_one_request_and_runs_on_a_full_server(start_server, own):
    server = start_server()
    rig = Rig(server.url, own)

    async def processor(job):
        await job.step("loads the script", int)
        server.admin.config_set("maxmemory", 1)
        server.admin.config_resetstat()
        for n in range(50):
            await job.step(f"step {n}", asyncio.sleep, 0, n)
        return server.admin.info("commandstats")["cmdstat_evalsha"]["calls"]

    await rig.add()
    rig.worker(processor)
    assert 50 <= (await rig.told("completed"))[0][1] < 75  # The worker's own checks make a few.


async def test_a_lost_reply_repeats_nothing(rig, proxy):
    calls = []

    async def processor(job):
        await job.step("loads the script", int)
        if job.attemptsStarted == 1:
            proxy.drop_reply(containing=b"step:charge")
        await job.step("charge", calls.append, 1)
        if job.attemptsStarted == 1:
            proxy.drop_reply(containing=b"step:nap")
        await job.sleep("nap", 0.01)

    await rig.add()
    rig.worker(processor, proxy.url)
    await rig.until(completed=1)
    assert (calls, rig.heard["failed"]) == ([1], [])


@pytest.mark.parametrize(("second", "message"), [(("a", int), "'a' is used twice"), (("b", object), "step 'b'")])
async def test_a_misused_step_fails_the_job_for_good(rig, second, message):
    async def processor(job):
        await job.step("a", int)
        await job.step(*second)

    job = await rig.add(attempts=3)
    rig.worker(processor)
    await rig.until(failed=1)
    stored = await rig.stored(job)
    assert message in stored.failedReason
    assert stored.attemptsMade == 1


async def test_a_step_that_failed_can_be_tried_again_under_its_name(rig):
    async def processor(job):
        with pytest.raises(ValueError, match="invalid"):
            await job.step("parse", int, "x")
        return await job.step("parse", int, "7")

    await rig.add()
    rig.worker(processor)
    assert (await rig.told("completed"))[0][1] == 7


async def test_a_step_is_stored_only_under_the_lock(rig, raw):
    job = await rig.add()
    with pytest.raises(JobStateError, match="only in its handler"):
        await job.step("a", int)
    held = await rig.worker(None).getNextJob("mine")
    await raw.set(f"bull:q:{job.id}:lock", "theirs")
    with pytest.raises(JobStateError):
        await held.step("a", int)
    assert (await rig.stored(job)).steps == {}


async def test_a_cancelled_thread_starts_no_further_step(rig):
    calls, signals, release = [], [], threading.Event()

    def processor(job):
        job.step("first", signals.append, job.signal)
        job.updateProgress(1)
        release.wait(30)
        job.step("second", calls.append, 2)

    job = await rig.add()
    rig.worker(processor)
    await rig.told("progress")
    await rig.queue.cancel(job.id)
    await eventually(lambda: signals[0].aborted)
    release.set()
    await rig.told("failed")
    assert calls == []


@pytest.mark.parametrize("major", [5, 6])
async def test_steps_go_with_a_job_that_node_removes(rig, raw, url, major):
    job = await rig.add()
    rig.worker(lambda job: job.step("a", int))
    await rig.until(completed=1)
    await run_node("await new Queue('q', { connection }).remove(vars.id)", url, major=major, id=job.id)
    assert await raw.keys(f"bull:q:{job.id}*") == []


@pytest.mark.parametrize(("opts", "state"), [({}, "failed"), ({"ignoreDependencyOnFailure": True}, "completed")])
async def test_a_failed_child_fails_its_parent_unless_it_is_optional(rig, opts, state):
    async def processor(job):
        children = [{"name": "n", "queueName": "pages", "data": n, "opts": {"attempts": 1, **opts}} for n in (0, 2)]
        return await job.run_children("pages", children)

    job = await rig.add()
    rig.worker(processor)
    rig.other("pages").worker(lambda job: 4 // job.data)
    await rig.told(state)
    assert (await rig.stored(job)).returnvalue == ([None, 2] if opts else None)


async def test_children_are_not_added_again_by_a_run_that_ended_before_it_could_wait(rig, raw):
    async def processor(job):
        return await job.run_children(
            "c", [{"name": "n", "queueName": "c", "data": 1, "opts": {"removeOnComplete": True}}]
        )

    job, worker = await rig.add(), rig.worker(processor)
    await rig.until(**{"waiting-children": 1})
    await worker.close()
    await raw.hdel(f"bull:q:{job.id}", "step:c")
    children = rig.other("c")
    children.worker(echo)
    await children.told("completed")
    rig.worker(processor)
    assert (await rig.told("completed"))[0][1] == [1]
    assert len(children.heard["active"]) == 1
    assert await children.queue.count() == 0


async def test_each_job_name_can_have_its_own_timeout(rig):
    quick_ended = asyncio.Event()
    await rig.queue.addBulk([{"name": name} for name in ("unlimited", "patient", "quick")])
    worker = rig.worker(lambda job: quick_ended.wait(), concurrency=3, timeout={"quick": 0.05, "patient": 50})
    worker.on("failed", lambda *_: quick_ended.set())
    await rig.told("completed", 2)
    assert [(job.name, str(error)) for job, error in rig.heard["failed"]] == [
        ("quick", "The job timed out after 0.05 s")
    ]
