"""Imports a repository's own serving code, and makes a handler of it."""

import importlib.util
import logging
import re
import sys
from collections.abc import Callable
from importlib.machinery import ModuleSpec, PathFinder
from importlib.metadata import version
from pathlib import Path
from types import ModuleType
from typing import Any

from tiffin.engines.model import ModelSource
from tiffin.errors import StartupError, TiffinError, one_line
from tiffin.hub.custom import CustomCode
from tiffin.runner.handler import Handler

from .azure import ScoringScript
from .endpoint import ToolkitEndpoint
from .hooks import open_hooks

logger = logging.getLogger("tiffin.custom")


def open_custom(
    code: CustomCode,
    source: ModelSource,
    task_of: Callable[[ModelSource], str],
    open_own: Callable[[ModelSource], tuple[Handler[Any], str]],
) -> Handler[Any]:
    """Returns the code's handler. If hooks leave the model to us, `task_of` and `open_own` say what we serve."""
    try:
        module = _imported(code, source)
        if code.kind == "hooks":
            handler = open_hooks(module, source, task_of, open_own)
        elif code.kind == "script":
            handler = ScoringScript(source, module)
        elif hasattr(module, code.kind):
            handler = ToolkitEndpoint(source, getattr(module, code.kind)(str(source.folder)))
        else:
            raise StartupError(f"{code.file} defines no class {code.kind}; IGNORE_CUSTOM_HANDLER=1 would skip the file")
    except TiffinError:
        raise
    except (Exception, SystemExit) as error:
        logger.exception("%s failed to load", code.file)
        raise StartupError(f"{code.file} failed to load: {one_line(error, 200)}{_advice(error, code.file)}") from None
    if "torch" in sys.modules:
        sys.modules["torch"].set_num_threads(source.threads)
    return handler


def _imported(code: CustomCode, source: ModelSource) -> ModuleType:
    _stand_in_for_toolkit()
    for folder in dict.fromkeys((source.folder, code.file.parent)):
        sys.path.insert(0, str(folder))
        _prefer_packages_of(folder)
    name = code.file.stem
    if code.kind == "EndpointHandler":
        name = source.settings.hf_module_name or name
    spec = importlib.util.spec_from_file_location(name, code.file)
    if not spec or not spec.loader:
        raise StartupError(f"{code.file} is not a Python file")
    module = sys.modules[name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def _prefer_packages_of(folder: Path) -> None:
    """Registers the repository's folders that lack __init__.py, or our checkout's handlers/ would shadow its own."""
    for own in folder.glob("*/"):
        found = PathFinder.find_spec(own.name) if own.name.isidentifier() and own.name not in sys.modules else None
        home = Path(found.origin).parent.parent if found and found.origin else folder
        if home != folder and _is_checkout(home) and any(own.rglob("*.py")):
            spec = ModuleSpec(own.name, None, is_package=True)
            spec.submodule_search_locations = [str(own)]
            sys.modules[own.name] = importlib.util.module_from_spec(spec)


def _is_checkout(folder: Path) -> bool:
    return all((folder / name).is_file() for name in ("service.py", "tiffin/__init__.py"))


def _stand_in_for_toolkit() -> None:
    """Provides the toolkit's logging module if the toolkit is not installed, because custom handlers import it."""
    name = "huggingface_inference_toolkit"
    if name not in sys.modules and not importlib.util.find_spec(name):
        package: Any = ModuleType(name)
        package.__path__, package.logging = [], ModuleType(f"{name}.logging")
        package.logging.logger = logger
        sys.modules.update({name: package, f"{name}.logging": package.logging})


def _advice(error: BaseException, file: Path) -> str:
    text, requirements = str(error), file.with_name("requirements.txt")
    is_missing = isinstance(error, KeyError | ImportError | AttributeError)
    if is_missing and re.search("Unknown task|transformers", text) and not version("transformers").startswith("4."):
        return f". If it was written for transformers 4, add the line transformers<5 to {requirements}"
    if isinstance(error, ModuleNotFoundError):
        return f". Add the package to {requirements}"
    return ""
