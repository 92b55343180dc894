"""Holds encoded jobs back until the caller's database transaction commits."""

from collections.abc import Callable, Coroutine, Sequence
from dataclasses import replace
from functools import partial
from typing import Any
from uuid import uuid4

from oneunit_redis.client.on_commit import write_on_commit
from oneunit_redis.client.transport import Transport
from oneunit_redis.queues.encoder import EncodedJob
from oneunit_redis.queues.job import Job
from oneunit_redis.runtime.transactions import Transaction


def add_on_commit(
    transport: Transport,
    write: Callable[[Sequence[EncodedJob], None, bool], Coroutine[Any, Any, object]],
    jobs: Sequence[EncodedJob],
    transaction: Transaction,
) -> list[Job]:
    """Returns the jobs with their ids, and stores them all or none after the commit."""
    for each in jobs:
        _give_id(each)
    write_on_commit(transaction, transport, partial(write, jobs, None, True), {each.job.id for each in jobs})
    return [each.job for each in jobs]


def _give_id(encoded: EncodedJob) -> None:
    """Gives a job a UUID unless it has an id, since the caller needs one before Redis could number the job."""
    job_id = encoded.job.id = encoded.options.job_id or str(uuid4())
    lua_table = {**encoded.options.lua_table, "id": job_id}
    encoded.options = replace(encoded.options, job_id=job_id, lua_table=lua_table)
