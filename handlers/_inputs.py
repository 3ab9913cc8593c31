"""Reads the shapes in which the toolkit takes inputs."""

from collections.abc import Iterable, Sequence
from itertools import islice
from typing import Any, Generic, NamedTuple, TypeVar

from tiffin.errors import BadInput, TooLarge, UnwritableType, quoted
from tiffin.messages import JSON, Blob, Request

from ._parameters import Parameters

P = TypeVar("P", bound=Parameters)

_MAX_COPIED = 1_000_000  # This bounds memory: each input with parameters of its own gets a copy of the request's lists.


class Given(NamedTuple, Generic[P]):
    value: Any
    where: str
    parameters: P


def each_input(request: Request, keys: Sequence[str], kind: type[P]) -> tuple[list[Given[P]], bool]:
    """Returns the inputs, and whether the request held a single input instead of a list.

    An input may be an object, in which one of `keys` names the input itself and the rest are its parameters.
    InferenceClient puts some parameters beside `inputs`.
    """
    beside = {name: value for name, value in request.extras.items() if name in kind.model_fields}
    inputs, own = _unwrapped(request.inputs, "inputs", keys)
    shared = {**beside, **request.parameters, **own}
    single = not isinstance(inputs, list)
    found: list[Given[P]] = []
    parsed = None
    copied = sum(len(value) for value in shared.values() if isinstance(value, list))
    if not single and copied * sum(isinstance(each, dict) and len(each) > 1 for each in inputs) > _MAX_COPIED:
        raise TooLarge("too many inputs have parameters of their own; send fewer at a time")
    for at, each in enumerate([inputs] if single else inputs):
        where = "inputs" if single else f"inputs[{at}]"
        value, own = _unwrapped(each, where, keys)
        parameters = kind.parse({**shared, **own}) if own else (parsed := parsed or kind.parse(shared))
        found.append(Given(value, where, parameters))
    return found, single


def _unwrapped(value: Any, where: str, keys: Sequence[str]) -> tuple[Any, dict[str, Any]]:
    if not isinstance(value, dict):
        return value, {}
    rest = dict(value)
    for key in (*keys, "inputs"):
        if key in rest:
            return rest.pop(key), rest
    raise wrong_shape(where, value, f"the input itself, or an object with the key {quoted(keys[0])}")


def client_extras(request: Request) -> dict[str, Any]:
    """Returns the parameters that InferenceClient's feature_extraction puts beside `inputs`."""
    names = ("normalize", "prompt_name", "truncate", "truncation_direction", "dimensions")
    return {name: value for name, value in request.extras.items() if name in names}


def require_one_file(request: Request, single: bool) -> None:
    if request.accept != JSON and not single and not request.detailed:
        raise UnwritableType(f"{request.accept} holds one result; send one input, or accept {JSON}")


def in_groups(outputs: Iterable[Any], counts: Iterable[int]) -> list[list[Any]]:
    """Groups the outputs by input, given how many items each input made."""
    remaining = iter(outputs)
    return [list(islice(remaining, count)) for count in counts]


def unlisted(results: list[Any], single: bool) -> Any:
    return results[0] if single else results


def spread(request: Request, key: str) -> tuple[Any, dict[str, Any]]:
    """Returns inputs and parameters. As in the toolkit, an object holds its input at `key` and parameters beside it."""
    if isinstance(request.inputs, dict) and key in request.inputs:
        rest = dict(request.inputs)
        return rest.pop(key), {**request.parameters, **rest}
    return request.inputs, request.parameters


def wrong_shape(where: str, value: Any, expected: str) -> BadInput:
    """Returns an error that describes the value without echoing it."""
    if isinstance(value, dict):
        found = f"an object with the keys {', '.join(map(quoted, list(value)[:4]))}" if value else "an empty object"
    elif isinstance(value, list):
        found = f"a list of {len(value)}"
    else:
        found = {str: "a string", Blob: "a file", bool: "a boolean", type(None): "null"}.get(type(value), "a number")
    return BadInput(f"{where} must be {expected}, but is {found}")


def string(value: Any, where: str) -> str:
    if not isinstance(value, str):
        raise wrong_shape(where, value, "a string")
    return value


def strings(values: Any, where: str, expected: str = "a list of strings") -> list[str]:
    if not isinstance(values, list):
        raise wrong_shape(where, values, expected)
    return [string(value, f"{where}[{index}]") for index, value in enumerate(values)]


def is_pair(value: Any) -> bool:
    return isinstance(value, list) and len(value) == 2 and all(isinstance(part, str) for part in value)
