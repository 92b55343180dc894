"""Asks sentinels where a primary is."""

import asyncio
from typing import Any, Literal

import redis.exceptions
from redis.asyncio import Redis
from redis.asyncio.sentinel import MasterNotFoundError, Sentinel

from oneunit_redis.errors import AuthenticationError


class Sentinels(Sentinel):
    """Reports what each sentinel answered. redis-py's error gives no cause, or each client's repr with its login."""

    def __init__(self, *args: Any, force_master_ip: str | None = None, **options: Any) -> None:
        super().__init__(*args, **options)
        self._primary_host = force_master_ip

    async def discover_master(self, service_name: str) -> tuple[str, int]:
        """Returns the primary's address, and moves the sentinel that gave it to the front of the list."""
        causes, refused = [], 0
        for sentinel in list(self.sentinels):
            try:
                primaries: Any = await sentinel.sentinel_masters()
            except redis.exceptions.AuthenticationError:
                cause, refused = "refused the login", refused + 1
            except redis.exceptions.RedisError as error:
                cause = "is not a sentinel" if "unknown command" in str(error) else f"failed ({error})"
            else:
                if (state := primaries.get(service_name)) and self.check_master_state(state, service_name):
                    self.sentinels.sort(key=lambda each: each is not sentinel)
                    return self._address_in(state)
                cause = "cannot vouch for it" if state else f"watches only {sorted(primaries)}"
            causes.append(f"{_address(sentinel)} {cause}")
        if refused == len(causes):
            raise AuthenticationError(
                f"The sentinels of {service_name!r} refused the login. They have one of their own: "
                "give sentinel_password, and sentinel_username if they have users"
            )
        raise MasterNotFoundError(f"no sentinel names the primary {service_name!r}: {'; '.join(causes)}")

    async def verdict(self, service_name: str, server: object) -> Literal["primary", "failing over", "replaced"]:
        """Returns what the sentinels say of the (host, port) `server`. Raises `ConnectionError` if none answers.

        Every sentinel is asked, because only the one that leads a failover knows of it from the start.
        """
        asking: list[Any] = [sentinel.sentinel_masters() for sentinel in self.sentinels]
        answers = await asyncio.gather(*asking, return_exceptions=True)
        states = [answer[service_name] for answer in answers if isinstance(answer, dict) and service_name in answer]
        if not states:
            raise redis.exceptions.ConnectionError("no sentinel says that this server is still the primary")
        naming_it = [state for state in states if self._address_in(state) == server]
        if any("failover_in_progress" in state["flags"] for state in naming_it):
            return "failing over"
        return "replaced" if _latest_epoch(naming_it) < _latest_epoch(states) else "primary"

    def _address_in(self, state: dict[str, Any]) -> tuple[str, int]:
        return self._primary_host or state["ip"], state["port"]


def _latest_epoch(states: list[dict[str, Any]]) -> int:
    return max((int(state["config-epoch"]) for state in states), default=-1)


def _address(sentinel: Redis) -> str:
    return "{host}:{port}".format_map(sentinel.get_connection_kwargs())
