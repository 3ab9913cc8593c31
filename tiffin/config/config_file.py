"""Reads a file of YAML or JSON that a variable names."""

import json
from pathlib import Path
from typing import Any

import webencodings
import yaml

from tiffin.errors import StartupError, one_line, quoted


def config_bytes(variable: str, path: Path) -> bytes:
    try:
        return path.read_bytes()
    except (OSError, ValueError) as error:
        raise StartupError(f"{variable}={path} cannot be read: {one_line(error)}") from None


def read_config_file(variable: str, path: Path, data: bytes | None = None) -> Any:
    """Returns the value of the file, or of `data` that was read from it. Raises StartupError, in one line."""
    try:
        return _parse(config_bytes(variable, path) if data is None else data)
    except yaml.MarkedYAMLError as error:  # Its own message quotes the line, which may hold a secret.
        place = f"line {error.problem_mark.line + 1}: " if error.problem_mark else ""
        raise StartupError(f"{variable}={path} cannot be read: {place}{error.problem}") from None
    except (ValueError, yaml.YAMLError) as error:
        raise StartupError(f"{variable}={path} cannot be read: {one_line(error)}") from None


def _parse(data: bytes) -> Any:
    text, _ = webencodings.decode(data, "utf-8", "strict")
    try:
        return json.loads(text, object_pairs_hook=_without_repeats)  # YAML would refuse JSON's tabs, and misread 1e-3.
    except json.JSONDecodeError:
        return yaml.load(text, _Loader)


def _without_repeats(pairs: list[tuple[Any, Any]]) -> dict[Any, Any]:
    found = {}
    for key, value in pairs:
        if key in found:
            raise ValueError(f"{quoted(key)} is given twice")
        found[key] = value
    return found


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> Any:
        _without_repeats([(key.value, None) for key, _ in node.value if isinstance(key, yaml.ScalarNode)])
        return super().construct_mapping(node, deep)
