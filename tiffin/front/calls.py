"""Calls to the model service."""

from collections.abc import Awaitable, Callable
from typing import Any, Protocol, TypeVar

import aiohttp

from tiffin.errors import Unavailable

Result = TypeVar("Result")


class ModelApi(Protocol):
    """service.py's Model, as BentoML's proxy offers it."""

    async def predict(self, requests: list[tuple[int, bytes]]) -> list[bytes]: ...

    async def predict_heavy(self, requests: list[bytes]) -> list[bytes]: ...

    async def status(self) -> list[bytes]: ...

    async def totals(self) -> dict[str, float]: ...


async def call(method: Callable[..., Awaitable[Result]], *arguments: Any) -> Result:
    try:
        try:
            return await method(*arguments)
        except aiohttp.ClientConnectionError:
            # The model service closes idle connections, at times just as we reuse one.
            return await method(*arguments)
    except (aiohttp.ClientError, TimeoutError) as error:
        raise Unavailable("the model service cannot be reached") from error
