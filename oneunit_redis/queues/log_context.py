"""The fields of structlog's context that follow a job from its producer into its handler.

Each is structlog's own `ContextVar`, since setting one costs a tenth of `bind_contextvars`. The value `...` means
that the field is not bound.
"""

from contextvars import Context, ContextVar
from typing import Any

from structlog.contextvars import bind_contextvars, get_contextvars


def _variable(name: str) -> ContextVar[Any]:
    """Returns the variable behind a field. structlog does not document `...`, so this checks that it still holds."""
    scratch = Context()
    variable = scratch.run(bind_contextvars, **{name: "bound"})[name].var
    scratch.run(variable.set, ...)
    if scratch.run(get_contextvars) or Context().run(variable.get) is not ...:
        raise ImportError("This version of structlog keeps its context in a new way. Upgrade oneunit_redis")
    return variable


CORRELATION_ID = _variable("correlation_id")
QUEUE = _variable("queue")
JOB_ID = _variable("job_id")
