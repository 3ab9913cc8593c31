"""Pauses ordinary library code where it calls the model, so that many callers' calls can be run as one."""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from greenlet import getcurrent, greenlet


@dataclass(eq=False)
class ModelCall:
    method: str
    arguments: dict[str, Any]


class Paused(greenlet):
    """A function on a stack of its own. It never runs beside other code, so nothing needs a lock."""

    def advance(self, *output: Any) -> Any:
        """Runs it to its next ModelCall or, once it is `dead`, its result."""
        with torch.no_grad():  # the mode belongs to the thread, so the function must find it as it left it
            try:
                return self.switch(*output)
            except BaseException as error:
                if type(error).__name__ != "PanicException":
                    raise
                # A panic of Rust's tokenizers is no Exception, and would end the runner.
                raise RuntimeError(f"the tokenizer panicked: {error}") from error


def intercept(model: Any) -> dict[str, Callable[..., Any]]:
    """Returns the model's own methods. Outside a Paused function, it works as before."""
    methods = {name: getattr(model, name) for name in ("forward", "generate") if hasattr(model, name)}
    for name, method in methods.items():
        setattr(model, name, _pausing(name, method))
    return methods


def _pausing(name: str, method: Callable[..., Any]) -> Callable[..., Any]:
    positions = list(inspect.signature(method).parameters)

    @functools.wraps(method)
    def call(*given: Any, **named: Any) -> Any:
        # No variable may hold the greenlet, or dropping a request would not free it.
        scheduler = getcurrent().parent if isinstance(getcurrent(), Paused) else None
        if scheduler is None:
            return method(*given, **named)
        return scheduler.switch(ModelCall(name, {**dict(zip(positions, given, strict=False)), **named}))

    return call
