"""The bodies that a loaded model takes, in OpenAPI's terms, from its handler's example and parameters."""

from typing import Any

import orjson

from tiffin import samples
from tiffin.messages import JSON, Json

REFERENCE = "#/components/schemas/{model}"


def bodies(model: Json, schemas: Json) -> Json:
    """Returns the model's request bodies by media type, and puts the classes that they refer to in `schemas`."""
    example, medium = model["example"], model["medium"]
    if model["custom_code"]:
        schema: Json = {"type": "object", "description": "Whatever the model's own code reads"}
        return {JSON: {"schema": schema, "example": example}}
    one = _shape(example["inputs"])
    if medium:
        one |= {"contentEncoding": "base64", "description": f"A file of {medium}, as base64 or a data: URI"}
    parameters = shared(orjson.loads(model["parameter_schema"].replace('"#/$defs/', '"#/components/schemas/')), schemas)
    # Synonyms are taken too, and a required parameter may stand in the input's own object.
    parameters = {"type": "object", "properties": parameters.get("properties", {})}
    others = {"type": ["string", "array", "object"], "description": "The task's other forms, which the manual lists"}
    inputs = {"anyOf": [one, {"type": "array", "items": one}, others]}
    schema = {"type": "object", "required": ["inputs"], "properties": {"inputs": inputs, "parameters": parameters}}
    sendable = samples.sendable(example)
    found: Json = {JSON: {"schema": schema} | ({"example": sendable} if sendable else {})}
    if medium and "parameters" not in example:
        found["application/octet-stream"] = {"schema": {"type": "string", "format": "binary"}}
    return found


def shared(schema: Json, schemas: Json) -> Json:
    """Moves the classes that a pydantic schema holds to the document's `schemas`."""
    schemas |= schema.pop("$defs", {})
    return schema


def _shape(value: Any) -> Json:
    if isinstance(value, dict):
        return {"type": "object", "properties": {name: _shape(each) for name, each in value.items()}}
    if isinstance(value, list):
        return {"type": "array", "items": _shape(value[0]) if value else {}}
    return {"type": "string"} if isinstance(value, str) else {}
