"""Describes a multipart body so that Swagger UI's form works as it is filled."""

from tiffin.messages import Json


def form_content(schema: Json, example: Json) -> Json:
    """Returns the form's media type object, with a required `file` beside the schema's own fields."""
    fields = {name: _field(field, example.get(name)) for name, field in schema["properties"].items()}
    properties = {"file": {"type": "string", "format": "binary"}, **fields}
    return {
        "schema": schema | {"properties": properties, "required": ["file", *schema.get("required", ())]},
        # Swagger UI would otherwise join a list with commas.
        "encoding": {name: {"explode": True} for name, field in fields.items() if field.get("type") == "array"},
    }


def _field(field: Json, example: object) -> Json:
    """Swagger UI fills a text that has no value with the word "string", so such a field gets a blank example."""
    if "anyOf" in field:  # A form cannot hold a null.
        kinds = [kind for kind in field["anyOf"] if kind != {"type": "null"}]
        rest = {key: value for key, value in field.items() if key != "anyOf" and value is not None}
        field = rest | (kinds[0] if len(kinds) == 1 else {"anyOf": kinds})
    if (example := field.get("const", example)) is not None:
        return field | {"example": example}
    is_free_text = field.get("type") == "string" and "enum" not in field
    return field | {"example": ""} if is_free_text and not field.get("default") else field
