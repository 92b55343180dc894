import asyncio
import json
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from queue import SimpleQueue

import pytest
from pydantic import BaseModel, field_validator
from structlog.contextvars import bound_contextvars

from oneunit_redis import (
    ClosedError,
    InvalidPayloadError,
    JobFailedError,
    QueueFullError,
    UnavailableError,
    WaitTimeoutError,
    create_jobs,
)
from tests.contracts.app import Email, Receipt
from tests.support.scripts import run_python


async def test_many_threads_each_get_their_own_result_on_at_most_one_socket_each(proxy, own, jobs):
    jobs.queue("emails", payload=Email).handler(lambda email: Receipt(email.to_address), concurrency=4)
    emails = own(create_jobs(proxy.url)).queue("emails", payload=Email, result=Receipt)
    proxy.delay = 0.02
    with ThreadPoolExecutor(16) as pool:
        handles = list(pool.map(lambda n: emails.sync.enqueue(Email(str(n))), range(160)))
        assert proxy.accepted <= 16
        proxy.delay = 0
        await jobs.start()
        results = await asyncio.to_thread(lambda: list(pool.map(lambda handle: handle.result(20), handles)))
    assert results == [Receipt(str(n)) for n in range(160)]


def attempt_from_threads(contract, count):
    with ThreadPoolExecutor(count) as pool:
        return [each.exception() for each in [pool.submit(contract.sync.enqueue, n) for n in range(count)]]


async def test_threads_that_share_a_write_fill_a_queue_exactly(jobs, raw):
    errors = attempt_from_threads(jobs.queue("numbers", payload=int, max_length=7), 32)
    assert [type(error) for error in errors if error] == [QueueFullError] * 25
    assert await raw.llen("bull:numbers:wait") == 7


async def test_each_thread_learns_of_an_outage_and_the_next_call_works(proxy, own):
    numbers = own(create_jobs(proxy.url + "?socket_timeout=2")).queue("numbers", payload=int)
    proxy.refuse()
    assert all(isinstance(error, UnavailableError) for error in attempt_from_threads(numbers, 8))
    proxy.restore()
    assert numbers.sync.enqueue(1).id == "1"


async def test_a_wait_that_a_signal_interrupts_holds_up_no_later_call(jobs):
    numbers = jobs.queue("numbers", payload=int)
    handle = numbers.sync.enqueue(1)
    before = signal.signal(signal.SIGUSR1, lambda *_: 1 / 0)
    try:
        with pytest.raises(ZeroDivisionError):
            threading.Timer(0.1, signal.pthread_kill, (threading.get_ident(), signal.SIGUSR1)).start()
            handle.result(30)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert [numbers.sync.enqueue(n).id for n in range(3)] == ["2", "3", "4"]


async def test_the_callers_code_runs_in_its_own_thread_and_its_correlation_id_travels(jobs, raw):
    threads = set()

    def noted(value):
        threads.add(threading.current_thread())
        return value

    class Note(BaseModel):
        text: str
        check = field_validator("text")(noted)

    notes = jobs.queue("notes", payload=Note)
    with bound_contextvars(correlation_id="request-7"):
        ids = [notes.sync.enqueue(Note(text="a")).id]
        ids += notes.sync.fan_out((Note(text=t) for t in "b"), key="k", item_key=lambda note: noted(note.text)).ids
        ids += notes.sync.fan_out_batches(["c", "d"], lambda batch: Note(text=batch[0]), key="k").ids
    assert threads == {threading.current_thread()}
    opts = [json.loads(await raw.hget(f"bull:notes:{id}", "opts")) for id in ids]
    assert [each["correlationId"] for each in opts] == ["request-7"] * 3


async def test_errors_reach_the_thread_and_a_thread_can_close_everything(jobs):
    emails = jobs.queue("emails", payload=Email, job_options={"attempts": 1})
    emails.handler(lambda email: 1 / 0)
    with pytest.raises(InvalidPayloadError, match="copies"):
        emails.sync.enqueue(Email("a", None))
    handle = emails.sync.enqueue(Email("a"))
    with pytest.raises(WaitTimeoutError):
        handle.result(0.01)
    await jobs.start()
    with pytest.raises(JobFailedError, match="division"):
        await asyncio.to_thread(emails.sync.handle(handle.id).result, 10)
    await asyncio.to_thread(jobs.sync.close)
    assert jobs.workers[0].closed
    with pytest.raises(ClosedError):
        emails.sync.enqueue(Email("a"))


async def test_it_works_after_a_fork_and_across_event_loops_and_carries_the_trace(jobs, url, raw):
    jobs.queue("doubles", payload=int).handler(lambda n: 2 * n)
    await jobs.start()
    program = """
import asyncio, os, threading
from opentelemetry import trace
from opentelemetry.sdk.trace import SpanProcessor, TracerProvider
from oneunit_redis import create_jobs

jobs = create_jobs()
doubles = jobs.queue("doubles", payload=int, result=int)

def check(n):
    assert doubles.sync.enqueue(n).result(20) == 2 * n

async def check_async(n):
    assert await (await doubles.enqueue(n)).result(20) == 2 * n

check(1)
if not (child := os.fork()):
    check(2)
    jobs.sync.close()
    os._exit(0)
check(3)
assert os.waitpid(child, 0)[1] == 0
asyncio.run(check_async(4))
asyncio.run(check_async(5))

class Exporter(SpanProcessor):
    def on_end(self, span):
        threads.append(threading.current_thread().name)

threads, provider = [], TracerProvider()
provider.add_span_processor(Exporter())
trace.set_tracer_provider(provider)
with trace.get_tracer("app").start_as_current_span("request") as span:
    check(6)
assert threads == ["MainThread"] * 2
print(f"{span.get_span_context().trace_id:032x}")
jobs.sync.close()
"""
    printed = await asyncio.to_thread(run_python, "-c", program, url=url)
    assert printed.split()[-1] in json.loads(await raw.hget("bull:doubles:6", "opts"))["tm"]


def test_an_async_handler_that_a_sync_start_runs_may_make_sync_calls(url):
    added, jobs, others = SimpleQueue(), create_jobs(url), create_jobs(url)
    numbers, copies = jobs.queue("numbers", payload=int), others.queue("copies", payload=int)
    with others.sync, jobs.sync, ThreadPoolExecutor(12) as pool:

        @numbers.handler
        async def copy(count: int) -> None:
            first = copies.sync.enqueue(0)  # This has to connect.
            added.put([first, *pool.map(copies.sync.enqueue, range(count), timeout=30)])

        jobs.sync.start()
        numbers.sync.enqueue(100)
        assert len({handle.id for handle in added.get(timeout=30)}) == 101
