"""When many threads write at once, they share script calls, and each still gets its own result or error."""

import asyncio
import signal
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

from oneunit_redis import OutcomeUnknownError, QueueFullError, ServerFullError, create_queue
from oneunit_redis.client import thread_writes
from oneunit_redis.client.shared_writes import SharedWrites
from oneunit_redis.client.thread_writes import FEW_THREADS, thread_writes_on
from oneunit_redis.runtime.background import sync_loop
from oneunit_redis.runtime.caller import mark_handler
from oneunit_redis.runtime.sync import is_sync, run_sync
from tests.queues.test_full_server import fill
from tests.support.scripts import run_python
from tests.support.waiting import wait_until


@pytest.fixture
def always_share(monkeypatch):
    monkeypatch.setattr(thread_writes, "FEW_THREADS", 0)


@contextmanager
def sync_loop_stopped():
    stopped, go_on = threading.Event(), threading.Event()
    sync_loop().call_soon_threadsafe(lambda: (stopped.set(), go_on.wait()))
    try:
        stopped.wait()
        yield
    finally:
        go_on.set()


def together(function, count):
    """Calls `function(n)` from `count` threads, so that the loop finds all their writes at once. Returns futures."""
    with ThreadPoolExecutor(count) as threads, sync_loop_stopped():
        futures = [threads.submit(function, n) for n in range(count)]
        wait_until(lambda: len(thread_writes_on(sync_loop())._unsent) == count, 30)
    return futures


def doubling(calls):
    """Returns a blocking function that doubles a number through a write, whose items are appended to `calls`."""

    async def write(items, _):
        calls.append(items)
        return [2 * item for item in items]

    shared = SharedWrites(lambda _: None, write)

    async def submit(item, size):
        return await shared.submit(item, size)

    return lambda item, size=1: run_sync(submit(item, size))


def test_a_few_threads_write_for_themselves_and_further_ones_share():
    entered, go_on = threading.Barrier(FEW_THREADS + 1), threading.Event()

    async def write(items, _):
        if items[0] == "slow":
            entered.wait(30)
            go_on.wait(30)
        return ["alone" if is_sync() else "shared"]

    async def submit(item, size=1):
        return await shared.submit(item, size)

    shared = SharedWrites(lambda _: None, write)
    with ThreadPoolExecutor(FEW_THREADS) as threads:
        slow = [threads.submit(run_sync, submit("slow")) for _ in range(FEW_THREADS)]
        entered.wait(30)
        further = run_sync(submit("small")), run_sync(submit("large", 2**20))
        go_on.set()
    assert further == ("shared", "alone")
    assert [each.result() for each in slow] == ["alone"] * FEW_THREADS
    assert run_sync(submit("small")) == "alone"


def test_a_call_takes_a_bounded_number_of_items(always_share):
    futures = together(doubling(calls := []), 70)
    assert [each.result() for each in futures] == list(range(0, 140, 2))
    assert [len(items) for items in calls] == [50, 20]


def test_a_refusal_reaches_only_its_own_thread(always_share, url):
    with create_queue("mail", url, max_length=5).sync as queue:
        futures = together(lambda n: queue.add("send", n), 12)
        assert [type(each.exception()) for each in futures if each.exception()] == [QueueFullError] * 7
        added = {each.result().id: n for n, each in enumerate(futures) if not each.exception()}
        assert {job.id: job.data for job in queue.getWaiting()} == added


def test_each_thread_settles_an_unknown_outcome_with_its_own_job(always_share, proxy, outage):
    with create_queue("mail", proxy.url + "?socket_timeout=3").sync as queue:
        queue.add("warm")
        with outage(b"lost"):
            errors = [each.exception() for each in together(lambda n: queue.add("lost", n), 8)]
        assert {type(error) for error in errors} == {OutcomeUnknownError}
        jobs = [error.sync.retry() for error in errors]
        assert [queue.getJob(job.id).data for job in jobs] == list(range(8))
        assert queue.count() == 9


def test_a_full_server_takes_the_adds_of_handlers_only(always_share, start_server):
    def add(n):
        mark_handler("a worker" if n % 2 else None)
        return queue.add("send", n)

    server = start_server()
    with create_queue("mail", server.url).sync as queue:
        queue.add("warm")
        server.admin.setrange("ballast", 60_000_000, "x")
        fill(server)
        errors = [type(each.exception()) for each in together(add, 6)]
        server.admin.config_set("maxmemory", 0)
    assert errors == [ServerFullError, type(None)] * 3


def test_an_interrupted_thread_sends_nothing_and_holds_up_no_other(always_share):
    def interrupt():
        wait_until(lambda: thread_writes_on(sync_loop())._unsent, 30)
        while not interrupted.wait(0.05):  # A signal that comes just before a wait does not end it.
            signal.pthread_kill(threading.main_thread().ident, signal.SIGUSR1)

    def handler(*_):
        if not interrupted.is_set():
            interrupted.set()
            raise KeyboardInterrupt

    double, interrupted = doubling(calls := []), threading.Event()
    before = signal.signal(signal.SIGUSR1, handler)
    try:
        with ThreadPoolExecutor(1) as thread, sync_loop_stopped():
            thread.submit(interrupt)
            with pytest.raises(KeyboardInterrupt):
                double(1)
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (double(2), calls) == (4, [[2]])


def test_a_thread_that_never_collects_its_answer_holds_up_no_other(always_share):
    double, threads = doubling([]), thread_writes_on(sync_loop())

    class Forgetful(set):
        def discard(self, call):
            pass

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(threads, "_resuming", Forgetful())
        assert [double(n) for n in range(3)] == [0, 2, 4]


def test_a_write_from_the_sync_loop_does_not_wait_for_that_loop(always_share):
    async def on_the_loop():
        return doubling([])(21)

    assert asyncio.run_coroutine_threadsafe(on_the_loop(), sync_loop()).result(30) == 42


FORK = """
import os, threading, time
from oneunit_redis import create_queue
from oneunit_redis.client import thread_writes
from oneunit_redis.runtime.background import sync_loop

thread_writes.FEW_THREADS, queue, go_on = 0, create_queue("mail").sync, threading.Event()
queue.add("warm")
stopped = threading.Event()
sync_loop().call_soon_threadsafe(lambda: (stopped.set(), go_on.wait()))
stopped.wait()
(waiting := threading.Thread(target=queue.add, args=["parent"])).start()
while not thread_writes.thread_writes_on(sync_loop())._unsent:
    time.sleep(0.01)
if not (child := os.fork()):
    queue.add("child")
    os._exit(0)
os.waitpid(child, 0)
go_on.set()
waiting.join()
print(sorted(job.name for job in queue.getWaiting()))
"""


def test_a_forked_child_sends_none_of_its_parents_items(url):
    assert run_python("-W", "ignore::DeprecationWarning", "-c", FORK, url=url) == "['child', 'parent', 'warm']\n"
