"""Checks a caller's schemas and patterns before llguidance sees them."""

import copy
import math
import re
from collections.abc import Iterator
from typing import Any

from tiffin.errors import BadInput, TooLarge

_MAX_OBJECTS = 1500
_MAX_NAMES = 2500
_MAX_CHARACTERS = 250_000
_MAX_DEPTH = 64
_MAX_PATTERN_CHARACTERS = 10_000
_MAX_REPEATS = 100_000
_MAX_FORCED_CHARACTERS = 50_000
_EXACT_BELOW = 2**53  # llguidance holds every number as a double.

_MAPS = ("properties", "patternProperties", "$defs", "definitions")  # The keys of these are names, not keywords.
_DATA = ("const", "enum", "default", "examples")
_LEAST_COUNTS = ("minItems", "minLength", "minProperties")
_INWARD = {"minimum": math.inf, "exclusiveMinimum": math.inf, "maximum": -math.inf, "exclusiveMaximum": -math.inf}
_PATTERN_PART = re.compile(r"\\[pPxuU]\{\w*\}|\\.|\[(?:\\.|[^]\\])*\]?|\{\s*([0-9]{1,12})[0-9,\s]*\}|.", re.DOTALL)
_LOOK_AROUND = re.compile(r"\(\?<?[=!]")
_COUNT = re.compile(r"\{\s*0*([0-9]{1,12})")


def require_small(schemas: list[dict[str, Any]]) -> None:
    """Refuses large schemas. Compiling is quadratic in the properties, and chained references overflow the stack."""
    level: list[Any] = schemas
    objects = size = 0
    names = {"properties": 0, "required": 0}
    for _ in range(_MAX_DEPTH):
        maps = [each for each in level if isinstance(each, dict)]
        objects += len(maps)
        for keyword in names:
            names[keyword] += sum(len(each[keyword]) for each in maps if isinstance(each.get(keyword), dict | list))
        size += sum(len(each) if isinstance(each, str | dict | list) else 4 for each in level)
        if objects > _MAX_OBJECTS or max(names.values()) > _MAX_NAMES or size > _MAX_CHARACTERS:
            raise TooLarge(
                f"a request's schemas may have {_MAX_OBJECTS} JSON objects, {_MAX_NAMES} properties, "
                f"{_MAX_NAMES} required names and {_MAX_CHARACTERS} characters"
            )
        members = ((*x, *x.values()) if isinstance(x, dict) else x for x in level if isinstance(x, dict | list))
        level = [member for some in members for member in some]
    if level:
        raise BadInput(f"a schema is nested more than {_MAX_DEPTH} levels deep")
    for pattern in _patterns(schemas):
        require_small_pattern(pattern)


def require_small_pattern(pattern: str) -> None:
    if len(pattern) > _MAX_PATTERN_CHARACTERS:
        raise TooLarge(f"a pattern may have {_MAX_PATTERN_CHARACTERS} characters")
    # These hold the most repeats within each open group, and within the part that a count would repeat.
    groups, last = [1], 1
    for part in _PATTERN_PART.finditer(pattern):
        if part[0] == "(":
            groups.append(1)
        last = last * int(part[1]) if part[1] else groups.pop() if part[0] == ")" and len(groups) > 1 else 1
        groups[-1] = max(groups[-1], last)
        if last > _MAX_REPEATS:
            raise BadInput(f"a pattern may require {_MAX_REPEATS} repeats of one part, with nested counts multiplied")


def may_force_much(grammar: str, schemas: list[dict[str, Any]], patterns: list[str]) -> bool:
    """Says whether a long stretch of the text could leave the model no choice. It errs towards yes."""
    counts = [int(count) for pattern in (*patterns, *_patterns(schemas)) for count in _COUNT.findall(pattern)]
    for schema in _subschemas(schemas):
        counts += [schema[name] for name in _LEAST_COUNTS if isinstance(schema.get(name), int | float)]
        counts += [2] * ("$ref" in schema)
    return sum(math.log(count) for count in (len(grammar), *counts) if count > 1) > math.log(_MAX_FORCED_CHARACTERS)


def make_exact(schema: dict[str, Any]) -> None:
    """Refuses a number that would be generated as its neighbour, and moves a bound so that rounding cannot pass it."""
    for each in _subschemas(schema):
        if _has_inexact_number([each.get("const"), each.get("enum")]):
            raise BadInput(f"the numbers of a schema's enum or const must be below {_EXACT_BELOW}; use strings")
        for name, inward in _INWARD.items():
            if isinstance(bound := each.get(name), int | float) and abs(bound) >= _EXACT_BELOW:
                each[name] = math.nextafter(math.nextafter(bound, inward), inward)


def require_discriminators(schema: dict[str, Any]) -> None:
    """Requires each union's tag, so that no branches overlap. pydantic leaves a tag optional if it has a default."""
    for each in list(_subschemas(schema)):
        tag = each["discriminator"].get("propertyName") if isinstance(each.get("discriminator"), dict) else None
        if isinstance(tag, str) and isinstance(each.get("oneOf"), list) and "anyOf" not in each:
            each["anyOf"] = [{"allOf": [branch, {"required": [tag]}]} for branch in each.pop("oneOf")]


def without_look_around(schema: dict[str, Any]) -> dict[str, Any]:
    """Returns a copy without the patterns that look ahead or behind, such as zod's for an email address."""
    schema = copy.deepcopy(schema)
    for each in _subschemas(schema):
        if isinstance(each.get("pattern"), str) and _LOOK_AROUND.search(each["pattern"]):
            del each["pattern"]
    return schema


def _has_inexact_number(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(_has_inexact_number, value.values() if isinstance(value, dict) else value))
    return isinstance(value, int | float) and abs(value) >= _EXACT_BELOW


def _subschemas(value: Any) -> Iterator[dict[str, Any]]:
    if isinstance(value, list):
        for each in value:
            yield from _subschemas(each)
    elif isinstance(value, dict):
        yield value
        for name, each in value.items():
            if name not in _DATA:
                yield from _subschemas(list(each.values()) if name in _MAPS and isinstance(each, dict) else each)


def _patterns(schemas: list[dict[str, Any]]) -> Iterator[str]:
    for schema in _subschemas(schemas):
        if isinstance(schema.get("pattern"), str):
            yield schema["pattern"]
        if isinstance(schema.get("patternProperties"), dict):
            yield from schema["patternProperties"]
