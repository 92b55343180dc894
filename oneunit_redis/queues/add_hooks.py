"""Chooses the hooks around an add: ours for tracing, metrics and correlation ids, and then those given as `on_add`."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext

from oneunit_redis.errors import InvalidOptionError
from oneunit_redis.queues import otel_metrics, spans
from oneunit_redis.queues.add_call import AddCall, AddHook
from oneunit_redis.queues.add_tracing import trace_add
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.job_options import job_options, over_defaults
from oneunit_redis.queues.log_context import CORRELATION_ID
from oneunit_redis.queues.otel_providers import METER, TRACER


def active_hooks(on_add: tuple[AddHook, ...], traced: bool) -> tuple[AddHook, ...]:
    """Returns the hooks that apply to an add made here and now, outermost first. There are usually none."""
    if CORRELATION_ID.get() is not ...:
        on_add = (_pass_on_correlation_id, *on_add)
    if not (traced and (TRACER.may_be_set() or METER.may_be_set())):
        return on_add
    if otel_metrics.instruments():
        on_add = (otel_metrics.count_add, *on_add)
    return (trace_add, *on_add) if spans.enabled() else on_add


def passing_on_context(parent: Job) -> tuple[AddHook, ...]:
    """Returns a hook that adds the `context` of `parent` to each job's own, or no hook if it has none."""
    try:
        inherited = job_options({"context": parent.opts.get("context")})
    except InvalidOptionError:  # Node stores any option, so one of this name may not be ours.
        return ()

    def pass_on(call: AddCall) -> AbstractContextManager[None]:
        for job in call.jobs:
            job.opts |= over_defaults(inherited, job_options({"context": job.opts.get("context")}))
        return nullcontext()

    return (pass_on,) if inherited else ()


def record_ids(call: AddCall, stored: Sequence[Job]) -> None:
    """Lets the hooks see the ids that the jobs were given."""
    for new, job in zip(call.jobs, stored, strict=True):
        new.id = job.id


def _pass_on_correlation_id(call: AddCall) -> AbstractContextManager[None]:
    """Gives each job the `correlation_id` of structlog's context, unless its options name one."""
    if (correlation_id := CORRELATION_ID.get()) is not None:
        for job in call.jobs:
            job.opts.setdefault("correlationId", str(correlation_id))
    return nullcontext()
