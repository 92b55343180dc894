"""Job schedulers that fire when Node's would, by the server's clock.

The bullmq package's own class is not used for the timing: its cron library is wrong across daylight saving, it reads
the host's clock, and it loses a tick that is due when the scheduler is upserted.
"""

import hashlib
from typing import TYPE_CHECKING, Any, NamedTuple

import bullmq

from oneunit_redis import codec
from oneunit_redis.client.receipts import map_result
from oneunit_redis.errors import InvalidOptionError, ServerFullError
from oneunit_redis.options import text
from oneunit_redis.queues import spans
from oneunit_redis.queues.add_tracing import producer_span
from oneunit_redis.queues.full_server import make_room
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.job_options import job_options, over_defaults, require_within_size_limit, to_stored
from oneunit_redis.queues.repeat_rule import checked_rule, next_cron_tick, next_interval_tick, stored_rule
from oneunit_redis.queues.retention import MARK
from oneunit_redis.queues.scripts import pack
from oneunit_redis.queues.stored import as_dict, as_number
from oneunit_redis.runtime.sequences import paired
from oneunit_redis.runtime.sync import HasSync

if TYPE_CHECKING:
    from oneunit_redis.queues.scheduler_sync import JobSchedulerSync

_SET_BY_THE_SCHEDULER = ("jobId", "delay", "deduplication", "parent", "timestamp", "replaceFinished")
_TICK_EXISTS = -10
"""BullMQ's code for a tick whose job exists already."""


class Template(NamedTuple):
    """What each job of a scheduler is made from."""

    name: str
    data: bytes
    options: dict[str, Any]
    """In the form that Redis holds."""

    @classmethod
    def of(cls, queue: Any, name: object, data: Any, opts: object) -> "Template":
        """Checks and encodes a template, with the queue's default options beneath `opts`."""
        name, given = text(name, "The job's name"), job_options(opts)
        if refused := [key for key in _SET_BY_THE_SCHEDULER if key in given]:
            raise InvalidOptionError(f"A job scheduler's jobs cannot have the option {refused[0]}")
        defaults = {key: value for key, value in queue.jobsOpts.items() if key not in _SET_BY_THE_SCHEDULER}
        options = over_defaults(defaults, given)
        encoded = codec.dumps({} if data is None else data)
        require_within_size_limit(name, encoded, options.get("sizeLimit", 0))
        return cls(name, encoded, {**to_stored(options), **MARK})


class _Stored(NamedTuple):
    """The reply of read_scheduler.lua."""

    now: int
    opened_by: str
    fields: dict[str, str]

    @classmethod
    async def read(cls, queue: Any, scheduler_id: str) -> "_Stored":
        now, opened_by, fields = await queue.backend.run("read_scheduler", [scheduler_id])
        return cls(now, opened_by, paired(fields))


class JobScheduler(HasSync, bullmq.JobScheduler):
    """The value of `queue.jobScheduler`."""

    sync: "JobSchedulerSync"
    queue: Any

    async def upsertJobScheduler(
        self,
        job_scheduler_id: str,
        repeat_opts: Any,
        job_name: Any,
        job_data: Any = None,
        opts: Any = None,
        override: bool = True,
        producer_id: str | None = None,
    ) -> Job | None:
        """Returns the next job. If there is never to be one it returns None, and leaves no scheduler of that id."""
        queue, scheduler_id = self.queue, text(job_scheduler_id, "The scheduler's id")
        if not override:  # This is how the bullmq package asks for the job that follows `producer_id`.
            options, data = to_stored({**(opts or {}), "repeat": repeat_opts}), {} if job_data is None else job_data
            previous = Template(text(job_name, "The job's name"), codec.dumps(data), options)
            next_id = await _advance(queue, scheduler_id, producer_id or "", previous)
            return await Job.fromId(queue, next_id) if next_id else None

        template = Template.of(queue, job_name, job_data, opts)
        if not (queue._traced and spans.enabled()):
            return await upsert(queue, scheduler_id, repeat_opts, template)
        attributes = {"bullmq.job.scheduler.id": scheduler_id}
        with producer_span("add", queue.name, f"{queue.name}.{template.name}", attributes) as span:
            trace = codec.dumps(carried).decode() if (carried := spans.carrier()) else None
            if job := await upsert(queue, scheduler_id, repeat_opts, template, trace=trace):
                span.set_attribute("bullmq.job.id", job.id)
            return job

    async def removeJobScheduler(self, job_scheduler_id: str) -> bool:
        """Removes a scheduler and its delayed job, and returns whether it existed."""
        return not await super().removeJobScheduler(text(job_scheduler_id, "The scheduler's id"))

    async def getScheduler(self, job_scheduler_id: str) -> dict[str, Any] | None:
        """Returns a scheduler's rule and template, or None if there is no such scheduler."""
        scheduler_id = text(job_scheduler_id, "The scheduler's id")
        try:
            found: dict[str, Any] | None = await super().getScheduler(scheduler_id)
        except ValueError:  # For a missing scheduler the script's reply is empty, and the package fails to unpack it.
            return None
        return found


async def upsert(
    queue: Any,
    scheduler_id: str,
    repeat: object,
    template: Template,
    script: tuple[str, ...] = ("upsert_scheduler",),
    trace: str | None = None,
) -> Job | None:
    """Stores a scheduler and returns its next job. `script` is the name of the script, and its further arguments."""
    rule = checked_rule(repeat)
    immediately = rule.pop("immediately", False) and "pattern" in rule
    stored = await _Stored.read(queue, scheduler_id)
    host_zone = "pattern" in rule and _settle_zone(rule, scheduler_id, stored)
    job_opts = template.options | {"repeatJobKey": scheduler_id, "repeat": rule | {"count": 1}}
    if trace and "omc" not in job_opts:
        job_opts.setdefault("tm", trace)
    fields = {key: value for key, value in rule.items() if key != "offset" or (value and "every" in rule)}
    request: dict[str, Any] = {
        "id": scheduler_id,
        "fields": fields | {"name": template.name},
        "data": template.data,
        "template": template.options,
        "jobOptions": job_opts,
        "immediately": immediately,
        "hostZone": host_zone,
    }

    async def store(after: int) -> Job | None:
        """Sends the request with the first tick after `after`, and again with a later one if that tick has a job."""
        if "pattern" in rule:
            request["tick"] = after if immediately else next_cron_tick(rule, after, scheduler_id, stored.opened_by)

        async def finish(reply: Any) -> Job | None:
            if reply == _TICK_EXISTS:
                return await store(request["tick"] + 1)
            if isinstance(reply, int):
                raise backend.error(reply, "addJobScheduler", scheduler_id)
            if backend.sweeper.is_due(1):
                await backend.sweeper.sweep()
            return Job._of(queue, reply[0].decode(), paired(reply[1])) if reply else None

        return await map_result(backend.run(script[0], [pack(request), *script[1:]], decode=False), finish)

    backend = queue.backend
    try:
        await queue.waitUntilReady()
        return await store(stored.now)
    except ServerFullError:
        if not await make_room(backend):
            raise
    return await store(stored.now)


async def schedule_next(job: Job) -> None:
    """Adds the job that follows one that has just started. A second call adds nothing."""
    previous = Template(job.name, job._stored.get(b"data") or b"{}", as_dict(job._stored.get(b"opts", b"{}")))
    await _advance(job.queue, str(job.repeatJobKey), job.id, previous)


def due_time(job_id: Any) -> int | None:
    """Returns when a scheduler's job is due, which its id tells, or None for any other job."""
    return as_number(job_id.rpartition(":")[2]) if job_id.startswith("repeat:") else None


def _settle_zone(rule: dict[str, Any], scheduler_id: str, stored: _Stored) -> bool:
    """Checks the rule's pattern and gives it a named zone. Returns whether that zone is a host's.

    A pattern with no zone would fire by the zone of whichever host works out the tick. So it gets that of the first
    host to upsert it, and later upserts keep that.
    """
    from oneunit_redis.queues.cron import next_fire
    from oneunit_redis.queues.cron_zone import host_zone_name, means_host_zone

    if is_hosts := means_host_zone(rule.get("tz")):
        rule["tz"] = stored.fields["tz"] if "hostZone" in stored.fields else host_zone_name()
    next_fire(rule["pattern"], rule["tz"], stored.now, seed=scheduler_id)  # Refuses what BullMQ 6 would.
    return is_hosts


async def _advance(queue: Any, scheduler_id: str, job_id: str, previous: Template) -> str | None:
    """Adds the job that follows `job_id`, and returns its id if it was added."""
    rule = stored_rule(previous.options.get("repeat") or {})
    rule["count"] = as_number(rule.get("count")) + 1
    if "limit" in rule and rule["count"] > as_number(rule["limit"]):
        return None
    stored, due = await _Stored.read(queue, scheduler_id), due_time(job_id) or 0
    if rule.get("every"):
        tick = next_interval_tick(rule, due, stored.now)
    else:
        tick = next_cron_tick(rule, max(stored.now, due), scheduler_id, stored.opened_by)
    if tick is None:
        return None

    options = previous.options | {"repeat": rule, "prevMillis": tick, "repeatJobKey": scheduler_id}
    if '"tm"' not in stored.fields.get("opts", ""):
        options.pop("tm", None)  # Only the first job belongs to the upsert's trace, which would otherwise never end.
    args = [scheduler_id, job_id, previous.data, pack(options), tick]
    if scheduler_id.count(":") > 1 and "ic" not in stored.fields:
        args += [_old_repeatable_id(scheduler_id, previous, tick), previous.name]
    next_id: str | None = await queue.backend.run("advance_scheduler", args)
    return next_id


def _old_repeatable_id(key: str, job: Template, tick: int) -> str:
    """Returns the id that BullMQ 5 gives the job of a key such as `name:id:endDate:tz:pattern`."""

    def md5(value: str) -> str:
        return hashlib.md5(value.encode(), usedforsecurity=False).hexdigest()

    return f"repeat:{md5(job.name + str(as_dict(job.data).get('id') or '') + md5(key))}:{tick}"
