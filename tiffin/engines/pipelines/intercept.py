"""Pauses ordinary library code where it calls the model, so that many callers' calls can be run as one."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from tiffin.engines.pausing import Pausable, pause


@dataclass(eq=False)
class ModelCall:
    method: str
    arguments: dict[str, Any]


class InterceptedCode(Pausable):
    """The code that handles one input. It pauses with a ModelCall wherever it calls the model."""


def intercept(model: Any) -> dict[str, Callable[..., Any]]:
    """Makes the model's calls pause inside InterceptedCode, and nowhere else. Returns the original methods."""
    methods = {name: getattr(model, name) for name in ("forward", "generate") if hasattr(model, name)}
    for name, method in methods.items():
        setattr(model, name, _pausing(name, method))
    return methods


def _pausing(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    positions = list(inspect.signature(method).parameters)

    @functools.wraps(method)
    def call(*given: Any, **named: Any) -> Any:
        if not InterceptedCode.is_running():
            return method(*given, **named)
        return pause(ModelCall(name, {**dict(zip(positions, given, strict=False)), **named}))

    return call
