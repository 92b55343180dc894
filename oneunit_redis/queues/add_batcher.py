"""Decides when a queue's adds are written: together with others, at once, or after a database transaction."""

from collections.abc import Awaitable, Sequence
from functools import partial

from oneunit_redis.client.shared_writes import SharedWrites
from oneunit_redis.queues.add_on_commit import add_on_commit
from oneunit_redis.queues.add_request import AddSettings
from oneunit_redis.queues.add_writer import AddWriter
from oneunit_redis.queues.backend import Backend
from oneunit_redis.queues.encoder import EncodedJob
from oneunit_redis.queues.guard import Guard
from oneunit_redis.queues.job import Job
from oneunit_redis.runtime.sync import is_sync
from oneunit_redis.runtime.transactions import in_transaction, may_be_in_transaction, uses_django

ADD_GRACE = 2.0
"""Seconds that the adds in progress get when their queue is closed."""


class AddBatcher:
    """Writes the adds of one queue, in the order in which they were made."""

    def __init__(self, backend: Backend, settings: AddSettings) -> None:
        self._backend = backend
        writer = AddWriter(backend, settings)
        self._write = writer.write
        self._shared = SharedWrites[EncodedJob, Job](writer.send_now, writer.write)

    def add(self, job: EncodedJob, look_for_transaction: bool = True) -> Awaitable[Job]:
        """Adds a job. The caller must await this immediately, and gets the stored job or that job's own error."""
        # `uses_django` goes first only to spare a Python call for each add in a process without Django.
        if uses_django() and look_for_transaction and may_be_in_transaction():
            return self._add_on_commit(job)
        # An add that went alone would await `before_next_script`, and a later add could reach Redis first.
        alone = not self._backend.before_next_script
        return self._shared.submit(job, len(job.data), (), alone, job.options.group is not None)

    async def add_all(self, jobs: Sequence[EncodedJob], guard: Guard | None = None) -> list[Job]:
        """Adds every job or none, and returns them with their ids."""
        if not jobs:
            return []
        # A guarded add is never deferred, as its caller needs the answer. A fan-out waits for the commit itself.
        if guard is None and (deferred := await self._defer_to_commit(jobs)):
            return deferred
        if not is_sync():
            return await self._shared.in_order(partial(self._write, jobs, None, True, guard))
        return await self._write(jobs, None, True, guard)

    async def drain(self) -> None:
        """Waits for the running loop's adds."""
        await self._shared.drain()

    async def _add_on_commit(self, job: EncodedJob) -> Job:
        deferred = await self._defer_to_commit((job,))
        return deferred[0] if deferred else await self.add(job, look_for_transaction=False)

    async def _defer_to_commit(self, jobs: Sequence[EncodedJob]) -> list[Job] | None:
        """Returns the jobs, which now wait for the caller's transaction, or None if there is no transaction."""
        return await in_transaction(partial(add_on_commit, self._backend.transport, self._write, jobs))
