"""Lets an add or a send wait for the caller's Django transaction.

A call is in a transaction when a query made in its place would be: on the thread of the `atomic` block, or in a
coroutine that this thread runs with `async_to_sync`.
"""

import importlib
import operator
import sys
from collections.abc import Callable, Collection, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache, partial
from typing import Any, Protocol, TypeVar

from oneunit_redis.errors import InvalidOptionError
from oneunit_redis.runtime.sync import is_sync

_T = TypeVar("_T")


class Transaction(Protocol):
    def on_commit(self, action: Callable[[], object], job_ids: Collection[str] = ()) -> None:
        """Calls `action` after the commit, and never after a rollback. `job_ids` are the jobs that it will add."""

    def will_add(self, job_id: str) -> bool:
        """Returns whether a job with this id is waiting for the commit."""


_IMMEDIATELY = ContextVar("oneunit_redis_immediately", default=False)

uses_django: Callable[[], bool] = partial(operator.contains, sys.modules, "django.db")
"""Returns whether Django's database layer has been imported. Every add asks, so this is not a Python function."""


def open_transaction() -> Transaction | None:
    """Returns this thread's transaction, if an add made here and now must wait for it."""
    return _django().find_transaction() if uses_django() and not _IMMEDIATELY.get() else None


def may_be_in_transaction() -> bool:
    """Returns False if `in_transaction` would find no transaction."""
    if not uses_django() or _IMMEDIATELY.get():
        return False
    return bool(_django().find_transaction() if is_sync() else _django().is_under_async_to_sync())


async def in_transaction(function: Callable[[Transaction], _T]) -> _T | None:
    """Returns `function(transaction)`, called on the thread of the caller's transaction, or None if there is none."""

    def call() -> _T | None:
        return function(transaction) if (transaction := open_transaction()) else None

    if is_sync():
        return call()
    return await _django().call_on_waiting_thread(call) if may_be_in_transaction() else None


@contextmanager
def immediately() -> Iterator[None]:
    """Makes the adds and sends in the block go to Redis at once, whatever becomes of the transaction."""
    token = _IMMEDIATELY.set(True)
    try:
        yield
    finally:
        _IMMEDIATELY.reset(token)


async def require_committed(job_id: str) -> None:
    """Refuses to wait for a job that the caller's own transaction has yet to add."""
    if await in_transaction(lambda transaction: transaction.will_add(job_id)):
        raise InvalidOptionError(
            f"Job {job_id} is added when this transaction commits, so it cannot end before then. "
            "Wait after the commit, or add it under `with oneunit_redis.django.immediately():`"
        )


@cache
def _django() -> Any:
    return importlib.import_module("oneunit_redis.django.transactions")
