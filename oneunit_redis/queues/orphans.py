"""Finds the jobs that are stored but in no state, and deletes them or puts them back to wait."""

from collections.abc import Sequence
from typing import NamedTuple
from uuid import uuid4

from oneunit_redis.errors import UnavailableError
from oneunit_redis.log import Log
from oneunit_redis.queues import names, staging
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.pages import PAGE
from oneunit_redis.runtime.sequences import batched

_COPY_PAGE = 5000


class _Orphan(NamedTuple):
    """A job as orphans.lua examined it."""

    job_id: str
    fingerprint: str
    timestamp: int


async def remove_orphans(backend: Backend, limit: int) -> int:
    """Deletes up to `limit` orphans, or with 0 all of them, and returns how many it deleted."""
    return await _apply(backend, "delete", (await _find(backend))[: limit or None])


async def repair_after_resume(backend: Backend, log: Log) -> None:
    """Puts back the jobs that BullMQ 5 has dropped, if another program has resumed the queue since the last call.

    BullMQ 5 resumes by renaming its own list over "wait". Otherwise this costs one small script.
    """
    if not await backend.run("claim_repair", ["claim"]):
        return
    if await backend.call("EXISTS", "paused") and not await backend.isPaused():
        await backend.pause(False)  # The bullmq package's resume moves only the first 7,000 jobs of that list.
    # Each is pushed to the front, so the newest goes first.
    orphans = sorted(await _find(backend), key=lambda job: (job.timestamp, len(job.job_id), job.job_id), reverse=True)
    if restored := await _apply(backend, "restore", orphans):
        log.warning("queue.jobs_restored", count=restored, cause="BullMQ 5 resumed the queue over its waiting jobs")
    await backend.run("claim_repair", ["done"])


async def _find(backend: Backend) -> list[_Orphan]:
    candidates: dict[str, _Orphan] = {}
    async for keys in backend.scan_keys():
        pairs = [(job_id, "") for job_id in map(_job_id_of, keys) if job_id]
        for page in batched(pairs, PAGE):
            args = [each for pair in page for each in pair]
            while (found := await backend.run("orphans", ("examine", *args), idempotent=True)) == "staging":
                await staging.finish_committed(backend)
            candidates |= {job.job_id: job for job in map(_Orphan._make, found)}
    if candidates:
        await _drop_listed(backend, candidates)
    return [*candidates.values()]


def _job_id_of(key: str) -> str | None:
    """Returns the id of the job that a key under the base would belong to."""
    job_id, _, rest = key.partition(":")
    if rest and rest not in names.JOB_KEY_SUFFIXES:
        job_id = key if key.count(":") == 2 or job_id == "repeat" else ""
    return job_id if names.could_be_job(job_id) else None


async def _drop_listed(backend: Backend, candidates: dict[str, _Orphan]) -> None:
    """Takes the jobs that are in any of the queue's lists out of `candidates`."""
    copies = {key: f"meta:copy:{uuid4().hex}" for key in ("active", "wait", "paused")}
    lengths = await backend.run("copy_lists", [name for pair in copies.items() for name in pair])
    for copy, length in zip(copies.values(), lengths, strict=True):
        for start in range(0, length, _COPY_PAGE):
            if not (ids := await backend.call("LRANGE", copy, start, start + _COPY_PAGE - 1)):
                raise UnavailableError(f"Redis lost the copy of the lists of queue {backend.name!r}. Try again")
            for job_id in ids:
                candidates.pop(job_id, None)
        await backend.call("UNLINK", copy, idempotent=True)


async def _apply(backend: Backend, action: str, orphans: Sequence[_Orphan]) -> int:
    done = 0
    for page in batched(orphans, PAGE):
        args = [each for job in page for each in (job.job_id, job.fingerprint)]
        done += len(await backend.run("orphans", (action, *args)))
    return done
