"""The lines of OpenAI's batch files, which vLLM's run-batch reads too."""

import hashlib
from typing import Any

import orjson

from tiffin.errors import BadInput, quoted
from tiffin.formats.row_json import encode
from tiffin.jobs.calls import CUT_NAMES, Answer, RouteCall

ENDPOINTS = (
    "/v1/chat/completions", "/v1/completions", "/v1/responses", "/v1/embeddings", "/v1/images/generations",
    "/v1/rerank", "/v1/score", "/predict",
)  # fmt: skip


def is_request(line: dict[str, Any]) -> bool:
    """Returns whether the line looks like a batch request, even if it lacks one of the three parts."""
    return ("custom_id" in line) + str(line.get("url")).startswith("/") + isinstance(line.get("body"), dict) >= 2


def call_of(line: dict[str, Any]) -> RouteCall:
    url, body = line.get("url"), line.get("body")
    if not isinstance(line.get("custom_id"), str):
        raise BadInput("custom_id must be a string")
    if line.get("method", "POST") != "POST":
        raise BadInput("method must be POST")
    if isinstance(url, str) and url.endswith(("/score", "/rerank")):  # As in vLLM, any prefix is accepted.
        url = "/v1/" + url.rpartition("/")[2]
    if url not in ENDPOINTS:
        raise BadInput(f"the url {quoted(url)} is not one of {', '.join(ENDPOINTS)}")
    if not isinstance(body, dict):
        raise BadInput("body must be an object")
    return RouteCall(url, encode(body))


def result(job: str, row: int, custom_id: Any, answer: Answer) -> dict[str, Any]:
    """Returns a row's result line. Its ids depend only on the job and the row, so a resumed job gets the same ones."""
    name = hashlib.sha256(f"{job} {row}".encode()).hexdigest()[:32]
    response = {"status_code": answer.status, "request_id": f"req_{name}", "body": orjson.Fragment(answer.body)}
    line = {"id": f"batch_req_{name}", "custom_id": custom_id, "response": response, "error": None}
    return line | {"truncated": CUT_NAMES[answer.cuts]}
