"""Plain jobs take a short path through the add script, which must leave what the general path does."""

import asyncio
import os
import runpy

import pytest
from opentelemetry import trace

from oneunit_redis import create_queue
from oneunit_redis.queues import otel_providers
from oneunit_redis.queues.add_hooks import active_hooks
from oneunit_redis.queues.staging import MAX_UNSTAGED_JOBS


@pytest.mark.parametrize("priority", [0, 7])
async def test_plain_adds_leave_the_same_keys_and_events_as_other_adds(own, url, raw, priority):
    async def state_after_adds(name, **options):
        queue = own(create_queue(name, url, default_job_options={"priority": priority}, **options))
        before = await queue.backend.server_time()
        jobs = [await queue.add("lone", n) for n in range(3)]
        jobs += await asyncio.gather(*(queue.add("gathered", n) for n in range(120)))
        jobs += await queue.addBulk([{"name": "bulk", "data": n} for n in range(3000)])
        await raw.delete(f"bull:{name}:marker")
        jobs.append(await queue.add("last"))
        after = await queue.backend.server_time()
        hashes = await queue.backend.read_jobs(job.id for job in jobs)
        assert [int(each.pop(b"timestamp")) for each in hashes] == [job.timestamp for job in jobs]
        assert all(before <= job.timestamp <= after for job in jobs)
        return (
            [job.id for job in jobs],
            hashes,
            await raw.get(f"bull:{name}:id"),
            await raw.lrange(f"bull:{name}:wait", 0, -1),
            await raw.zrange(f"bull:{name}:prioritized", 0, -1, withscores=True),
            await raw.zrange(f"bull:{name}:marker", 0, -1, withscores=True),
            [fields for _, fields in await raw.xrange(f"bull:{name}:events")],
        )

    # A queue that has a max_length never takes the short path.
    assert await state_after_adds("plain") == await state_after_adds("general", max_length=10**6)


@pytest.mark.parametrize(("priority", "count"), [(0, MAX_UNSTAGED_JOBS), (7, 3500), (7, MAX_UNSTAGED_JOBS)])
async def test_the_largest_plain_bulk_fits_in_one_call(own, url, priority, count):
    queue = own(create_queue("mail", url))
    await queue.add("first")
    await queue.addBulk([{"name": "bulk", "opts": {"priority": priority}}] * count)
    assert await queue.count() == count + 1


def test_an_add_does_not_search_the_environment_for_a_tracer(monkeypatch):
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr("opentelemetry.metrics._internal._METER_PROVIDER", None)
    active_hooks((), True)
    with monkeypatch.context() as patched:
        patched.setattr(type(os.environ), "__getitem__", lambda _, name: pytest.fail(f"{name} was read"))
        assert active_hooks((), True) == ()


def test_a_change_inside_opentelemetry_is_reported_and_loses_no_span(monkeypatch):
    monkeypatch.setattr(trace, "_TRACER_PROVIDER", None)
    monkeypatch.setattr(trace, "get_tracer_provider", lambda: trace)
    tracer = runpy.run_path(otel_providers.__file__)["TRACER"]
    with pytest.warns(RuntimeWarning, match="get_tracer_provider no longer reads _TRACER_PROVIDER"):
        assert tracer.may_be_set()
    assert tracer.may_be_set()
