"""Writes encoded jobs to Redis, and turns the reply into jobs and errors."""

from collections import Counter
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import partial
from operator import attrgetter
from typing import Any

import redis.exceptions

from oneunit_redis.client.commands import Args
from oneunit_redis.client.prepared import FirstTry, PreparedScript
from oneunit_redis.client.receipts import map_retry
from oneunit_redis.errors import OutcomeUnknownError, ServerFullError
from oneunit_redis.queues import staging
from oneunit_redis.queues.add_request import AddSettings, read_reply, to_series
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.encoder import EncodedJob
from oneunit_redis.queues.full_server import make_room, past_the_limit
from oneunit_redis.queues.guard import Guard
from oneunit_redis.queues.scripts import pack, script
from oneunit_redis.runtime.caller import in_handler

_group_of = attrgetter("options.group")
_PLAIN_SERIES = frozenset({"count", "json", "delay", "priority", "groups", "jsons"})
_NOT_PLAIN = b"", b""
_MAX_UNPACKED = 7000
"""Lua's unpack() takes a little under 8,000 values."""


class AddWriter:
    """Calls the add scripts of one queue. A flow's jobs may belong to other queues too."""

    def __init__(self, backend: Backend, settings: AddSettings) -> None:
        self._backend, self._settings = backend, settings
        self._prepared: PreparedScript | None = None
        """Set by the first add that succeeds. Until then the backend explains keys that do not suit the server."""
        self._last_lone_add: tuple[object, Args] = (None, ())
        """The options of the last job that was added alone, and its first arguments. The next usually has the same."""

    def send_now(self, jobs: Sequence[EncodedJob]) -> FirstTry | None:
        """Starts a call for `write` to complete. Returns None if that cannot be done without waiting."""
        backend = self._backend
        if not self._prepared or backend.before_next_script:
            return None
        if len(jobs) > 1:
            return self._prepared.send_now(backend.own_keys, self._arguments(jobs))
        lone, (last_options, opening) = jobs[0], self._last_lone_add
        if lone.options is last_options:
            return self._prepared.send_now(backend.own_keys, (*opening, lone.job.name), lone.data)
        args = self._arguments(jobs)
        self._last_lone_add = lone.options, args[:-2]
        return self._prepared.send_now(backend.own_keys, args)

    async def write(
        self,
        jobs: Sequence[EncodedJob],
        first_try: FirstTry | None,
        all_or_nothing: bool = False,
        guard: Guard | None = None,
        may_make_room: bool = True,
    ) -> list[Any]:
        """Returns each job, with its id. A refused job's error stands in its place, or is raised if `all_or_nothing`.

        After an `OutcomeUnknownError`, `retry()` returns the same list.
        """
        results: list[Any] | None = None
        reply: Any = None
        try:
            # A guard must run in the same call as the whole of the write.
            if all_or_nothing and guard is None and staging.is_large(jobs):
                results = await staging.StagedBulk(self._backend, jobs, self._settings).add()
            if results is None:
                try:
                    reply = await (first_try or self._run(jobs, all_or_nothing, guard))
                except OutcomeUnknownError as error:
                    raise map_retry(error, partial(read_reply, jobs, self._settings)) from None
                results = read_reply(jobs, self._settings, reply)
                if type(reply) is list and len(reply) > len(jobs) + 1:
                    await self._act_on(reply[len(jobs) + 1 :])
        except ServerFullError:
            if not may_make_room:
                raise
            has_room = await self._make_room(jobs)
            if in_handler() and (guard or not staging.is_large(jobs)):  # A guard would keep a large bulk from staging.
                guard = past_the_limit(guard)
            elif not has_room:
                raise
            return await self.write(jobs, None, all_or_nothing, guard, may_make_room=False)
        options, data = jobs[0].options, jobs[0].data
        if "queue" in options.lua_table:  # Only the jobs of a flow name their queues.
            await self._after_flow(jobs)
            return results
        backend, count = self._backend, len(jobs)
        # A reply that is a string means that all the jobs have a group or none has, so the first one tells.
        if options.group or (type(reply) is not str and any(map(_group_of, jobs))):
            backend.releaser.start()
        if backend.sweeper.is_due(count, count * len(data)):
            await backend.sweeper.sweep()
        return results

    async def _run(self, jobs: Sequence[EncodedJob], all_or_nothing: bool, guard: Guard | None) -> Any:
        args = self._arguments(jobs, all_or_nothing, guard is not None)
        reply = await self._backend.run("add", args, guard=guard, extra_timeout=len(jobs) / 10_000)
        self._prepared = self._prepared or self._backend.transport.prepare(script("add"))
        return reply

    def _arguments(self, jobs: Sequence[EncodedJob], all_or_nothing: bool = False, guarded: bool = False) -> Args:
        all_series, values = to_series(jobs, refer_back=True)
        # A guard reads the reply of add_jobs.lua, so a guarded add never takes the plain path.
        plain = _NOT_PLAIN if guarded else self._plain_options(all_series)
        return pack((all_or_nothing, *self._settings, all_series)), *plain, *values

    def _plain_options(self, all_series: list[dict[str, Any]]) -> tuple[bytes, bytes]:
        """Returns the jobs' options as JSON, and their priority, if lua/add_plain.lua can add them.

        Returns only their priority if lua/groups_add.lua can.
        """
        series, settings = all_series[0], self._settings
        is_plain = (
            len(all_series) == 1
            and series.keys() <= _PLAIN_SERIES
            and series["delay"] == b"0"
            and series["count"] <= (_MAX_UNPACKED if series["priority"] == b"0" else _MAX_UNPACKED // 2)
            and not (settings.max_length or settings.max_events)
        )
        return (b"" if "groups" in series else series["json"], series["priority"]) if is_plain else _NOT_PLAIN

    async def _act_on(self, notes: list[str]) -> None:
        """Does what the notes at the end of an add's reply ask for."""
        if "groups" in notes:
            self._backend.releaser.start()
        if "abandoned" in notes:
            with suppress(redis.exceptions.RedisError):  # The caller's jobs have been added, so it must get no error.
                await staging.finish_committed(self._backend)

    async def _after_flow(self, jobs: Sequence[EncodedJob]) -> None:
        """Starts the releaser and the sweeper of each of a flow's queues that needs them."""
        for each in filter(_group_of, jobs):
            each.job.queue.backend.releaser.start()
        for backend, count in self._count_by_queue(jobs):
            if backend.sweeper.is_due(count, count * len(jobs[0].data)):
                await backend.sweeper.sweep()

    async def _make_room(self, jobs: Sequence[EncodedJob]) -> bool:
        """Lets default retention delete history on a full server. Returns whether the add is worth another try."""
        freed = [await make_room(backend) for backend, _ in self._count_by_queue(jobs)]
        return any(freed)

    def _count_by_queue(self, jobs: Sequence[EncodedJob]) -> Iterable[tuple[Backend, int]]:
        if "queue" not in jobs[0].options.lua_table:
            return ((self._backend, len(jobs)),)
        return Counter(each.job.queue.backend for each in jobs).items()
