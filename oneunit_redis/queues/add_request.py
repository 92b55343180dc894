"""The arguments and the reply of the add scripts, which lua/add.lua and lua/add_jobs.lua describe."""

import time
from collections.abc import Sequence
from itertools import pairwise
from typing import Any, NamedTuple

from oneunit_redis import __version__
from oneunit_redis.errors import InvalidPayloadError, JobStateError, QueueFullError
from oneunit_redis.queues.encoder import EncodedJob
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.stored import as_number

MAX_BULK_JOBS = 250_000
MAX_BULK_BYTES = 256 * 1024 * 1024
VERSION = f"oneunit-redis:{__version__}"
QUEUE_FULL = -100
_GROUP_FULL = -101
_MISSING_PARENT = -5


class AddSettings(NamedTuple):
    """A queue's settings, as the add scripts take them. False stands for none."""

    max_length: int | bool
    max_events: str | bool
    version: str = VERSION


def require_bulk_size(count: int, size: int = 0) -> None:
    """Raises `InvalidPayloadError` if `count` jobs, or `size` bytes of data, are too many for one call."""
    if count > MAX_BULK_JOBS or size > MAX_BULK_BYTES:
        raise InvalidPayloadError(
            f"One bulk or flow may hold at most {MAX_BULK_JOBS:,} jobs and {MAX_BULK_BYTES >> 20} MiB of data. Split it"
        )


def to_series(jobs: Sequence[EncodedJob], refer_back: bool = False) -> tuple[list[Any], list[Any]]:
    """Returns the options of each series of jobs that share theirs, and the name and the data of every job.

    With `refer_back`, a series that repeats an earlier one is given as that one's position, which lua/add.lua takes.
    """
    all_series: list[Any] = []
    values: list[Any] = []
    starts: list[int] = []
    last_table = last_ungrouped = None
    for each in jobs:
        if each.options is not last_ungrouped:
            options = each.options
            table, group = options.lua_table, options.group
            if table is not last_table:
                all_series.append({**table, "groups": [], "jsons": []} if group else table)
                starts.append(len(values))
            if group:
                all_series[-1]["groups"].append(group)
                all_series[-1]["jsons"].append(options.fields[b"opts"])
            last_table, last_ungrouped = table, None if group else options
        values += each.job.name, each.data
    first_at: dict[tuple[int, int], int] = {}
    for at, (start, end) in enumerate(pairwise((*starts, len(values)))):
        series, count = all_series[at], (end - start) // 2
        earlier = first_at.setdefault((id(series), count), at) if refer_back else at
        all_series[at] = {**series, "count": count} if earlier == at else earlier + 1
    return all_series, values


def read_reply(jobs: Sequence[EncodedJob], settings: AddSettings, reply: str | list[Any]) -> list[Job | Exception]:
    """Gives each job its id and its stored timestamp. Returns the jobs, with an error in place of each refused one.

    If the whole call was refused, that error is raised.
    """
    results: list[Job | Exception] = []
    seen_at = time.monotonic()
    if isinstance(reply, str):  # This is the reply of lua/add_plain.lua.
        time_text, last_id = reply.split()
        now, number = int(time_text), int(last_id) - len(jobs)
        for encoded in jobs:
            job = encoded.job
            job.id = f"{(number := number + 1)}"
            job.timestamp = now
            job._seen_at = seen_at
            results.append(job)
        return results
    if type(reply[0]) is int:
        raise refusal(reply[0], jobs[reply[1]], settings)
    now, index = int(reply[0]), 0
    for encoded in jobs:
        job, result = encoded.job, reply[index := index + 1]
        if type(result) is str:
            job.id, job.timestamp = result, now
        elif type(result) is list:
            job.id, job.timestamp = result[0], as_number(result[1])
        else:
            results.append(refusal(result, encoded, settings))
            continue
        job._seen_at = seen_at
        results.append(job)
    return results


def refusal(code: int, encoded: EncodedJob, settings: AddSettings) -> Exception:
    """Returns the error that a script's code stands for."""
    job = encoded.job
    if code == QUEUE_FULL:
        return QueueFullError(
            f"Queue {job.queueName!r} has no room: its max_length is {settings.max_length:,}. "
            "Nothing was added. Try again once the workers have caught up"
        )
    if code == _GROUP_FULL:
        return QueueFullError(
            f"Group {encoded.options.group!r} of queue {job.queueName!r} has no room within its max_length. "
            "Nothing was added. Try again once the workers have caught up"
        )
    if code == _MISSING_PARENT:
        return JobStateError(f"Missing key for parent job {job.parentKey}. Nothing was added", code)
    return JobStateError(
        f"Job {encoded.options.job_id} of queue {job.queueName!r} already has a parent, which cannot be replaced. "
        "Nothing was added. Give it another jobId",
        code,
    )
