import asyncio
import threading
from contextlib import asynccontextmanager, contextmanager, suppress

import pytest

from oneunit_redis import InvalidOptionError, QueueFullError, create_flow_producer, create_queue
from oneunit_redis.codec import Encoded

TREE = {"name": "book", "queueName": "{q}books", "children": [{"name": "page", "queueName": "{q}pages", "data": 1}]}


@contextmanager
def tenant(call):
    for job in call.jobs:
        job.opts.setdefault("context", {})["tenant"] = "acme"
    yield


async def test_a_hook_sees_each_kind_of_add_and_then_its_ids(own, url):
    seen = []

    @contextmanager
    def watch(call):
        before = [(job.queue, job.name, job.data, job.parent and job.parent.name, job.id) for job in call.jobs]
        yield
        seen.append((call.operation, before, [job.id for job in call.jobs]))

    queue, flows = own(create_queue("mail", url, on_add=[watch])), own(create_flow_producer(url, on_add=[watch]))
    await queue.add("one", Encoded(b'{"a":1}'))
    await queue.addBulk({"name": name} for name in "ab")
    await queue.addBulk([])
    tree = await flows.add(TREE)

    assert seen == [
        ("add", [("mail", "one", {"a": 1}, None, None)], ["1"]),
        ("addBulk", [("mail", "a", None, None, None), ("mail", "b", None, None, None)], ["2", "3"]),
        (
            "addFlow",
            [("{q}books", "book", None, None, None), ("{q}pages", "page", 1, "book", None)],
            [tree["job"].id, tree["children"][0]["job"].id],
        ),
    ]


async def test_what_a_hook_changes_is_stored_and_the_callers_options_are_left_alone(own, any_url):
    queue = own(create_queue("{q}pages", any_url, on_add=[tenant]))
    opts = {"context": {"user": "ada"}}
    await queue.add("one", 1, opts)
    await queue.addBulk([{"name": "two"}])
    await own(create_flow_producer(any_url, on_add=[tenant])).addBulk([TREE])

    stored = [job.opts["context"] for job in await queue.getWaiting()]
    assert stored == [{"user": "ada", "tenant": "acme"}, {"tenant": "acme"}, {"tenant": "acme"}]
    assert opts == {"context": {"user": "ada"}}


async def test_a_jobs_context_adds_to_the_default_one(own, url):
    defaults = {"context": {"region": "eu", "tenant": "none"}}
    queue = own(create_queue("mail", url, default_job_options=defaults, on_add=[tenant]))
    added = await queue.add("send")
    tick = await queue.upsertJobScheduler("daily", {"every": 86_400_000}, opts={"context": {"tenant": "acme"}})
    for job in (added, tick):
        assert (await queue.getJob(job.id)).opts["context"] == {"region": "eu", "tenant": "acme"}


async def test_hooks_nest_in_order_and_cannot_hide_a_failed_add(own, url):
    order = []

    def named(name):
        @contextmanager
        def hook(call):
            order.append(name)
            with suppress(QueueFullError):
                yield
            order.append(name)

        return hook

    queue = own(create_queue("mail", url, max_length=1, on_add=[named("outer"), named("inner")]))
    await queue.add("send")
    with pytest.raises(QueueFullError):
        await queue.add("send")
    assert order == ["outer", "inner", "inner", "outer"] * 2


async def test_a_hook_that_is_no_context_manager_is_refused_and_nothing_is_added(own, url, raw):
    @asynccontextmanager
    async def awaits(call):
        yield

    with pytest.raises(InvalidOptionError, match="on_add must be a list"):
        create_queue("mail", url, on_add=tenant)
    for hook in (awaits, lambda call: None):
        with pytest.raises(InvalidOptionError, match="did not return a context manager"):
            await own(create_queue("mail", url, on_add=[hook])).add("send")
    assert await raw.keys() == []


async def test_the_sync_form_adds_jobs_bulks_and_flows_and_runs_hooks_on_the_callers_thread(own, any_url):
    threads = set()

    @contextmanager
    def note(call):
        threads.add(threading.get_ident())
        yield

    queue = own(create_queue("{q}pages", any_url, max_length=4, on_add=[note]))
    flows = own(create_flow_producer(any_url, on_add=[note]))

    def produce():
        ids = [queue.sync.add("one").id, *(job.id for job in queue.sync.addBulk([{"name": "two"}] * 2))]
        root = flows.sync.add(TREE)["job"]
        assert flows.sync.getFlow({"id": root.id, "queueName": "{q}books"})["children"][0]["job"].data == 1
        with pytest.raises(QueueFullError):
            queue.sync.add("five")
        return ids, {threading.get_ident()}

    assert await asyncio.to_thread(produce) == (["1", "2", "3"], threads)
