"""Tells, quickly enough for every add, whether an OpenTelemetry provider may have been set.

redis-py imports OpenTelemetry wherever it is installed, and the API's public getters then search the environment at
each call, which takes over a microsecond. So this reads the private variable that each getter reads. If a getter no
longer reads it, this warns, and from then on leaves every answer to that getter.
"""

import os
import sys
import warnings
from collections.abc import Callable
from functools import partial


class _Provider:
    """One kind of provider, which the function `getter_name` of the module `api` gets."""

    def __init__(self, api: str, getter_name: str, variable: str, setting: str) -> None:
        self._api, self._getter_name, self._variable, self._setting = api, getter_name, variable, setting
        self.may_be_set: Callable[[], object] = self._look_for_getter
        """Returns a false value only if the getter would find none. It becomes one lookup once `api` is imported."""

    def _look_for_getter(self) -> object:
        if self._api not in sys.modules:
            return False
        api, name, variable = self._api, self._getter_name, self._variable
        if not (getter := getattr(sys.modules[api], name, None)):  # Another thread may still be importing the module.
            return False
        self.may_be_set = lambda: True
        if variable not in getattr(getattr(getter, "__code__", None), "co_names", ()):
            message = f"{api}.{name} no longer reads {variable}, so adds are slower. Upgrade oneunit_redis"
            warnings.warn(message, RuntimeWarning, stacklevel=1)
        elif self._setting not in os.environ:
            self.may_be_set = partial(getter.__globals__.get, variable)
        return self.may_be_set()


TRACER = _Provider("opentelemetry.trace", "get_tracer_provider", "_TRACER_PROVIDER", "OTEL_PYTHON_TRACER_PROVIDER")
METER = _Provider("opentelemetry.metrics", "get_meter_provider", "_METER_PROVIDER", "OTEL_PYTHON_METER_PROVIDER")
