"""What we rely on in the bullmq package, and that programs written for it still run."""

import enum
import inspect
import time
from pathlib import Path

import bullmq
import bullmq.job
import pytest
from bullmq.backends import RedisBackend
from bullmq.scripts import Scripts
from structlog.contextvars import bound_contextvars

import oneunit_redis
from oneunit_redis import attach_queue_events, create_flow_producer, create_queue, create_worker, run_until_empty
from oneunit_redis.queues import log_context, names, scripts
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.scheduler import JobScheduler
from tests.queues.worker.rig import stock_worker
from tests.support.waiting import Recorder, eventually

SCRIPTS = """
    addDelayedJob-6 addJobScheduler-11 addLog-2 addParentJob-6 addPrioritizedJob-9 addStandardJob-9 changeDelay-4
    changePriority-7 cleanJobsInSet-3 drain-5 extendLock-2 extendLocks-1 getCounts-1 getCountsPerPriority-2
    getJobScheduler-1 getMetrics-2 getRanges-1 getRateLimitTtl-2 getStateV2-8 isFinished-3 isMaxed-2
    moveJobFromActiveToWait-9 moveJobsToWait-8 moveStalledJobsToWait-9 moveToActive-11 moveToDelayed-11
    moveToFinished-14 moveToWaitingChildren-7 obliterate-2 pause-7 promote-9 removeChildDependency-1
    removeDeduplicationKey-1 removeJob-2 removeJobScheduler-3 removeUnprocessedChildren-2 reprocessJob-9 retryJob-11
    updateData-1 updateJobScheduler-12 updateProgress-3
""".split()  # noqa: SIM905
OURS = (oneunit_redis.Queue, oneunit_redis.Job, oneunit_redis.FlowProducer, oneunit_redis.QueueEvents)


def parameters(function):
    return list(inspect.signature(function).parameters)


def test_each_script_still_takes_as_many_keys_and_compiles_inside_ours(server):
    shipped = {path.stem for path in Path(bullmq.__file__).with_name("commands").glob("*.lua")}
    assert shipped >= set(SCRIPTS)
    ours = [path.stem for path in scripts._OURS.glob("*.lua") if '@include "prelude"' in path.read_text()]
    for name in (*(each.partition("-")[0] for each in SCRIPTS), *ours):
        assert server.admin.script_load(scripts.script(name).source) == scripts.script(name).sha


def test_the_private_names_that_we_use_are_unchanged():
    assert bullmq.job.optsEncodeMap == {
        "failParentOnFailure": "fpof",
        "continueParentOnFailure": "cpof",
        "ignoreDependencyOnFailure": "idof",
        "removeDependencyOnFailure": "rdof",
        "keepLogs": "kl",
        "deduplication": "de",
    }
    assert bullmq.job.optsFromJSON({"kl": 1, "other": 2}) == {"keepLogs": 1, "other": 2}
    assert parameters(Scripts) == ["prefix", "queueName", "redisConnection"]
    assert parameters(Scripts.encodeOpts) == parameters(Scripts.finishedErrors) == ["self", "opts"]
    assert parameters(bullmq.JobScheduler) == ["queue", "repeat_strategy"]


def test_the_variable_that_we_set_is_the_one_that_structlog_binds():
    with bound_contextvars(correlation_id="a"):
        assert log_context.CORRELATION_ID.get() == "a"
    assert log_context.CORRELATION_ID.get() is ...


@pytest.mark.parametrize(
    ("ours", "stock"),
    [
        *((ours, getattr(bullmq, ours.__name__)) for ours in (*OURS, JobScheduler)),
        (Backend, RedisBackend),
    ],
)
def test_our_methods_take_the_arguments_of_those_that_they_override(ours, stock):
    assert issubclass(ours, stock)
    for name, method in inspect.getmembers(stock, inspect.isfunction):
        if not name.startswith("_"):
            assert parameters(getattr(ours, name))[: len(parameters(method))] == parameters(method), name


async def test_our_objects_have_the_attributes_that_the_skipped_constructors_set(mail, own, url):
    stock = own(bullmq.Queue("mail", {"connection": url}))
    pairs = [
        (mail, stock),
        (mail.backend, stock.backend),
        (await mail.add("send"), await stock.add("send", {})),
        (own(attach_queue_events(mail)), own(bullmq.QueueEvents("mail", {"connection": url, "autorun": False}))),
    ]
    for ours, theirs in pairs:
        assert [name for name in vars(theirs) if not name.startswith("_") and not hasattr(ours, name)] == []
    assert set(stock.keys) - {""} <= names.OWN_KEYS


async def test_the_inherited_methods_that_no_other_test_calls_work(anywhere, own):
    job = await anywhere.add("send")
    await anywhere.addBulk([{"name": "send"}] * 150)

    assert await anywhere.trimEvents(10) > 0
    assert await anywhere.removeDeprecatedPriorityKey() == 0
    assert await anywhere.get_workers() == []
    assert await anywhere.get_workers_count() == 0
    assert (await job.isInList("wait"), await job.isInZSet("failed")) == (True, False)
    assert await oneunit_redis.Job.addJobLog(anywhere, job.id, "row") == 1
    assert oneunit_redis.Job.fromJSON(anywhere, await anywhere.client.hgetall(anywhere.toKey("1")), "1").name == "send"
    job.updateStacktrace()
    assert len(job.stacktrace) == 1

    flows, entries = own(create_flow_producer(anywhere.client)), []
    leaf = {"name": "part", "queueName": anywhere.name}
    await flows.waitUntilReady()
    await flows.addNodes([leaf | {"children": [leaf]}], entries)
    assert [entry["is_parent"] for entry in entries] == [True, False]


async def test_a_stock_job_object_works_on_our_queue(anywhere, own):
    await anywhere.add("send", {"to": "a"}, {"delay": 60_000, "attempts": 2, "backoff": 0})
    job = await bullmq.Job.fromId(anywhere, "1")
    assert (type(job), job.data, await job.isDelayed()) == (bullmq.Job, {"to": "a"}, True)
    assert await bullmq.Job.fromId(anywhere, "2") is None

    await job.updateData({"to": "b"})
    await job.updateProgress(5)
    await job.log("row")
    await job.promote()
    await job.changePriority({"priority": 2})
    assert await job.getState() == "prioritized"
    worker = own(create_worker(anywhere.name, None, anywhere.client))
    await worker.getNextJob("token")
    await job.moveToFailed(ValueError("again"), "token")
    assert (await worker.getNextJob("token")).data == {"to": "b"}
    await job.moveToCompleted("sent", "token")

    assert await own(attach_queue_events(anywhere)).wait_for(job) == "sent"
    await job.retry("completed")
    await job.remove()
    assert await anywhere.getJobs() == []


async def test_jobs_pass_both_ways_between_us_and_the_bullmq_package(mail, own, url):
    async def double(job, token):
        return job.data * 2

    events = own(attach_queue_events(mail))
    theirs = await own(bullmq.Queue("mail", {"connection": url})).add("send", 1, {"priority": 1})
    await run_until_empty(mail, double)
    ours = await mail.add("send", 2)
    with stock_worker(url):
        assert [await events.wait_for(job, 30) for job in (theirs, ours)] == [2, 4]


async def test_a_job_in_steps_adds_children_waits_for_them_and_delays_itself(mail, own, url):
    parts = own(create_queue("parts", url))
    Step = enum.IntEnum("Step", "SPLIT REST JOIN")

    async def in_steps(job: bullmq.Job, token: str):
        if job.data["step"] == Step.SPLIT:
            for size in (2, 3):
                await parts.add("part", size, {"parent": {"id": job.id, "queue": job.queueQualifiedName}})
            await job.updateData({"step": Step.REST})
        if await job.moveToWaitingChildren(token, {}):
            raise bullmq.WaitingChildrenError
        if job.data["step"] == Step.REST:
            await job.updateData({"step": Step.JOIN})
            await job.moveToDelayed(time.time() * 1000 + 60_000, token)
            raise bullmq.DelayedError
        return sum((await job.getChildrenValues()).values())

    await mail.add("whole", {"step": Step.SPLIT})
    assert await run_until_empty(mail, in_steps) == ([], [])
    await run_until_empty(parts, lambda job: job.data)
    assert [(job.returnvalue, job.attemptsMade) for job in (await run_until_empty(mail, in_steps)).completed] == [
        (5, 1)
    ]


async def test_a_program_in_the_style_of_bullmqs_guide_needs_only_our_constructors(url, monkeypatch):
    monkeypatch.setenv("REDIS_URL", url)
    queue, painted, completed = create_queue("Paint"), [], []

    async def process(job, job_token):
        painted.append(job.data["room"])
        await job.updateProgress(100)
        if job.name == "mould":
            raise bullmq.UnrecoverableError("too damp")

    await queue.add("wall", {"room": "hall"}, {"priority": 9, "removeOnComplete": {"age": 3600, "count": 10}})
    await queue.add("wall", {"room": "attic"}, {"delay": 5000, "deduplication": {"id": "attic", "ttl": 5000}})
    await queue.add("mould", {"room": "cellar"}, {"attempts": 3, "backoff": {"type": "exponential", "delay": 1000}})
    await queue.addBulk([{"name": "wall", "data": {"room": "porch"}, "opts": {"lifo": True, "jobId": "porch"}}])
    assert await queue.getJobCounts("wait", "completed", "failed") == {"wait": 2, "completed": 0, "failed": 0}

    worker = create_worker("Paint", process, logger=Recorder())
    worker.on("completed", lambda job, result: completed.append(job.id))
    await eventually(lambda: len(completed) == 2)
    await worker.close()

    assert painted == ["porch", "cellar", "hall"]
    assert {job.id for job in await queue.getJobs(["completed"], 0, 100, True)} == set(completed)
    await queue.drain(delayed=True)
    await queue.obliterate(force=True)
    await queue.close()
