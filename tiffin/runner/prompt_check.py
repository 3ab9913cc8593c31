"""Checks the prompts' `default_config` against a language model's parameters, which only its handler knows."""

import json
import socket
from typing import Any

from tiffin.errors import BadInput
from tiffin.runner import registry


def config_fault(configs: dict[str, dict[str, Any]]) -> str:
    """Takes each prompt's parameters by its name. Returns the first fault, or "" if there is none."""
    for name, config in configs.items():
        try:
            registry.language_parameters().parse(dict(config))
        except BadInput as error:
            return f"TIFFIN_PROMPTS: {name}.default_config: {error}"
    return ""


def main(socket_descriptor: str) -> None:
    """Answers one check for the front, which must not import the handlers."""
    with socket.socket(fileno=int(socket_descriptor)).makefile("rwb") as front:
        front.write(json.dumps(config_fault(json.loads(front.readline()))).encode() + b"\n")
