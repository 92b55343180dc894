"""The default serializer: MessagePack that Python and Node read the same way."""

import threading
from collections.abc import Callable
from datetime import datetime
from functools import partial
from typing import Any

import msgpack
import msgspec
import orjson

from oneunit_redis.codec import UNSAFE_INTEGER
from oneunit_redis.errors import InvalidPayloadError
from oneunit_redis.repositories.items import Item

_CHECKS = orjson.OPT_STRICT_INTEGER | orjson.OPT_PASSTHROUGH_DATETIME | orjson.OPT_PASSTHROUGH_DATACLASS
_TOO_DEEP = "it refers to itself, or is nested more than 253 levels deep"
"""The deepest nesting of an item's data: orjson's limit, minus one level for the item itself."""
_ADVICE = {
    "Integer exceeds": UNSAFE_INTEGER,
    "Dict key must": "it has a key that is not a plain str, which Node would change or refuse",
    "Recursion limit": _TOO_DEEP,
}
"""What each of orjson's errors means, by how it starts."""
_KEPT_BUFFER = 1024 * 1024
_SURROGATES = "surrogatepass"  # Node writes a short string that was cut inside an emoji with a lone surrogate.


class _PerThread(threading.local):
    """Keeps a packer for each thread: making one costs more than packing a small item, and threads cannot share it."""

    def __init__(self) -> None:
        self.renew()

    def renew(self) -> None:
        self.pack: Callable[[object], bytes] = msgpack.Packer(datetime=True, default=_convert).pack


def dumps(item: dict[str, Any]) -> bytes:
    """Packs an item. Raises `InvalidPayloadError`, with the cause and none of the data."""
    try:
        # orjson looks for what JavaScript misreads, which msgpack cannot refuse and a loop would find slowly.
        try:
            outline = orjson.dumps(item, _placeholder, _CHECKS)
        except TypeError as error:
            if not str(error).startswith("str is not valid"):
                raise
            outline = orjson.dumps(_escape_surrogates(item), _placeholder, _CHECKS)
    except RecursionError:
        raise InvalidPayloadError(_TOO_DEEP) from None
    except TypeError as error:
        cause = next((advice for start, advice in _ADVICE.items() if str(error).startswith(start)), str(error))
        raise InvalidPayloadError(cause) from None
    if outline.find(b'"__proto__":') >= 0 and (b'{"__proto__":' in outline or b',"__proto__":' in outline):
        raise InvalidPayloadError("it has the key __proto__, which Node refuses to read")
    try:
        packed = _thread.pack(item)
    except UnicodeEncodeError:  # A packer that takes lone surrogates is slower with every string.
        packed = msgpack.packb(item, datetime=True, default=_convert, unicode_errors=_SURROGATES)
    if len(packed) > _KEPT_BUFFER:  # A packer never shrinks its buffer.
        _thread.renew()
    return packed


loads = partial(msgpack.unpackb, timestamp=3, strict_map_key=False, unicode_errors=_SURROGATES)

load_item = msgspec.msgpack.Decoder(Item, ext_hook=lambda code, data: msgpack.ExtType(code, bytes(data))).decode
"""Decodes straight into an `Item`, which halves the CPU time of a large read. It refuses a numeric id or a lone
surrogate, which `loads` then reads."""


def value_prefix(id: str) -> bytes:
    """Returns the bytes that start a packed item with this id, so that Lua can check the id without unpacking."""
    return b"\x82\xa2id" + _thread.pack(id)


def _escape_surrogates(value: object) -> object:
    if isinstance(value, dict):
        return {_escape_surrogates(key) if type(key) is str else key: _escape_surrogates(value[key]) for key in value}
    if isinstance(value, list | tuple):
        return list(map(_escape_surrogates, value))
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def _placeholder(value: object) -> object:
    """Stands in for a value that JSON lacks, such as bytes or a date. The packer checks those."""
    return list(value) if isinstance(value, tuple) else None


def _convert(value: object) -> object:
    if isinstance(value, datetime):
        if value.utcoffset() is None:
            raise InvalidPayloadError("it holds a datetime with no time zone, which is no one instant")
        return msgpack.Timestamp.from_datetime(value)  # A subclass, which the packer does not know.
    raise InvalidPayloadError(
        f"MessagePack has no type for {type(value).__name__}. Convert it to plain data, or pass a serializer"
    )


_thread = _PerThread()
