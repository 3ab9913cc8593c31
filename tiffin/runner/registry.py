"""Finds the handler for a task."""

import functools
import importlib
import pkgutil
from typing import Any

from tiffin.errors import StartupError, quoted
from tiffin.runner.handler import Handler


def find_handler(name: str, origin: str) -> tuple[str, type[Handler[Any]]]:
    """The task's own name, given that or an alias, and its handler. `origin` says who named it."""
    for handler in _handlers():
        task = handler.aliases.get(name, name)
        if task in handler.tasks:
            return task, handler
    known = ", ".join(sorted(task for handler in _handlers() for task in handler.tasks))
    raise StartupError(f"the task {quoted(name)} ({origin}) is not supported; set HF_TASK to one of {known}")


@functools.cache
def _handlers() -> list[type[Handler[Any]]]:
    # Never as plain `handlers`: a model's repository may have a package of that name.
    package = importlib.import_module("tiffin.handlers")
    names = (f"{package.__name__}.{module.name}" for module in pkgutil.iter_modules(package.__path__))
    return [
        member
        for name in names
        for member in vars(importlib.import_module(name)).values()
        if isinstance(member, type) and issubclass(member, Handler) and member.__module__ == name
    ]
