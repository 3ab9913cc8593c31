"""This sends the examples that /docs.json offers."""

import jsonschema
from jsonschema import Draft202012Validator

from tests.helpers.servers import call, get

FITTING = ["For this model"]


def tried_examples(server, prefix=""):
    """Sends each example that is offered for this model, and returns their paths."""
    document, tried = get(server, f"{prefix}/docs.json").json, set()
    for path, methods in document["paths"].items():
        operation = methods.get("post", {})
        body = operation.get("requestBody", {}).get("content", {}).get("application/json", {})
        if operation.get("tags") == FITTING and "example" in body:
            Draft202012Validator.check_schema(body["schema"])
            jsonschema.validate(body["example"], body["schema"] | {"components": document["components"]})
            answer = call(server, body["example"], prefix + path)
            assert answer.status == 200, (path, answer.body)
            tried.add(path)
    return tried - {"/predict"}
