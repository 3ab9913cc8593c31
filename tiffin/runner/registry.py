"""Finds the handler for a task."""

import functools
import importlib
import pkgutil
import re
from pathlib import Path
from typing import Any

from tiffin.errors import StartupError, quoted
from tiffin.hub.files import read_json
from tiffin.runner.handler import Handler

# It is never imported as plain `handlers`, because a model's repository may have a package of that name.
_PACKAGE = "tiffin.handlers"
_TRANSLATION = re.compile(r"translation_\w+_to_\w+")


def find_handler(name: str, origin: str, folder: Path) -> tuple[str, type[Handler[Any]]]:
    """Takes a task's name or alias, and returns its own name and its handler. `origin` says who named it."""
    for task, handler in _own_handlers(name):
        if handler.suits(folder):
            return task, handler
    if name not in read_json(folder / "config.json", {}).get("custom_pipelines", {}):
        _require_library_task(name, origin)
    return name, _module("generic").AnyPipeline


def _require_library_task(name: str, origin: str) -> None:
    from transformers.pipelines import get_supported_tasks

    if name not in (theirs := get_supported_tasks()):
        known = ", ".join(sorted({*theirs, *(task for handler in _handlers() for task in handler.tasks)}))
        raise StartupError(f"the task {quoted(name)} ({origin}) is not supported; set HF_TASK to one of {known}")


def custom_handlers() -> Any:
    """Returns the module of handlers that run a repository's own code."""
    return _module("_custom.loading")


def language_parameters() -> Any:
    """Returns the class that checks a language model's parameters."""
    return _module("_llm.parameters").LanguageParameters


def _own_handlers(name: str) -> list[tuple[str, type[Handler[Any]]]]:
    if _TRANSLATION.fullmatch(name):
        return [(name, handler) for _, handler in _own_handlers("translation")]
    named = ((handler.aliases.get(name, name), handler) for handler in _handlers())
    return [(task, handler) for task, handler in named if task in handler.tasks]


def _module(name: str) -> Any:
    return importlib.import_module(f"{_PACKAGE}.{name}")


@functools.cache
def _handlers() -> list[type[Handler[Any]]]:
    names = (found.name for found in pkgutil.iter_modules(importlib.import_module(_PACKAGE).__path__))
    return [
        member
        for module in map(_module, (name for name in names if not name.startswith("_")))
        for member in vars(module).values()
        if isinstance(member, type) and issubclass(member, Handler) and member.__module__ == module.__name__
    ]
