"""Runs an Azure ML scoring script: `init()` once, then `run(data)` for each request."""

import inspect
from collections.abc import Iterable, Sequence
from types import ModuleType
from typing import Any

from tiffin.engines.model import ModelSource
from tiffin.errors import StartupError
from tiffin.formats.media_types import media_type
from tiffin.formats.text import decode_text
from tiffin.messages import JSON, Request
from tiffin.runner.handler import Item

from .foreign import ForeignHandler, serialized, their_code


class ScoringScript(ForeignHandler[None]):
    reads = "raw"

    def __init__(self, source: ModelSource, module: ModuleType) -> None:
        super().__init__(source)
        if not all(callable(getattr(module, name, None)) for name in ("init", "run")):
            raise StartupError(f"{module.__file__} must define init() and run(data)")
        try:
            inspect.signature(module.run).bind("")
        except TypeError:
            raise StartupError(f"run in {module.__file__} must take one argument, the body as a string") from None
        module.init()
        self._run = module.run

    def prepare(self, request: Request) -> tuple[Iterable[Item], None]:
        body = request.inputs
        return [Item(decode_text(body.data, media_type(body.media_type).parameters.get("charset")), 1, object())], None

    def compute(self, items: Sequence[Item]) -> Sequence[Any]:
        with their_code():
            # Each result is wrapped in a tuple, because the scheduler acts on an output that is an Item or an error.
            return [(self._run(item.data),) for item in items]

    def finish(self, state: None, outputs: list[Any]) -> Any:
        return serialized(outputs[0][0], JSON)
