"""Rules for the names of queues and jobs, which become parts of Redis keys."""

import re

from redis.crc import key_slot

from oneunit_redis.errors import InvalidOptionError
from oneunit_redis.options import text

DEFAULT_PREFIX = "bull"

OWN_KEYS = frozenset(
    {"active", "wait", "waiting-children", "paused", "completed", "failed", "delayed", "prioritized", "priority"}
    | {"stalled", "stalled-check", "limiter", "repeat", "id", "meta", "metrics", "events", "marker", "pc", "de", "dn"}
)
"""A job's key is the queue's base and its id, so these ids would land on the queue's own keys."""

_ONE_COLON_FAMILIES = frozenset({"receipt", "fan-out", "schedules"})
"""These keys hold one ':', which no job id does, so an id such as "receipt:order:7" stays free."""
KEY_FAMILIES = frozenset({"repeat", "metrics", "de", "dn", "meta"}) | _ONE_COLON_FAMILIES
"""The queue has keys of its own that start with each of these words and ':'."""
JOB_KEY_SUFFIXES = frozenset({"lock", "logs", "dependencies", "processed", "failed", "unsuccessful"})
_INTEGER = re.compile(r"0|-?[1-9][0-9]*")
_HASH_TAG = re.compile(r"[^{]*\{[^}]+\}")


def key_prefix(given: object) -> str:
    return DEFAULT_PREFIX if given is None else text(given, "prefix")


def queue_name(name: object) -> str:
    if ":" in (checked := text(name, "The queue name")):
        raise InvalidOptionError(f"The queue name {checked!r} must not hold ':'. Use prefix= to group queues")
    return checked


def split_base(base: str) -> tuple[str, str]:
    """Returns the prefix and the queue's name in "<prefix>:<name>:". Only the prefix may hold ':'."""
    prefix, _, name = base.removesuffix(":").rpartition(":")
    return prefix, name


def job_id(value: object, name: str = "jobId") -> str:
    """Returns a custom job id that follows Node's rules, and whose key is none of the queue's own."""
    checked = text(value, name)
    parts = checked.split(":")
    if _INTEGER.fullmatch(checked):
        raise InvalidOptionError(f"{name} must not be an integer, as the queue's own ids are. Use 'job-{checked}'")
    if len(parts) > 1 and (len(parts) != 3 or parts[0] == "0"):
        raise InvalidOptionError(f"{name} must not hold ':'. Use '-' or '|' between its parts")
    if checked in OWN_KEYS:
        raise InvalidOptionError(f"{name} must not be {checked!r}, which names one of the queue's own keys")
    if parts[0] in KEY_FAMILIES and parts[0] not in _ONE_COLON_FAMILIES:
        raise InvalidOptionError(f"{name} must not start with '{parts[0]}:', as some of the queue's own keys do")
    return checked


def could_be_job(job_id: str) -> bool:
    """Returns whether a lookup by this id would read a job, and not another of the queue's keys."""
    first, *rest = job_id.split(":")
    if not rest:
        return bool(first) and first not in OWN_KEYS
    if first in _ONE_COLON_FAMILIES and len(rest) == 1:
        return False
    if first in KEY_FAMILIES - _ONE_COLON_FAMILIES:
        # A scheduler is at "repeat:<id>", and its jobs are at "repeat:<id>:<time>".
        return first == "repeat" and len(rest) > 1 and rest[-1].isdigit()
    return len(rest) == 2 or rest[-1] not in JOB_KEY_SUFFIXES


def hash_tag_advice(prefix: str, name: str) -> InvalidOptionError:
    # A tag is never added unasked: Node would look for the keys without it.
    return InvalidOptionError(
        f"On a cluster, the keys of queue {name!r} need a hash tag. Name it '{{{name}}}', "
        f"or pass prefix='{{{prefix}}}', and do the same in every Node program that uses it"
    )


def require_hash_tag(prefix: str, name: str) -> None:
    if not _HASH_TAG.match(f"{prefix}:{name}"):
        raise hash_tag_advice(prefix, name)


def require_same_slot(one: str, other: str, why: str) -> None:
    """Raises unless two queues, given by their qualified names, are in one cluster slot. `why` names them."""
    if key_slot(f"{one}:".encode()) != key_slot(f"{other}:".encode()):
        raise InvalidOptionError(
            f"On a cluster, {why} must share one hash tag, and {one!r} and {other!r} do not. "
            "Put the tag in the prefix, such as prefix='{bull}'"
        )
