"""Gives each item of a shared write its own result. An error stands in the place of a result, until it is raised."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

from oneunit_redis.client.receipts import map_retry
from oneunit_redis.errors import OutcomeUnknownError

CANCELLED = "The task that carried this write was cancelled. It may or may not have been stored"


def result_at(index: int, results: Sequence[Any]) -> Any:
    """Returns an item's result, or raises its error."""
    if isinstance(result := results[index], Exception):
        raise result
    return result


def error_for_each(error: Exception, count: int) -> list[Exception]:
    """Returns a copy of a whole write's error for each of its items. A copy's `retry()` returns that item's result."""
    if isinstance(error, OutcomeUnknownError):
        return [map_retry(error, partial(result_at, index)) for index in range(count)]
    return [copy.copy(error) for _ in range(count)]
