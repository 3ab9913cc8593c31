"""The Hugging Face Inference Toolkit's protocol."""

from typing import Any

import orjson

from tiffin.errors import BadInput
from tiffin.front.bodies import Rows, read_request
from tiffin.front.exchange import Exchange, json_route
from tiffin.front.media import require_json_accepted
from tiffin.messages import Request


@json_route()
async def predict(exchange: Exchange) -> Any:
    http = exchange.http
    require_json_accepted(http.headers.get("accept", ""))
    body = await read_request(http)
    if "inputs" not in body:
        raise BadInput('the body needs the key "inputs", as in {"inputs": "a text"}')
    parameters = {} if body.get("parameters") is None else body["parameters"]
    if not isinstance(parameters, dict):
        raise BadInput('"parameters" must be an object')
    query = {name: query_value(value) for name, value in http.query_params.items()}
    inputs = body["inputs"]
    rows = isinstance(inputs, Rows)
    return await exchange.ask(Request(list(inputs) if rows else inputs, {**query, **parameters}, rows=rows))


def query_value(text: str) -> Any:
    """A number, a boolean or null where the text spells one, and otherwise the text."""
    try:
        value = orjson.loads(text)
    except orjson.JSONDecodeError:
        return text
    return text if isinstance(value, str | list | dict) else value
