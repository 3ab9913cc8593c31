"""The pages for a browser: the playground, and the API's document in the Swagger UI that BentoML ships."""

import functools
from pathlib import Path

from starlette.exceptions import HTTPException
from starlette.requests import Request as HttpRequest
from starlette.responses import Response
from starlette.routing import Route

from tiffin import samples
from tiffin.front import monitoring

_FOLDER = Path(__file__).parent
_TYPES = {".html": "text/html", ".css": "text/css", ".js": "text/javascript", ".svg": "image/svg+xml"}
_ASSETS = {
    **{path.name: (path, _TYPES[path.suffix]) for path in _FOLDER.iterdir() if path.suffix in (".css", ".js", ".svg")},
    **{f"sample-{kind}": sample for kind, sample in samples.FILES.items()},
}
_SWAGGER = ("/static_content/swagger-ui.css", "/static_content/swagger-ui-bundle.js")
# These paths need no key: they reveal nothing about the server, and a browser cannot send a key for them.
OPEN_PATHS = ("/ui", "/ui/", "/docs", "/docs/", *(f"/ui/{name}" for name in _ASSETS), *_SWAGGER)

# Should a caller's text ever become markup, it could neither run nor reach another host.
_POLICY = "default-src 'self'; img-src 'self' data: blob:; media-src 'self' blob:; base-uri 'none'; object-src 'none'"
_HEADERS = {"Content-Security-Policy": _POLICY, "X-Content-Type-Options": "nosniff", "Cache-Control": "no-cache"}


@functools.cache
def _content(path: Path) -> bytes:
    return path.read_bytes()


def _page(name: str, status: int = 200) -> Response:
    return Response(_content(_FOLDER / name), status, _HEADERS, "text/html")


async def _playground(_: HttpRequest) -> Response:
    return _page("playground.html")


async def _docs(_: HttpRequest) -> Response:
    return _page("docs.html")


async def _asset(http: HttpRequest) -> Response:
    if (name := http.path_params["name"]) not in _ASSETS:
        raise HTTPException(404)
    path, media_type = _ASSETS[name]
    return Response(_content(path), 200, _HEADERS, media_type)


async def home(http: HttpRequest) -> Response:
    """The same as /health; a browser gets the playground."""
    response = await monitoring.health(http)
    # Java's probes accept text/html too.
    if "text/html" in http.headers.get("accept", "") and http.headers.get("user-agent", "").startswith("Mozilla/"):
        response = _page("playground.html", response.status_code)
    response.headers["Vary"] = "Accept, User-Agent"
    return response


ROUTES = [
    Route(path, endpoint, include_in_schema=False)
    for path, endpoint in {"/ui": _playground, "/ui/{name}": _asset, "/docs": _docs}.items()
]
