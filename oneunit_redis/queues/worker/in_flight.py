"""The jobs that a worker holds, and the slots that it has left."""

from oneunit_redis.queues.job import Job


class InFlight:
    """Holds each job from its claim until Redis has stored its outcome. The dispatcher adds and removes them."""

    def __init__(self, concurrency: int, batch_size: int | None) -> None:
        self.jobs: dict[Job, None] = {}
        """The held jobs, oldest first."""
        self.concurrency, self._batch_size = concurrency, batch_size or 1
        self.capacity = concurrency * self._batch_size
        """The most jobs that the worker may hold now.

        The empty slots of a short batch do not count. A job that was claimed for them could not start, and no other
        worker could take it.
        """
        self.reserved = 0
        """Slots that unanswered steps may fill, beyond those that their outcomes free."""

    def set_concurrency(self, concurrency: int) -> None:
        self.capacity += (concurrency - self.concurrency) * self._batch_size
        self.concurrency = concurrency

    @property
    def free_slots(self) -> int:
        return self.capacity - len(self.jobs) - self.reserved

    def snapshot(self) -> list[Job]:
        """Returns the held jobs. Any thread may call this."""
        return list(self.jobs.copy())
