"""Vertex AI's protocol: `instances` in, `predictions` out."""

from typing import Any

from pydantic import BaseModel

from tiffin.errors import BadInput, TooLarge
from tiffin.formats.bodies import parameters_of
from tiffin.front.bodies.parsing import read_request
from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols import toolkit
from tiffin.front.protocols.records import answer_each
from tiffin.front.reference.openapi import takes
from tiffin.messages import MAX_INPUTS


class _Instances(BaseModel):
    instances: list[Any]
    parameters: dict[str, Any] | None = None


@takes(_Instances)
@model_route()
async def predict(context: RequestContext) -> Any:
    """Vertex AI's predictions."""
    http, model = context.http, await context.description()
    if model["reads"] != "inputs":  # Custom code gets the body as it is, and wraps its own result.
        return await toolkit.answer(context, await toolkit.read(http, model))
    content_type = http.headers.get("content-type") or context.gateway.settings.default_content_type
    body = await read_request(http, content_type, model["takes_media"])
    if "inputs" in body and "instances" not in body:  # rawPredict sends the toolkit's body.
        return await toolkit.answer(context, await toolkit.read(http, model, body))

    instances, read = body.get("instances"), toolkit.record_reader(http, model, parameters_of(body))
    if not isinstance(instances, list):
        raise BadInput('the body needs a list named "instances", as in {"instances": ["a text"]}')
    if len(instances) > MAX_INPUTS:
        raise TooLarge(f"a request may hold {MAX_INPUTS} instances, and this has {len(instances)}")
    # A batch prediction job calls as an endpoint does, so one bad instance must never fail the 63 beside it.
    predictions = await answer_each(
        context, instances, lambda instance: read(_unwrapped(instance, model["takes_media"])), "instances"
    )
    return {"predictions": predictions}


def _unwrapped(instance: Any, takes_media: bool) -> Any:
    """Returns the base64 of a file, which Vertex AI sends as {"b64": …}. Any other instance is returned as it is."""
    if not isinstance(instance, dict) or instance.keys() != {"b64"}:
        return instance
    if not takes_media:
        raise BadInput('"b64" holds a file, and this model takes none; send the text itself')
    return instance["b64"]
