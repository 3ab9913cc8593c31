"""ASGI middleware that takes a POST straight to its route."""

from starlette.applications import Starlette
from starlette.requests import Request
from starlette.routing import Match, Route
from starlette.types import ASGIApp, Receive, Scope, Send


class DirectRoutes:
    """Skips two routers and their error handlers, which a `json_route` does not need. Other requests pass."""

    def __init__(self, app: ASGIApp, front: Starlette) -> None:
        self._app = app
        self._front = front
        routes = [route for route in front.routes if isinstance(route, Route)]

        def is_first(route: Route) -> bool:
            posted = {"type": "http", "method": "POST", "path": route.path}
            return route is next((each for each in routes if each.matches(posted)[0] == Match.FULL), None)

        self._endpoints = {each.path: each.endpoint for each in routes if not each.param_convertors and is_first(each)}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path = scope["path"].removeprefix(scope.get("root_path", "")) if scope.get("method") == "POST" else ""
        if not (endpoint := self._endpoints.get(path)):
            return await self._app(scope, receive, send)
        scope.update(app=self._front, endpoint=endpoint, path_params={})
        response = await endpoint(Request(scope, receive, send))
        return await response(scope, receive, send)
