"""The `add` command, which adds one job or a file of them."""

import asyncio
from collections.abc import Awaitable
from typing import Annotated, Any, TypeVar

import redis.exceptions
import typer

from oneunit_redis.cli.arguments import Json, Prefix, QueueName, Url, duration
from oneunit_redis.cli.json_input import parse_argument, parse_options, read_lines, with_integers
from oneunit_redis.cli.output import conclude, note, progress
from oneunit_redis.cli.text import counted
from oneunit_redis.errors import InvalidOptionError, OneunitRedisError, OutcomeUnknownError
from oneunit_redis.options import text
from oneunit_redis.queues.encoder import JobEncoder, require_entry
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.job_options import job_options, over_defaults
from oneunit_redis.queues.names import DEFAULT_PREFIX
from oneunit_redis.queues.queue import ENTRY_KEYS, Queue, create_queue
from oneunit_redis.queues.types import BulkJob
from oneunit_redis.runtime.sequences import batched

_T = TypeVar("_T")

_PAGE = 1000
_RETRY_PAUSE = 0.5


async def add(
    queue: QueueName,
    name: Annotated[str | None, typer.Argument(metavar="NAME", help="The job's name.")] = None,
    data: Annotated[str | None, typer.Argument(metavar="DATA", help="The job's data, as JSON.")] = None,
    file: Annotated[
        str | None, typer.Option("--file", "-f", metavar="PATH", help="JSON Lines, or - for standard input.")
    ] = None,
    job_id: Annotated[str | None, typer.Option("--id", help="The job's id.")] = None,
    delay: Annotated[float | None, duration("How long to wait before running.")] = None,
    priority: Annotated[int | None, typer.Option(help="1 is the most urgent.")] = None,
    group: Annotated[str | None, typer.Option(metavar="ID", help="The group that the job joins.")] = None,
    opts: Annotated[str | None, typer.Option(metavar="JSON", help="Any of BullMQ's job options.")] = None,
    url: Url = None,
    prefix: Prefix = DEFAULT_PREFIX,
    as_json: Json = False,
) -> None:
    """Add one job, or one for each line of a file.

    With NAME, a line is a job's data. Without it, a line is {"name": ..., "data": ..., "opts": ...}.
    """
    flags = {"jobId": job_id, "delay": None if delay is None else round(delay * 1000), "priority": priority}
    options: Any = job_options(parse_options(opts, "--opts"), "--opts") | job_options(flags)
    options |= job_options({"group": None if group is None else {"id": group}})
    name = None if name is None else text(name, "NAME")
    async with create_queue(queue, url, prefix=prefix) as opened:
        if file is None:
            if name is None or name.lstrip().startswith("{") or (data is None and name.endswith((".jsonl", ".ndjson"))):
                raise InvalidOptionError("Give the job's name and then its data, or a file with --file")
            earlier = await _earlier_jobs(opened, [options])
            job = await _settled(opened.add(name, parse_argument(data, "DATA"), options))
            ids, new = [job.id], _count_new([job], earlier)
            line = f"Added job {job.id}" if new else f"Job {job.id} is already there. Nothing was added"
        else:
            if data is not None or "jobId" in options:
                raise InvalidOptionError("With --file, the data and the ids come from its lines")
            ids, new = await _add_all(opened, _checked(opened, file, name, options))
            line = f"Added {counted(new, 'job')}" + f". Already there: {len(ids) - new:,}" * (new < len(ids))
    conclude(as_json, {"added": new, "ids": ids}, line)


def _checked(queue: Queue, file: str, name: str | None, options: Any) -> dict[int, BulkJob]:
    """Returns a file's jobs by line number. Each has passed the queue's checks, so a bad line adds nothing."""
    jobs: dict[int, BulkJob] = {}
    encoder = JobEncoder(queue)
    try:
        for number, value in read_lines(file):
            try:
                job = _job(value, options) if name is None else BulkJob(name=name, data=value, opts=options)
                if "parent" in (job["opts"] or {}):  # A missing parent would show only after earlier pages.
                    raise InvalidOptionError("a job with a parent cannot come from a file")
                encoder.encode(job["name"], job["data"], job["opts"])
            except InvalidOptionError as error:
                raise InvalidOptionError(f"Line {number}: {error}") from None
            jobs[number] = job
    except InvalidOptionError as error:
        raise InvalidOptionError(f"{error}. Nothing was added") from None
    return jobs


def _job(value: Any, options: Any) -> BulkJob:
    if not isinstance(value, dict) or "name" not in value or ("data" not in value and not ENTRY_KEYS.issuperset(value)):
        raise InvalidOptionError('it must be {"name": ..., "data": ...}. If each line is only data, give a NAME')
    require_entry(value, ENTRY_KEYS, "job")
    own = job_options(with_integers(value.get("opts")), "opts")
    merged: Any = over_defaults(options, own)
    return BulkJob(name=text(value["name"], "the job's name"), data=value.get("data"), opts=merged)


async def _add_all(queue: Queue, jobs: dict[int, BulkJob]) -> tuple[list[str], int]:
    """Adds the jobs a page at a time. Returns their ids, and how many were new."""
    numbers, ids, new = list(jobs), list[str](), 0
    try:
        with progress("Adding", len(jobs)) as advance:
            for page in batched([*jobs.values()], _PAGE):
                earlier = await _earlier_jobs(queue, [job["opts"] for job in page])
                added = await _settled(queue.addBulk(page))
                ids += [job.id for job in added]
                new += _count_new(added, earlier)
                advance(len(ids))
    except asyncio.CancelledError:
        note(_how_far(numbers, len(ids), unsure=True))
        raise
    except (OneunitRedisError, redis.exceptions.RedisError) as error:
        how_far = _how_far(numbers, len(ids), unsure=isinstance(error, OutcomeUnknownError))
        raise OneunitRedisError(f"{error}. {how_far}") from None
    return ids, new


def _how_far(numbers: list[int], done: int, unsure: bool) -> str:
    """Returns a sentence that says which lines were added before the command was interrupted."""
    if not (page := numbers[done : done + _PAGE]):
        return "Every line was added"
    if unsure:
        return f"Lines {page[0]} to {page[-1]} may have been added. All before them were, and none after"
    return f"The lines before {page[0]} were added" if done else "Nothing was added"


async def _settled(adding: Awaitable[_T]) -> _T:
    """Awaits an add. If its outcome is unknown, the add is sent again for as long as that cannot add it twice."""
    told = False
    while True:
        try:
            return await adding
        except OutcomeUnknownError as error:
            if not error.retryable:
                raise OutcomeUnknownError("Redis never confirmed the add") from None
            if not told:
                note("Redis has not confirmed the add. Asking again for up to 5 minutes, which cannot add a job twice")
            told = True
            await asyncio.sleep(_RETRY_PAUSE)
            adding = error.retry()


async def _earlier_jobs(queue: Queue, all_options: list[Any]) -> set[tuple[str, int]]:
    """Returns the id and the timestamp of each stored job that has one of these jobs' ids or deduplication ids.

    An add returns such a job in place of the new one, and gives no other sign of that.
    """
    ids = [options["jobId"] for options in all_options if "jobId" in options]
    shared = {options["deduplication"]["id"] for options in all_options if options.get("deduplication")}
    ids += filter(None, await asyncio.gather(*map(queue.getDeduplicationJobId, shared)))
    return {(job.id, job.timestamp) for job in await queue.getJobsById(ids)}


def _count_new(added: list[Job], earlier: set[tuple[str, int]]) -> int:
    # The timestamp is 0 when a deduplication id has outlived its job.
    return len({(job.id, job.timestamp) for job in added if job.timestamp} - earlier)
