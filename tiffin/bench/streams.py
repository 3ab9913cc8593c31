"""Asks a language model for streams, and counts the tokens in one."""

from typing import NamedTuple

import orjson

from tiffin.jobs.calls import RouteCall
from tiffin.messages import Json

OPENAI_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/responses")


class Generated(NamedTuple):
    tokens: int
    sequences: int  # With OpenAI's `n`, or a list of prompts, a stream has several side by side.
    error: str = ""


def streamed(call: RouteCall) -> RouteCall:
    """Makes a request for one of OpenAI's routes stream. On the toolkit's routes, the Accept header does that."""
    if call.path not in OPENAI_PATHS:
        return call
    body = orjson.loads(call.body) | {"stream": True, "stream_options": {"include_usage": True}}
    if call.path == "/v1/responses":  # The load would push every live conversation out of the store.
        body["store"] = False
    return call._replace(body=orjson.dumps(body))


def read_stream(body: bytes) -> Generated:
    """Counts what the server generated, which may be less than was asked for."""
    events = [orjson.loads(line.removeprefix(b"data: ")) for line in body.splitlines() if line.startswith(b"data: {")]
    last: Json = events[-1] if events else {"error": "the stream was empty"}
    if error := last.get("error"):
        return Generated(0, 0, error["message"] if isinstance(error, dict) else error)
    if response := last.get("response"):
        return Generated(response["usage"]["output_tokens"], 1)
    if usage := last.get("usage"):  # In OpenAI's streams, an event is not always a token.
        return Generated(usage["completion_tokens"], len({x["index"] for each in events for x in each["choices"]}))
    return Generated(sum("token" in each for each in events), 1)
