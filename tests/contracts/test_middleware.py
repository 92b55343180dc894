import asyncio
import os
from contextlib import contextmanager

import pytest

from oneunit_redis import InvalidOptionError, run_until_empty
from tests.contracts.app import Email, note_process, whose_process
from tests.support.waiting import eventually


def recording(name, calls):
    @contextmanager
    def middleware(job):
        calls.append(f"{name} before")
        yield
        calls.append(f"{name} after")

    return middleware


async def test_the_applications_middleware_runs_outside_a_handlers_own(jobs):
    pings, calls = jobs.queue("pings"), []
    pings.handler(lambda: calls.append("handler"), middleware=[recording("own", calls)])
    jobs.use(recording("first", calls))
    jobs.use(recording("second", calls))
    await pings.enqueue(None)
    await run_until_empty(pings)
    assert calls == [
        "first before",
        "second before",
        "own before",
        "handler",
        "own after",
        "second after",
        "first after",
    ]


async def test_middleware_runs_in_the_handlers_child_process(jobs):
    emails = jobs.queue("emails", payload=Email)
    emails.handler(whose_process, executor="process")
    assert jobs.use(note_process) is note_process
    await jobs.start()
    handle = await emails.enqueue(Email("a"))
    child = (await handle.result(50)).message_id.split()[0]
    assert (await emails.queue.getJobLogs(handle.id))["logs"] == [child, "sent"] and child != str(os.getpid())


async def test_an_add_hook_sees_every_way_of_adding_even_on_a_queue_that_is_in_use(jobs):
    numbers, seen = jobs.queue("numbers", payload=int), []
    await numbers.enqueue(0)
    await jobs.flow(numbers.job(0))

    @jobs.on_add
    @contextmanager
    def stamp(call):
        for job in call.jobs:
            job.opts["correlationId"] = f"number {job.data}"
        yield
        seen.extend(job.id for job in call.jobs)

    await numbers.enqueue(1)
    numbers.sync.enqueue(2)
    await numbers.fan_out([3], key="k", item_key=str)
    await jobs.flow(numbers.job(4, children=[numbers.job(5)]))
    assert [(await numbers.queue.getJob(id)).correlationId for id in seen] == [f"number {n}" for n in range(1, 6)]


async def test_bad_or_late_middleware_is_refused(jobs):
    jobs.queue("pings").handler(lambda: None)
    for call, argument, told in [(jobs.use, 5, "must be a function"), (jobs.on_add, 5, "hook")]:
        with pytest.raises(InvalidOptionError, match=told):
            call(argument)
    await jobs.start()
    with pytest.raises(InvalidOptionError, match="before start"):
        jobs.use(note_process)


async def test_a_hook_that_reads_a_payload_of_none_leaves_it_none(jobs):
    numbers, seen = jobs.queue("numbers", payload=int | None), []
    numbers.handler(seen.append)

    @jobs.on_add
    @contextmanager
    def read(call):
        seen.extend(job.data for job in call.jobs)
        yield

    await numbers.enqueue(None)
    await run_until_empty(numbers)
    assert seen == [None, None]


def refuse(_):
    raise KeyError("refused")


async def refuse_async(payloads):
    refuse(payloads)


@pytest.mark.parametrize("handler", [refuse, refuse_async])
async def test_a_batch_handlers_exception_is_raised_in_the_middleware(jobs, handler):
    numbers, raised = jobs.queue("numbers", payload=int, job_options={"attempts": 1}), []
    numbers.handler(handler, batch_size=2)

    @jobs.use
    @contextmanager
    def transaction(batch):
        try:
            yield
        except KeyError:
            raised.extend(job.data for job in batch)
            raise

    await asyncio.gather(numbers.enqueue(1), numbers.enqueue(2))
    await jobs.start()
    await eventually(lambda: sorted(raised) == [1, 2])
