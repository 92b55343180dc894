"""Turns the arguments of an add into a job that is checked, encoded and ready to send."""

import copy
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import orjson
from bullmq.job import optsEncodeMap

from oneunit_redis.codec import compact_copy, dumps
from oneunit_redis.errors import InvalidOptionError
from oneunit_redis.options import known, text
from oneunit_redis.queues import names
from oneunit_redis.queues.group_limits import MAX_ID_LENGTH
from oneunit_redis.queues.job import Job
from oneunit_redis.queues.job_options import (
    ON_FAILURE,
    default_options,
    job_options,
    over_defaults,
    require_consistent,
    require_within_size_limit,
    to_stored,
)
from oneunit_redis.queues.retention import MARK
from oneunit_redis.runtime.cache import BoundedCache
from oneunit_redis.runtime.objects import new_object

_EMPTY: Mapping[str, Any] = {}
_NOT_CACHED = None, None
_ANY_GROUP = {"id": "any"}
_LESS_USUAL = frozenset({"lifo", "parent", "deduplication", "timestamp", "replaceFinished"})


@dataclass(slots=True)
class EncodedOptions:
    """A job's options in the forms that an add needs. Jobs with the same options share one of these."""

    lua_table: Mapping[str, Any]
    """The options as lua/add_jobs.lua takes them."""
    fields: Mapping[bytes, bytes]
    """The fields of the job's hash that come from the options."""
    job_id: str | None
    size_limit: int
    group: str | None = None
    """The group's id. Jobs whose options differ only in this share one `lua_table`, which leaves it out."""


@dataclass(slots=True, init=False)
class EncodedJob:
    """A job that is ready to send. `job` is what the caller gets back, once it has been given its id.

    Every add makes one, so it has no `__init__` to run.
    """

    job: Job
    options: EncodedOptions
    data: bytes


class JobEncoder:
    """Encodes the jobs of one queue, with the default options that the queue has at the time."""

    def __init__(self, queue: Any) -> None:
        self._queue = queue
        self._cache: BoundedCache[bytes, tuple[object, EncodedOptions]] = BoundedCache(256)
        """Options as they were given and as they are encoded, by their JSON."""
        self._last_in_flow: tuple[Mapping[str, Any], EncodedOptions]
        """The options of a flow's last job, and their encoding. Its siblings usually have the same."""
        self._load_defaults()

    def encode(self, name: object, data: Any, opts: Any, options: EncodedOptions | None = None) -> EncodedJob:
        """Returns an encoded job. Raises `InvalidOptionError` or `InvalidPayloadError`.

        `options` stand in for `opts` if they have been encoded already.
        """
        queue = self._queue
        if options is None:
            if queue.jobsOpts != self._defaults_as_given:
                self._load_defaults()
            options = self._no_options if opts is None or opts == _EMPTY else self._cached(opts)
        if type(name) is not str or not name.isascii():
            name = text(name, "The job's name")
        if data is None:
            data = {}
        encoded = dumps(data)
        if options.size_limit:
            require_within_size_limit(name, encoded, options.size_limit)
        job = new_object(Job)
        job.queue, job._stored = queue, options.fields
        job.name, job.data = name, data
        ready = EncodedJob()
        ready.job, ready.options, ready.data = job, options, encoded
        return ready

    def encode_in_flow(
        self, name: object, data: Any, options: Mapping[str, Any], job_id: str, *, has_children: bool
    ) -> EncodedJob:
        """Returns an encoded job of a flow, which names its own queue and id. `options` have been checked."""
        if self._queue.jobsOpts != self._defaults_as_given:
            self._load_defaults()
        last_options, shared = self._last_in_flow
        if options != last_options:
            self._last_in_flow = options, (shared := self._encode_options(options))
        lua_table = {**shared.lua_table, "id": job_id, "queue": self._queue.backend.base, "hasChildren": has_children}
        own = EncodedOptions(lua_table, shared.fields, job_id, shared.size_limit, shared.group)
        return self.encode(name, data, None, own)

    def _load_defaults(self) -> None:
        """Checks the queue's default options, which its user may have changed, and forgets what came from others."""
        given = copy.deepcopy(self._queue.jobsOpts)
        self._defaults = default_options(given, {})
        self._no_options = self._encode_options({})
        self._only_group: EncodedOptions | None = None
        self._last_in_flow = {}, self._no_options
        self._cache.clear()
        self._defaults_as_given = given

    def _cached(self, opts: Any) -> EncodedOptions:
        """Returns the encoded options, from a cache. Their JSON is its key, which is quick and tells 1 from True."""
        if type(opts) is not dict:
            return self._encode_options(job_options(opts))
        if "jobId" in opts:  # No two jobs have the same id, so only the other options are worth caching.
            others = opts.copy()
            if (job_id := others.pop("jobId")) is None or "replaceFinished" in others:
                return self._encode_options(job_options(opts))
            return _with_id(self._cached(others) if others else self._no_options, names.job_id(job_id))
        group = opts.get("group")
        group_id = type(group) is dict and len(group) == 1 and group.get("id")
        if type(group_id) is str and 0 < len(group_id) <= MAX_ID_LENGTH and group_id.isprintable():
            # A queue may have more groups than the cache has room, so one entry stands for them all.
            if len(opts) > 1:
                return _in_group(self._cached_as_given({**opts, "group": _ANY_GROUP}), group_id)
            self._only_group = self._only_group or self._encode_options(job_options({"group": _ANY_GROUP}))
            return _in_group(self._only_group, group_id)
        return self._cached_as_given(opts)

    def _cached_as_given(self, opts: dict[str, Any]) -> EncodedOptions:
        try:
            key = orjson.dumps(opts)
        except TypeError:  # A timedelta, or a value that the check will name.
            return self._encode_options(job_options(opts))
        cached_opts, encoded = self._cache.get(key, _NOT_CACHED)
        if not encoded or opts != cached_opts:  # A wrong value, such as a UUID, may have the JSON of a right one.
            encoded = self._encode_options(job_options(opts))
            self._cache[compact_copy(key)] = orjson.loads(key), encoded
        return encoded

    def _encode_options(self, given: Mapping[str, Any]) -> EncodedOptions:
        options = over_defaults(self._defaults, given)
        require_consistent(options)
        group = options.pop("group", None)
        stored = compact_copy(orjson.dumps({**to_stored(options), **MARK}))
        delay, priority = b"%d" % options.get("delay", 0), b"%d" % options.get("priority", 0)
        fields = {b"opts": stored, b"delay": delay, b"priority": priority}
        lua_table = {"json": stored, "delay": delay, "priority": priority}
        if job_id := options.get("jobId"):
            lua_table["id"] = job_id
        if not _LESS_USUAL.isdisjoint(options):
            self._add_less_usual(options, lua_table, fields)
        encoded = EncodedOptions(lua_table, fields, job_id, options.get("sizeLimit", 0))
        return _in_group(encoded, group["id"]) if group else encoded

    def _add_less_usual(
        self, options: Mapping[str, Any], lua_table: dict[str, Any], fields: dict[bytes, bytes]
    ) -> None:
        lua_table |= {key: options[key] for key in ("lifo", "replaceFinished", "deduplication") if options.get(key)}
        if timestamp := options.get("timestamp"):
            lua_table["timestamp"] = b"%d" % timestamp
        if parent := options.get("parent"):
            if self._queue.backend.transport.clustered:
                names.require_same_slot(self._queue.qualifiedName, parent["queue"], "a job and its parent")
            link = {"id": parent["id"], "queueKey": parent["queue"]}
            link |= {optsEncodeMap[key]: True for key in ON_FAILURE if options.get(key)}
            lua_table["parentKey"] = parent_key = f"{parent['queue']}:{parent['id']}"
            lua_table["parent"] = fields[b"parent"] = compact_copy(orjson.dumps(link))
            fields[b"parentKey"] = parent_key.encode()


def _in_group(options: EncodedOptions, group_id: str) -> EncodedOptions:
    """Returns the same options for a job of the group `group_id`."""
    lua_table = options.lua_table
    stored = b'{"group":{"id":%b},%b' % (orjson.dumps(group_id), lua_table["json"][1:])
    return EncodedOptions(lua_table, {**options.fields, b"opts": stored}, options.job_id, options.size_limit, group_id)


def _with_id(options: EncodedOptions, job_id: str) -> EncodedOptions:
    """Returns the same options for a job whose id is `job_id`."""
    member = b'{"jobId":%b,' % orjson.dumps(job_id)
    lua_table = {**options.lua_table, "id": job_id, "json": member + options.lua_table["json"][1:]}
    fields = {**options.fields, b"opts": member + options.fields[b"opts"][1:]}
    return EncodedOptions(lua_table, fields, job_id, options.size_limit, options.group)


def require_entry(entry: Any, keys: frozenset[str], what: str) -> None:
    """Checks the shape of one job in a bulk or a flow."""
    if not isinstance(entry, Mapping):
        raise InvalidOptionError(f"Each {what} must be a dict with a name and data, not {type(entry).__name__}")
    known(entry, keys, f"key in a {what}:")
