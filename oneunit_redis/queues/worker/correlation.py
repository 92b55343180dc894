"""The middleware that binds a job's correlation id in structlog's context."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from oneunit_redis.queues.job import Job
from oneunit_redis.queues.log_context import CORRELATION_ID


def has_correlation_id(job: Job) -> bool:
    """Looks for the option in the stored text, so that the options of a job that has none are not parsed."""
    return job._stored.get(b"opts", b"").find(b'"correlationId"') > 0


def correlation_id_of(job: Job) -> Any:
    """Returns the job's correlation id, or None."""
    return job.correlationId if has_correlation_id(job) else None


@contextmanager
def bind_correlation_id(job_or_batch: Job | list[Job]) -> Iterator[None]:
    """Binds the id of a job, or the id that all the jobs of a batch share."""
    first, *others = map(correlation_id_of, job_or_batch if isinstance(job_or_batch, list) else [job_or_batch])
    if first and all(other == first for other in others):
        CORRELATION_ID.set(first)  # Each execution has a context of its own, so nothing needs resetting.
    yield
