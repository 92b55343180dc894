"""Makes the job schedulers in Redis match those that an application declares."""

import asyncio
import json
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from uuid import uuid4

import redis.exceptions

from oneunit_redis.client.script import Script
from oneunit_redis.contracts.connections import Connections
from oneunit_redis.contracts.declaration import Declaration
from oneunit_redis.contracts.ids import digest
from oneunit_redis.errors import ClosedError, InvalidOptionError
from oneunit_redis.options import Duration, milliseconds, text
from oneunit_redis.queues.backend import now_ms
from oneunit_redis.queues.cron import next_fire
from oneunit_redis.queues.job_options import over_defaults
from oneunit_redis.queues.queue import Queue
from oneunit_redis.queues.schedule_register import ScheduleRegister
from oneunit_redis.queues.scheduler import Template
from oneunit_redis.queues.types import RepeatOptions
from oneunit_redis.runtime.backoff import keep_trying
from oneunit_redis.runtime.tasks import start_task

HEARTBEAT = 10.0
"""Seconds between a replica's heartbeats. A replica that misses three counts as gone."""

_HEARTBEAT_SCRIPT = Script.beside(__file__, "heartbeat")
_SIGN_OFF_TIMEOUT = 1.0


@dataclass(frozen=True)
class Schedule:
    """One call of `Contract.schedule`."""

    declaration: Declaration
    repeat: RepeatOptions
    data: Any
    options: Any
    """The job options beyond the contract's, or None."""
    overlap: bool

    @property
    def digest(self) -> str:
        """A digest of everything that BullMQ stores for this schedule."""
        stored = [
            self.declaration.job_name,
            self.repeat,
            self.data,
            over_defaults(self.declaration.job_options, self.options or {}),
        ]
        return digest(json.dumps(stored, sort_keys=True))


def repeat_rule(cron: str | None, every: Duration | None, tz: str | None) -> RepeatOptions:
    """Checks a schedule's timing, and returns it as BullMQ's repeat options."""
    if (cron is None) == (every is None):
        raise InvalidOptionError("A schedule needs either cron or every, and not both")
    if cron is None:
        if tz is not None:
            raise InvalidOptionError("tz is for a cron schedule. An interval is the same in every zone")
        return {"every": milliseconds(every, "every")}
    if next_fire(text(cron, "cron"), None if tz is None else text(tz, "tz"), now_ms()) is None:
        raise InvalidOptionError(f"The cron pattern {cron!r} never fires")
    return {"pattern": cron, "tz": tz}


def id_part(value: object, name: str) -> str:
    """Checks the name of an application or a schedule, each of which is part of a scheduler's id."""
    if not {":", "|"}.isdisjoint(checked := text(value, name)):
        raise InvalidOptionError(f"{name} must not hold ':' or '|', which separate the parts of a scheduler's id")
    return checked


class Schedules:
    """The schedules of one application.

    Their joint digest is the application's version. heartbeat.lua decides which version holds, and gives it an epoch.
    """

    def __init__(self, app: str | None, connections: Connections) -> None:
        self._app, self._connections = app, connections
        self._owner, self._key = f"{app}|", f"{connections.prefix}::{app}:schedules"
        self._declared: dict[str, Schedule] = {}
        self.reset()

    def reset(self) -> None:
        """Forgets an earlier start, so that the next is that of a new replica."""
        self._heartbeats: asyncio.Task[None] | None = None
        self._first_attempt = asyncio.Event()
        self._applied_epoch: str | None = None
        self._registered = False

    def declare(self, name: str, schedule: Schedule) -> None:
        if self._app is None:
            raise InvalidOptionError("Schedules need an owner. Name the application: create_jobs(app='billing')")
        if self._heartbeats:
            raise InvalidOptionError("Declare every schedule before start(), which removes those that it does not find")
        if self._declared.setdefault(self._owner + id_part(name, "The schedule's name"), schedule) is not schedule:
            raise InvalidOptionError(f"The schedule {name!r} is declared twice")

    async def start(self) -> None:
        """Returns once Redis matches, or has failed to answer. The heartbeats go on in the background."""
        if self._app is None:
            return
        if not self._heartbeats:
            facts = (
                (key, each.declaration.queue_name, each.digest, str(each.overlap))
                for key, each in self._declared.items()
            )
            self._version = digest(*sorted(digest(*fact) for fact in facts))
            self._replica = f"replica:{self._version}:{uuid4().hex}"
            self._heartbeats = start_task(self._send_heartbeats(), name=f"schedules {self._app}")
        await self._first_attempt.wait()

    async def close(self) -> None:
        self._first_attempt.set()
        if self._heartbeats and self._heartbeats.cancel():
            await asyncio.wait([self._heartbeats])
            with suppress(TimeoutError, redis.exceptions.RedisError):  # The entry expires by itself.
                await asyncio.wait_for(
                    self._connections.client._transport.call("HDEL", self._key, self._replica), _SIGN_OFF_TIMEOUT
                )

    async def _send_heartbeats(self) -> None:
        with suppress(ClosedError):  # The client was closed first.
            while True:
                await keep_trying(
                    self._heartbeat, self._connections.log, "schedule.error", lambda _: self._first_attempt.set()
                )
                self._first_attempt.set()
                await asyncio.sleep(HEARTBEAT)
        self._first_attempt.set()

    async def _heartbeat(self) -> None:
        """Sends one heartbeat, and writes the schedules if this version's have just become the ones in force."""
        queues = {f"queue:{schedule.declaration.queue_name}" for schedule in self._declared.values()}
        args = (
            self._version,
            self._replica,
            round(3000 * HEARTBEAT),
            "again" if self._registered else "first",
            *queues,
        )
        reply = await self._connections.client._transport.run(_HEARTBEAT_SCRIPT, [self._key], args)
        if not (reply or self._registered):
            self._connections.log.info("schedule.deferred", app=self._app)
        self._registered = True
        if reply and (epoch := reply[0]) != self._applied_epoch:
            for field in reply[1:]:
                await self._apply(self._connections.queue(field, field.removeprefix("queue:")), epoch)
            self._applied_epoch = epoch

    async def _apply(self, queue: Queue, epoch: str) -> None:
        """Makes the application's schedulers on one queue match the declared ones."""
        declared = {key: each for key, each in self._declared.items() if each.declaration.queue_name == queue.name}
        register = ScheduleRegister(queue, self._owner, epoch)
        for key in set(await register.claim({key: each.overlap for key, each in declared.items()})) - declared.keys():
            if await register.remove(key):
                queue._log.info("schedule.removed", schedule=key)
        for key, each in declared.items():
            template = Template.of(each.declaration.queue, each.declaration.job_name, each.data, each.options)
            if await register.set(key, each.repeat, template, each.digest):
                queue._log.info("schedule.set", schedule=key)
