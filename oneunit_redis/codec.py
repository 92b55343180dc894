"""Encodes and decodes JSON that Python and Node read the same way."""

import dataclasses
import enum
import json
import math
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import suppress
from decimal import Decimal
from typing import Any

import orjson

from oneunit_redis.errors import InvalidPayloadError

MAX_PAYLOAD_BYTES = 64 * 1024 * 1024
MAX_NESTING = 1024
"""The deepest nesting that orjson reads."""

UNSAFE_INTEGER = "it holds an integer beyond 2**53, which Node would read as another number. Send it as a string"
_NOT_FINITE = "it holds NaN or infinity"
_SECRET = "it holds a secret, which would be stored as asterisks. Send a reference to it, or get_secret_value()"
_SECRET_MASK = "**********"

_FLAGS = orjson.OPT_STRICT_INTEGER | orjson.OPT_NON_STR_KEYS
_SCALARS: frozenset[type] = frozenset({str, int, bool, type(None)})
_ORJSON_LIMITS = ("Integer exceeds", "Recursion limit", "str is not valid", "Dict key must", "Dict integer key")
"""How orjson's errors start when the value may still have a form in JSON."""


class Encoded(bytes):
    """A whole value's JSON, which has been checked already. `dumps` checks only its size."""

    __slots__ = ()


def dumps(value: Any, what: str = "data") -> bytes:
    """Encodes plain data, datetimes, UUIDs, decimals, enums, dataclasses and pydantic models.

    Whatever Node wrote and `loads` returned can be encoded again.
    Raises `InvalidPayloadError`, which names `what` and the cause but never the value.
    """
    if type(value) is Encoded and len(value) <= MAX_PAYLOAD_BYTES:
        return value
    try:
        try:
            encoded = orjson.dumps(value, _convert, _FLAGS)
        except TypeError as error:
            if not str(error).startswith(_ORJSON_LIMITS):
                raise
            encoded = _dumps_in_pieces(value)
    except TypeError as error:
        cause = str(error.__cause__ if isinstance(error.__cause__, InvalidPayloadError) else error)
    else:
        if len(encoded) > MAX_PAYLOAD_BYTES:
            raise InvalidPayloadError(
                f"The {what} is {len(encoded):,} bytes as JSON, past the limit of {MAX_PAYLOAD_BYTES:,}. "
                "Store it elsewhere and pass a reference"
            )
        # orjson writes NaN and infinity as null, so only output with a null needs the search.
        # `partition` finds it sooner than `find` or `in` would.
        if not encoded.partition(b"null")[1] or not _holds_non_finite(value):
            return b"%b" % encoded  # This is `compact_copy` written out, which saves a call for each job.
        cause = _NOT_FINITE
    # This is raised outside `except`, because the cause of orjson's error may quote the value.
    raise InvalidPayloadError(f"Cannot store the {what} as JSON: {cause}")


def compact_copy(encoded: bytes) -> bytes:
    """Returns a copy of orjson's output that is cheap to keep. The original holds a buffer of 4 KiB or more."""
    return b"%b" % encoded


def loads(encoded: str | bytes) -> Any:
    """Decodes JSON. Raises `ValueError`, with a position and none of the content."""
    try:
        return orjson.loads(encoded)
    except orjson.JSONDecodeError:
        pass
    try:  # Node writes a string that was cut inside an emoji with a lone surrogate, which orjson refuses.
        return json.loads(encoded, parse_constant=_refuse_constant)
    except (ValueError, RecursionError) as error:
        cause = str(error)
    raise ValueError(f"not valid JSON ({cause})")


def _refuse_constant(name: str) -> None:
    raise ValueError(f"{name} is not a JSON value")


def _convert(value: Any) -> Any:
    """Returns plain data for a value whose type orjson does not know."""
    if isinstance(value, tuple):
        return list(value)
    if type(value) is Encoded:  # It is past the size limit, for which `dumps` goes on to raise.
        return orjson.Fragment(bytes(value))
    if isinstance(value, float):
        return float(value)
    if isinstance(value, Decimal):
        if not value.is_finite():
            raise InvalidPayloadError(_NOT_FINITE)
        return str(value)  # As pydantic writes it. A JSON number would lose digits in Node.
    if _is_secret(value):
        raise InvalidPayloadError(_SECRET)
    if hasattr(value, "model_dump"):
        return _dump_model(value)
    raise TypeError


def _dump_model(model: Any) -> Any:
    """Returns a pydantic model as plain data, unless pydantic has written a mask in place of one of its secrets."""
    plain = model.model_dump(mode="json", by_alias=True)
    if secrets := _secrets_in(model.model_dump()):
        # A field's own serializer may reveal its secret, and a subclass of Secret may choose its own mask.
        masks = {mask for each in secrets if each.get_secret_value() != "" for mask in (str(each), _SECRET_MASK)}
        if any(isinstance(item, str) and item and item in masks for item in _leaves(plain)):
            raise InvalidPayloadError(_SECRET)
    return plain


def _secrets_in(value: Any) -> list[Any]:
    """Returns the secret wrappers, such as `SecretStr`, anywhere in a value."""
    unknown: list[Any] = []
    try:  # orjson finds the objects that are not plain data far faster than a loop does.
        orjson.dumps(value, unknown.append, orjson.OPT_NON_STR_KEYS)
    except TypeError:
        unknown = [value]
    return [item for item in _leaves(unknown) if _is_secret(item)] if unknown else []


def _is_secret(value: object) -> bool:
    return hasattr(type(value), "get_secret_value")


def _holds_non_finite(value: Any) -> bool:
    for item in _leaves(value, _SCALARS):  # noqa: SIM110 (a generator would double the cost for a small value)
        if isinstance(item, float) and not math.isfinite(item):
            return True
    return False


def _leaves(value: Any, skip: frozenset[type] = frozenset()) -> list[Any]:
    """Returns each value inside `value` that is not a container, unless its type is in `skip`.

    It follows only what has been written or dumped already, so it cannot meet a cycle.
    """
    pending, leaves = [value], []
    for item in pending:
        if type(item) in skip:
            continue
        if isinstance(item, dict):
            pending += item
            pending += item.values()
        elif isinstance(item, float):
            leaves.append(item)
        elif isinstance(item, (list, tuple, set, frozenset, deque)):
            pending += item
        elif isinstance(item, enum.Enum):
            pending.append(item.value)
        elif dataclasses.is_dataclass(item):
            pending += _public_fields(item).values()
        elif hasattr(item, "model_dump"):
            pending.append(item.model_dump())
        else:
            leaves.append(item)
    return leaves


def _public_fields(instance: Any) -> dict[str, Any]:
    """Returns the attributes of a dataclass instance that orjson writes."""
    slotted = "__slots__" in vars(type(instance)) or not hasattr(instance, "__dict__")
    names = [field.name for field in dataclasses.fields(instance)] if slotted else vars(instance)
    return {name: getattr(instance, name) for name in names if not name.startswith("_")}


def _dumps_in_pieces(value: Any) -> bytes:
    """Encodes what orjson reads and does not write: lone surrogates, large integers and deep nesting.

    This slow path writes the containers itself, without recursion, and leaves most other values to orjson.
    """
    output = bytearray()
    # Each open container has its members, each with the text that goes before it, and its closing bracket.
    stack: list[tuple[Iterator[tuple[bytes, Any]], bytes]] = [(iter([(b"", value)]), b"")]
    while stack and len(output) <= MAX_PAYLOAD_BYTES:
        if len(stack) > MAX_NESTING + 1:
            raise InvalidPayloadError(f"it refers to itself, or is nested more than {MAX_NESTING} levels deep")
        members, closing = stack[-1]
        if (member := next(members, None)) is None:
            output += closing
            stack.pop()
            continue
        prefix, item = member
        item = _unwrap(item)
        if isinstance(item, dict):
            output += prefix + b"{"
            stack.append((_separated((_key(key), each) for key, each in item.items()), b"}"))
        elif isinstance(item, list | tuple):
            output += prefix + b"["
            stack.append((_separated((b"", each) for each in item), b"]"))
        else:
            output += prefix + _scalar(item)
    return bytes(output)


def _separated(members: Iterable[tuple[bytes, Any]]) -> Iterator[tuple[bytes, Any]]:
    return ((b"," + key if position else key, item) for position, (key, item) in enumerate(members))


def _unwrap(value: Any) -> Any:
    if isinstance(value, enum.Enum):
        value = value.value
    if dataclasses.is_dataclass(value):
        return _public_fields(value)
    if hasattr(value, "model_dump"):
        try:
            return _dump_model(value)
        except InvalidPayloadError:
            raise
        except Exception:  # pydantic's error can quote the value.
            raise InvalidPayloadError(f"Type is not JSON serializable: {type(value).__name__}") from None
    return value


def _key(key: Any) -> bytes:
    if isinstance(key, str):
        return _scalar(key) + b":"
    return orjson.dumps({_convert(key) if isinstance(key, Decimal) else key: 0}, option=_FLAGS)[1:-2]


def _scalar(value: Any) -> bytes:
    if isinstance(value, int) and abs(value) >= 2**53:
        # Node prints a number below 1e21 as the shortest digits that identify its float, padded with zeros.
        if abs(value) < 10**21 and Decimal(repr(float(value))) == value:
            return b"%d" % value
        raise InvalidPayloadError(UNSAFE_INTEGER)
    if isinstance(value, str):
        with suppress(TypeError):
            return orjson.dumps(value)
        return json.dumps(value).encode()  # This escapes a lone surrogate, as Node does.
    return orjson.dumps(value, _convert, _FLAGS)
