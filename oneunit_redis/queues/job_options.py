"""Checks a job's options, and translates them to and from the form that Redis holds."""

import copy
import difflib
import math
from collections.abc import Callable, Collection, Mapping
from datetime import timedelta
from typing import Any, TypeAlias

from bullmq.job import optsEncodeMap, optsFromJSON

from oneunit_redis.errors import InvalidOptionError, InvalidPayloadError
from oneunit_redis.options import flag, fraction, integer, one_of, text
from oneunit_redis.queues import names
from oneunit_redis.queues.group_limits import group_option
from oneunit_redis.queues.retention import MARK

DEFAULTS: Mapping[str, Any] = {
    "attempts": 3,
    "backoff": {"type": "exponential", "delay": 1000},
}
SHORTEST_OWN_AGE = 86_400
MAX_PRIORITY = 2**21 - 1
MAX_MILLISECONDS = 10**14 - 1
"""Redis's Lua writes numbers with 14 digits."""

ON_FAILURE = (
    "failParentOnFailure",
    "continueParentOnFailure",
    "ignoreDependencyOnFailure",
    "removeDependencyOnFailure",
)

Check: TypeAlias = Callable[[Any, str], Any]


def checked(given: object, checks: Mapping[str, Check], name: str, required: Collection[str] = ()) -> dict[str, Any]:
    """Returns one of BullMQ's option dicts, with every value checked and every None left out."""
    if not isinstance(given, Mapping):
        raise InvalidOptionError(f"{name} must be a dict, not {type(given).__name__}")
    path = "" if checks is _CHECKS else f"{name}."
    clean = {}
    for key, value in given.items():
        if not (check := checks.get(key)):
            if checks is _CHECKS and key in MARK:  # A stored job's options, with our mark, may be added again.
                continue
            if checks is _CHECKS and key in _REPLACED:
                raise InvalidOptionError(f"BullMQ has dropped the option {key!r}. Use {_REPLACED[key]}")
            check = checks[one_of(key, checks, f"option in {name}:")]
        if value is not None:
            clean[key] = check(value, path + key)
    for key in required:
        if key not in clean:
            raise InvalidOptionError(f"{name} needs {key!r}")
    return clean


def millis(value: object, name: str) -> int:
    """Returns a number of milliseconds, or a `timedelta`, as whole milliseconds. A fraction rounds up."""
    if isinstance(value, timedelta):
        value = value / timedelta(milliseconds=1)
    if isinstance(value, float) and math.isfinite(value):
        value = math.ceil(value) if value >= 0 else -1
    return integer(value, name, 0, MAX_MILLISECONDS)


def positive_millis(value: object, name: str) -> int:
    """Returns an interval, given as whole milliseconds or as a `timedelta`, that is at least 1 ms."""
    return positive(millis(value, name) if isinstance(value, timedelta) else value, name)


def positive(value: object, name: str) -> int:
    return integer(value, name, 1, MAX_MILLISECONDS)


def priority(value: object, name: str) -> int:
    return integer(value, name, 0, MAX_PRIORITY)


def retention(value: object, name: str) -> Any:
    """Returns a checked `removeOnComplete` or `removeOnFail` rule."""
    if isinstance(value, bool):
        return value
    if isinstance(value, Mapping):
        keep = checked(value, {"age": _whole_seconds, "count": integer, "limit": positive}, name)
        if not keep.keys() & {"age", "count"}:
            raise InvalidOptionError(f"{name} needs 'age' or 'count'")
        return keep
    return integer(value, name)


def job_options(given: object, name: str = "the job options") -> dict[str, Any]:
    return {} if given is None else checked(given, _CHECKS, name)


def default_options(given: object, under: Mapping[str, Any] = DEFAULTS) -> dict[str, Any]:
    """Returns the checked options `given`, and those of `under` that it does not name."""
    options = job_options(given, "default_job_options")
    if "jobId" in options:
        raise InvalidOptionError("default_job_options must not hold jobId: only the first job would be added")
    return {**copy.deepcopy(under), **options}


def over_defaults(defaults: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """Returns both sets of checked options. Each of `given` replaces its default, but a `context` adds to it."""
    options = {**defaults, **given}
    if "context" in defaults:
        options["context"] = defaults["context"] | given.get("context", {})
    return options


def require_within_size_limit(name: str, data: bytes, size_limit: int) -> None:
    """Raises `InvalidPayloadError` if a job's encoded data is past its `sizeLimit`, where 0 stands for no limit."""
    if 0 < size_limit < len(data):
        raise InvalidPayloadError(f"The data of job {name!r} is {len(data)} bytes, past its sizeLimit")


def require_consistent(options: Mapping[str, Any]) -> None:
    """Raises `InvalidOptionError` for options that cannot be used together."""
    if "parent" in options and "deduplication" in options:
        raise InvalidOptionError("deduplication cannot be used on a job that has a parent")
    if options.get("lifo") and "group" in options:
        raise InvalidOptionError("lifo cannot be used on a job in a group, whose jobs keep their order. Use priority")
    if options.get("replaceFinished") and ("jobId" not in options or "parent" in options):
        raise InvalidOptionError("replaceFinished needs a jobId, and a job with no parent")
    if not options.keys().isdisjoint(ON_FAILURE) and len(both := [key for key in ON_FAILURE if options.get(key)]) > 1:
        raise InvalidOptionError(f"These options cannot be used together: {', '.join(both)}")


def to_stored(options: Mapping[str, Any]) -> dict[str, Any]:
    """Returns the options under the short names that BullMQ stores."""
    stored = {optsEncodeMap.get(key, key): value for key, value in options.items() if value is not None}
    if telemetry := stored.pop("telemetry", None):
        stored |= {short: telemetry[key] for key, short in _TELEMETRY.items() if telemetry.get(key)}
    stored.pop("replaceFinished", None)
    return stored


def from_stored(stored: dict[str, Any]) -> dict[str, Any]:
    """Returns stored options under the names that users give."""
    options: dict[str, Any] = {"attempts": 0, "delay": 0} | optsFromJSON(stored)
    if telemetry := {key: options.pop(short) for key, short in _TELEMETRY.items() if short in options}:
        options["telemetry"] = telemetry
    return options


def _whole_seconds(value: object, name: str) -> int:
    return integer(math.ceil(value.total_seconds()) if isinstance(value, timedelta) else value, name)


def _days_or_more(value: object, name: str) -> int:
    """Returns an age in seconds. A sweep looks at a job's own age only once the job is a day old."""
    return integer(_whole_seconds(value, name), name, SHORTEST_OWN_AGE)


def _backoff(value: object, name: str) -> dict[str, Any]:
    if not isinstance(value, Mapping):
        return {"type": "fixed", "delay": millis(value, name)}
    required = ("type", "delay") if value.get("type") in _BACKOFFS else ("type",)
    return checked(
        value, {"type": _backoff_type, "delay": millis, "maxDelay": millis, "jitter": fraction}, name, required
    )


def _backoff_type(value: Any, name: str) -> str:
    """Returns the type. Any name may be a worker's own strategy, so only a likely misspelling is refused."""
    kind = text(value, name)
    if not kind.startswith(_BACKOFFS) and (near := difflib.get_close_matches(kind.lower(), _BACKOFFS, 1, 0.8)):
        raise InvalidOptionError(f"Unknown {name} {kind!r}; did you mean {near[0]!r}?")
    return kind


def _deduplication(value: object, name: str) -> dict[str, Any]:
    checks = {"id": text, "ttl": millis, **dict.fromkeys(("extend", "replace", "reschedule", "keepLastIfActive"), flag)}
    return checked(value, checks, name, ["id"])


def _context(value: object, name: str) -> dict[str, str]:
    """Returns a checked `context`. It holds only text, as BullMQ's scripts would change other JSON values."""
    keys = [text(key, f"Each key of {name}") for key in value] if isinstance(value, Mapping) else []
    return checked(value, dict.fromkeys(keys, text), name)


_BACKOFFS = ("fixed", "exponential")
_TELEMETRY = {"metadata": "tm", "omitContext": "omc"}
_REPLACED = {"repeat": "queue.upsertJobScheduler()", "debounce": "'deduplication'"}
_CHECKS: Mapping[str, Check] = {
    "attempts": integer,
    "backoff": _backoff,
    "delay": millis,
    "priority": priority,
    "jobId": names.job_id,
    "timestamp": millis,
    "removeOnComplete": retention,
    "removeOnFail": retention,
    "keepFor": lambda value, name: checked(value, dict.fromkeys(("completed", "failed"), _days_or_more), name),
    "keepLogs": integer,
    "stackTraceLimit": integer,
    "sizeLimit": integer,
    "deduplication": _deduplication,
    "group": group_option,
    "parent": lambda value, name: checked(value, {"id": text, "queue": text}, name, ["id", "queue"]),
    "telemetry": lambda value, name: checked(value, {"metadata": text, "omitContext": flag}, name),
    "correlationId": text,
    "context": _context,
    **dict.fromkeys(("lifo", "replaceFinished", *ON_FAILURE), flag),
}
