"""OpenTelemetry spans with the names and attributes of `bullmq-otel`, for producers and workers alike."""

import sys
import traceback
from contextlib import suppress
from functools import lru_cache
from typing import Any

from oneunit_redis import __version__
from oneunit_redis.queues.otel_providers import TRACER
from oneunit_redis.redaction import describe_error, redact_text


def enabled() -> bool:
    """Returns whether the application has set a tracer provider."""
    if not TRACER.may_be_set():
        return False
    trace: Any = sys.modules["opentelemetry.trace"]
    if not hasattr(trace, "get_tracer_provider"):  # Another thread may be importing it.
        return False
    return type(trace.get_tracer_provider()) not in (trace.ProxyTracerProvider, trace.NoOpTracerProvider)


def start(operation: str, queue: str, destination: str, kind: str, attributes: Any = None, **options: Any) -> Any:
    """Starts a span, which the caller ends. `options` go to `Tracer.start_span`."""
    from opentelemetry import trace

    return _tracer(trace.get_tracer_provider()).start_span(
        f"{operation} {destination}" if destination else operation,
        kind=trace.SpanKind[kind],
        attributes={"bullmq.queue.name": queue, "bullmq.queue.operation": operation, **(attributes or {})},
        **options,
    )


def current(span: Any) -> Any:
    """Returns a context manager that makes a span current, and then ends it. Errors are left to `record_error`."""
    from opentelemetry import trace

    return trace.use_span(span, end_on_exit=True, record_exception=False, set_status_on_exception=False)


def record_error(span: Any, error: BaseException) -> None:
    """Writes what `Span.record_exception` would, with the secrets masked in the error and in each of its causes."""
    from opentelemetry import trace

    with suppress(Exception):  # An error that cannot be printed must still reach the caller as itself.
        span.set_status(trace.StatusCode.ERROR, describe_error(error))
        details = {
            "exception.type": type(error).__qualname__,
            "exception.message": redact_text(str(error)),
            "exception.stacktrace": "".join(map(redact_text, traceback.format_exception(error))),
        }
        span.add_event("exception", details)


def carrier(context: Any = None) -> dict[str, str]:
    """Returns the span and baggage of a context, by default the current one, in a form that can leave the process."""
    from opentelemetry import propagate

    carried: dict[str, str] = {}
    propagate.inject(carried, context)
    return carried


@lru_cache(maxsize=1)
def _tracer(provider: Any) -> Any:
    return provider.get_tracer("oneunit_redis", __version__)
