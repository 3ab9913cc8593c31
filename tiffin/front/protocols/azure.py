"""Azure ML's scoring route."""

from typing import Any

from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols import toolkit
from tiffin.front.reference.openapi import OWN_TASK, takes
from tiffin.messages import JSON, Blob


@takes(toolkit.InputsBody, tasks=(OWN_TASK,))
@model_route()
async def score(context: RequestContext) -> Any:
    """Azure ML's predictions, in the shapes of POST /."""
    result = await toolkit.answer(context, await toolkit.read(context.http, await context.description()))
    # Azure reports every status but 200 as the model's error, even the 204 of custom code that returns nothing.
    return Blob(b"null", JSON) if result is None else result
