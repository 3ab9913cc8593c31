"""Serves every route under /models/{name}/ too."""

from collections.abc import Iterable
from urllib.parse import quote

from starlette.applications import Starlette
from starlette.datastructures import Headers
from starlette.responses import RedirectResponse
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send

from tiffin.errors import TiffinError, Unavailable
from tiffin.front.access import own_note
from tiffin.front.app import error_response
from tiffin.front.gateway import Gateway, Pin, no_such_model, pin

_PREFIX = "/models/"


def splits(path: str, names: Iterable[str]) -> list[tuple[str, str]]:
    """Returns each model that the path may name, with the rest of the path. The longest name comes first."""
    found = [
        (name, path.removeprefix(start))
        for name in names
        # A folder's first slash may have been lost in the URL.
        for start in (_PREFIX + name, _PREFIX + name.removeprefix("/"))
        if f"{path}/".startswith(f"{start}/")
    ]
    return sorted(found, key=lambda split: (len(split[1]), len(split[0])))


class ModelPaths:
    """Pins a request to the model in its path, and makes that prefix the root path, which routing leaves out.

    It runs after the key's check, so a caller without the key cannot learn which names exist.
    """

    def __init__(self, app: ASGIApp, front: Starlette) -> None:
        self._app = app
        self._front = front
        # TIFFIN_PREDICT_ROUTE and Vertex AI's routes may start with the prefix too.
        self._own_paths = {route.path for route in front.routes if isinstance(route, Route)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        root = scope.get("root_path", "")
        path = scope["path"].removeprefix(root) if scope["type"] == "http" else ""
        if not path.startswith(_PREFIX) or path in self._own_paths:
            return await self._app(scope, receive, send)
        gateway: Gateway = self._front.state.gateway
        try:
            name, rest = await self._split(path, gateway)
        except TiffinError as error:
            status, headers = (503, {"Retry-After": "1"}) if isinstance(error, Unavailable) else (404, None)
            return await error_response(path, str(error), status, headers)(scope, receive, send)
        if not rest and scope["method"] == "GET" and "text/html" in Headers(scope=scope).get("accept", ""):
            # The playground's links are relative, so its address must end with a slash.
            return await RedirectResponse(f"./{quote(path.rpartition('/')[2])}/")(scope, receive, send)
        note, root = own_note(), root + path.removesuffix(rest)
        note.model, note.route = name, rest or "/"
        token = pin.set(Pin(gateway.client_of(name)))
        try:
            return await self._app({**scope, "root_path": root, "path": root + note.route}, receive, send)
        finally:
            pin.reset(token)

    async def _split(self, path: str, gateway: Gateway) -> tuple[str, str]:
        status = await gateway.poller.known_status()
        if not (found := self._routed(path, status.names)) and status.keys:  # It may be newer than the last poll.
            status = await gateway.poller.fresh_status()
            found = self._routed(path, status.names)
        if found := found or splits(path, status.names):
            return found[0]
        raise no_such_model(self._unknown_name(path), status.names)

    def _routed(self, path: str, names: list[str]) -> list[tuple[str, str]]:
        return [(name, rest) for name, rest in splits(path, names) if self._is_route(rest or "/")]

    def _unknown_name(self, path: str) -> str:
        parts = path.removeprefix(_PREFIX).split("/", 8)
        ends = (end for end in range(1, len(parts)) if self._is_route("/" + "/".join(parts[end:])))
        return "/".join(parts[: next(ends, None)])

    def _is_route(self, path: str) -> bool:
        scope = {"type": "http", "method": "GET", "path": path}
        return any(route.matches(scope)[0] != Match.NONE for route in self._front.routes)
