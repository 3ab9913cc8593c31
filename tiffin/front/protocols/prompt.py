"""MLRun's route for a prompt template."""

from typing import Any

from pydantic import RootModel

from tiffin.config.prompts import PromptTemplate
from tiffin.errors import BadInput, NotFound, quoted
from tiffin.formats.jsons import json_object
from tiffin.front.bodies.parsing import read_text
from tiffin.front.context import RequestContext, model_route
from tiffin.front.protocols.generation import Usage
from tiffin.front.reference.openapi import takes
from tiffin.messages import Request


@takes(RootModel[dict[str, Any]], tasks=("chat",))
@model_route()
async def infer(context: RequestContext) -> dict[str, Any]:
    """Fills the named template of TIFFIN_PROMPTS from the body's keys."""
    templates: dict[str, PromptTemplate] = context.http.app.state.templates
    name = context.http.path_params["name"]
    if name not in templates:
        known = f"this server has {', '.join(templates)}" if templates else "TIFFIN_PROMPTS is not set"
        raise NotFound(f"there is no prompt {quoted(name)}; {known}")
    template, variables = templates[name], json_object(await read_text(context.http))
    if "output" in variables:
        raise BadInput('the body cannot have the key "output", which the answer takes')
    await context.choose_model(template.model)
    request = Request(template.messages(variables), dict(template.default_config), "text-generation", detailed=True)
    usage = Usage()
    choice = usage.count((await context.ask(request))[0])
    return {**variables, "output": {"answer": choice.text, "usage": usage.totals()}}
