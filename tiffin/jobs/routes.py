"""OpenAI's /v1/files and /v1/batches. They expect a Batches in `app.state.batches`."""

import asyncio
import errno
import functools
import ipaddress
import shutil
import sqlite3
from collections.abc import Awaitable, Callable
from typing import Annotated, Any, BinaryIO, Literal

from pydantic import BaseModel, ConfigDict, Field
from starlette.requests import Request
from starlette.responses import FileResponse
from starlette.routing import Route

from tiffin.errors import BadInput, Forbidden, NotFound, StartupError, TooLarge, Unavailable
from tiffin.formats.media_types import FORM_TYPE
from tiffin.front.bodies.fields import Fields
from tiffin.front.bodies.forms import spooled_form
from tiffin.front.context import NEVER_A_PAGE, RequestContext, json_route
from tiffin.front.protocols.openai.routes import envelope
from tiffin.front.reference.openapi import takes, tasks_of
from tiffin.jobs.identity import models_of
from tiffin.jobs.openai_lines import ENDPOINTS
from tiffin.jobs.store import DAY, MAX_STORED_BYTES, RETENTION_SECONDS, Store, new_id, now
from tiffin.messages import Json

MAX_FILE_BYTES = 512 << 20

_MAX_PAGE = 10_000
_STATUSES = ("in_progress", "finalizing", "completed", "failed", "expired", "cancelling", "cancelled")
_Lifetime = Annotated[int, Field(ge=3600, le=RETENTION_SECONDS)]
_Key = Annotated[str, Field(max_length=64)]
_Value = Annotated[str, Field(max_length=512)]


class _UploadBody(Fields):
    purpose: Literal["batch"]
    seconds: _Lifetime = Field(RETENTION_SECONDS, alias="expires_after[seconds]")


class _PageQuery(Fields):
    after: str | None = None
    limit: int | None = Field(None, ge=1, le=_MAX_PAGE)
    order: Literal["asc", "desc"] = "desc"
    purpose: str = ""


class _Expiry(BaseModel):
    seconds: _Lifetime = RETENTION_SECONDS


class _BatchBody(Fields):
    model_config = ConfigDict(extra="forbid")

    input_file_id: str
    endpoint: str
    completion_window: str = Field("24h", pattern=r"^[1-9][0-9]{0,2}[hd]$")
    metadata: dict[_Key, _Value] | None = Field(None, max_length=16)
    output_expires_after: _Expiry = _Expiry()


def _route(path: str, method: str, answer: Callable[[RequestContext, Store], Awaitable[Any]], *body: Any) -> Route:
    @json_route(envelope)
    @functools.wraps(answer)
    async def endpoint(context: RequestContext) -> Any:
        if method == "POST" and context.gateway.admission.stopping:
            raise Unavailable("the server is stopping")
        if not context.gateway.settings.api_key and not _is_local(context.http):
            raise Forbidden("files and batches are only for callers on this machine, unless TIFFIN_API_KEY is set")
        store = context.http.app.state.batches.store
        try:
            return await answer(context, store)
        except OSError as error:
            if error.errno not in (errno.ENOSPC, errno.EDQUOT, errno.EROFS, errno.EACCES, errno.ENOTDIR):
                raise
            raise Unavailable(f"TIFFIN_DATA_DIR cannot be written: {error.strerror}") from None
        except (sqlite3.DatabaseError, StartupError) as error:
            # Any other kind of error is a fault in our own SQL.
            if type(error) not in (sqlite3.OperationalError, sqlite3.DatabaseError, StartupError):
                raise
            raise Unavailable(f"{store.index.name} in TIFFIN_DATA_DIR cannot be used: {error}") from None

    return Route(path, takes(*body)(endpoint) if body else endpoint, methods=[method])


def _is_local(http: Request) -> bool:
    """Returns whether the caller is on this machine, and is not another site's page in a browser.

    Such a page can call from this machine too, with a plain form or through a host name of its own that points here.
    """
    origin, allowed = http.headers.get("origin"), http.app.state.gateway.settings.tiffin_cors_origins
    if origin and origin != f"{http.url.scheme}://{http.url.netloc}" and not {origin, "*"} & set(allowed):
        return False
    name = (http.url.hostname or "").rstrip(".")
    names_us = name in ("localhost", "0.0.0.0") or name.endswith(".localhost") or _is_loopback(name)
    return names_us and bool(http.client and _is_loopback(http.client.host))


def _is_loopback(host: str) -> bool:
    try:
        address = ipaddress.ip_address(host)
    except ValueError:
        return False
    return (getattr(address, "ipv4_mapped", None) or address).is_loopback


async def _upload(context: RequestContext, store: Store) -> Json:
    """Stores a file of requests, for a batch."""
    room = await asyncio.to_thread(store.room)
    async with spooled_form(context.http, MAX_FILE_BYTES) as form:
        fields, upload = _UploadBody.parse({k: v for k, v in form.items() if isinstance(v, str)}), form.get("file")
        if upload is None or isinstance(upload, str):
            raise BadInput('the form needs a file in the field "file"')
        if (upload.size or 0) > room:
            raise TooLarge(f"the stored files would take more than {MAX_STORED_BYTES >> 30} GiB; delete some")
        return await asyncio.to_thread(_keep, store, upload.file, (upload.filename or "upload")[:255], fields.seconds)


def _keep(store: Store, content: BinaryIO, filename: str, seconds: int) -> Json:
    path = store.path(new_id("file"))
    try:
        with path.open("xb") as target:
            shutil.copyfileobj(content, target)
        file = store.file_object(path.name, filename.encode(errors="replace").decode(), "batch", seconds)
        store.add_file(file)
    except BaseException:
        path.unlink(missing_ok=True)
        raise
    return file


async def _files(context: RequestContext, store: Store) -> Json:
    """Lists the stored files."""
    page = _PageQuery.parse(dict(context.http.query_params))
    limit, ascending = page.limit or _MAX_PAGE, page.order == "asc"
    return await asyncio.to_thread(store.page, "file", page.after, limit, ascending, page.purpose)


async def _file(context: RequestContext, store: Store) -> Json:
    """Describes a file."""
    return await asyncio.to_thread(store.owned, "file", context.http.path_params["id"])


async def _content(context: RequestContext, store: Store) -> FileResponse:
    """A file's bytes."""
    path = store.path((await _file(context, store))["id"])
    if not path.is_file():
        raise NotFound("the file's content is gone")
    return FileResponse(path, headers=NEVER_A_PAGE, media_type="application/octet-stream")


async def _delete(context: RequestContext, store: Store) -> Json:
    """Deletes a file that no open batch reads."""
    await asyncio.to_thread(store.delete_file, file_id := context.http.path_params["id"])
    return {"id": file_id, "object": "file", "deleted": True}


async def _create(context: RequestContext, store: Store) -> Json:
    """Starts a batch."""
    body = await _BatchBody.read(context.http)
    if body.endpoint not in ENDPOINTS:
        raise BadInput(f"endpoint must be one of {', '.join(ENDPOINTS)}")
    window = int(body.completion_window[:-1]) * (DAY if body.completion_window.endswith("d") else 3600)
    if window > RETENTION_SECONDS:
        raise BadInput(f"completion_window may be at most {RETENTION_SECONDS // DAY}d")
    created = now()
    batch = {
        "id": new_id("batch"),
        "object": "batch",
        **body.model_dump(include={"input_file_id", "endpoint", "completion_window", "metadata"}),
        "model": (await context.gateway.poller.known_status()).model_id,
        "status": "validating",
        "created_at": created,
        "expires_at": created + window,
        **dict.fromkeys(("output_file_id", "error_file_id", "errors", *(f"{status}_at" for status in _STATUSES))),
        "request_counts": {"total": 0, "completed": 0, "failed": 0},
        "usage": None,
    }
    await asyncio.to_thread(store.owned, "file", body.input_file_id)
    tasks = next(tasks_of(route.endpoint) for route in context.http.app.routes if route.path == body.endpoint)
    models = await models_of(batch, tasks, context.gateway, store)
    private = {"output_seconds": body.output_expires_after.seconds, "models": models, "pinned": bool(context.pin)}
    await asyncio.to_thread(store.add_batch, batch, private)
    context.http.app.state.batches.wake()
    return batch


async def _batches(context: RequestContext, store: Store) -> Json:
    """Lists the batches."""
    page = _PageQuery.parse(dict(context.http.query_params))
    return await asyncio.to_thread(store.page, "batch", page.after, page.limit or 20)


async def _batch(context: RequestContext, store: Store) -> Json:
    """A batch's status and counts."""
    return await asyncio.to_thread(store.owned, "batch", context.http.path_params["id"])


async def _cancel(context: RequestContext, store: Store) -> Json:
    """Ends a batch, and keeps its answers so far."""

    def cancelling(batch: Json) -> Json:
        if batch["status"] not in ("validating", "in_progress", "cancelling", "cancelled"):
            raise BadInput(f"a batch that is {batch['status']} cannot be cancelled")
        return {} if batch["status"].startswith("cancel") else {"status": "cancelling"}

    batch = await asyncio.to_thread(store.update, (await _batch(context, store))["id"], cancelling)
    context.http.app.state.batches.wake()
    return batch


ROUTES = [
    _route("/v1/files", "POST", _upload, _UploadBody, FORM_TYPE),
    _route("/v1/files", "GET", _files),
    _route("/v1/files/{id}", "GET", _file),
    _route("/v1/files/{id}", "DELETE", _delete),
    _route("/v1/files/{id}/content", "GET", _content),
    _route("/v1/batches", "POST", _create, _BatchBody),
    _route("/v1/batches", "GET", _batches),
    _route("/v1/batches/{id}", "GET", _batch),
    _route("/v1/batches/{id}/cancel", "POST", _cancel),
]
