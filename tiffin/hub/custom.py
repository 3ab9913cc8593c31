"""Finds a repository's own serving code, without running any of it."""

import ast
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import Literal, NamedTuple

from tiffin.config.settings import Settings
from tiffin.errors import StartupError

CodeKind = Literal["EndpointHandler", "PreTrainedPipeline", "hooks", "script"]

HOOKS = frozenset({
    "model_fn", "input_fn", "predict_fn", "output_fn", "transform_fn",
    "input_array_fn", "predict_array_fn", "output_array_fn",
})  # fmt: skip


class CustomCode(NamedTuple):
    kind: CodeKind
    file: Path


def candidates(settings: Settings) -> dict[str, CodeKind]:
    """Returns the files that may hold serving code, in order of precedence."""
    if settings.ignore_custom_handler:
        return {}
    others: dict[str, CodeKind] = {
        "pipeline.py": "PreTrainedPipeline",
        "code/inference.py": "hooks",
        "inference.py": "hooks",
    }
    handler = str(PurePosixPath(settings.hf_default_pipeline_name))
    default: dict[str, CodeKind] = {handler: "EndpointHandler"}
    default |= {name: kind for name, kind in others.items() if name != handler}
    named: dict[str, CodeKind] = dict.fromkeys(_program_names(settings), "hooks")
    return named | {name: kind for name, kind in default.items() if name not in named}


def find_custom_code(folder: Path, settings: Settings) -> CustomCode | None:
    for name, kind in candidates(settings).items():
        if is_serving_code(folder, name, settings):
            return CustomCode(kind, folder / name)
        if kind == "EndpointHandler" and name != "handler.py":
            raise StartupError(f"HF_DEFAULT_PIPELINE_NAME names {name}, which is not in {folder}")
    return None


def is_serving_code(folder: Path, name: str, settings: Settings) -> bool:
    """Returns whether the file is meant for a server. Many a pipeline.py or inference.py is only a demonstration."""
    file, kind = folder / name, candidates(settings)[name]
    is_named = kind == "EndpointHandler" or name in _program_names(settings)
    return file.is_file() and (is_named or bool(_names(file) & _marks(name, kind)))


def find_azure_script(settings: Settings) -> CustomCode | None:
    """Returns Azure ML's scoring script, which lies outside the model's folder."""
    if not settings.azureml_entry_script or settings.ignore_custom_handler:
        return None
    file = settings.aml_app_root / settings.azureml_entry_script
    if not file.is_file():
        raise StartupError(f"AZUREML_ENTRY_SCRIPT names {file}, which is not a file")
    return CustomCode("script", file)


def find_sagemaker_script(settings: Settings) -> CustomCode | None:
    """Returns the script in SageMaker's model data, which may hold only code for a model that HF_MODEL_ID names."""
    files = (settings.sagemaker_base_dir / "model" / name for name in _program_names(settings))
    return next((CustomCode("hooks", file) for file in files if file.is_file()), None)


def require_program(folder: Path, settings: Settings) -> None:
    """Raises StartupError if SAGEMAKER_PROGRAM is missing, since the plain model would answer in place of its hooks."""
    names = _program_names(settings)
    if names and not any((folder / name).is_file() for name in names):
        raise StartupError(f"SAGEMAKER_PROGRAM names {names[0]}, which is not in {folder}")


def _program_names(settings: Settings) -> list[str]:
    if not settings.sagemaker_program or settings.ignore_custom_handler:
        return []
    name = settings.sagemaker_program.removesuffix(".py") + ".py"  # SageMaker also takes a module's name.
    return [str(PurePosixPath(place, name)) for place in ("code", ".")]


def _marks(name: str, kind: CodeKind) -> frozenset[str]:
    """Returns the names that show a file to be meant for a server."""
    if kind != "hooks":
        return frozenset({kind})
    return HOOKS | {"*"} if name.startswith("code/") else HOOKS  # An `import *` may bring in hooks.


def _names(file: Path) -> set[str]:
    """Returns the names that the file defines or imports at its top level."""
    source = file.read_bytes()
    try:
        return set(_bound(ast.parse(source)))
    except (SyntaxError, ValueError):  # If the file was meant for us, importing it will say what is wrong.
        return {name for name in (*HOOKS, "PreTrainedPipeline") if name.encode() in source}


def _bound(parent: ast.AST) -> Iterator[str]:
    for node in ast.iter_child_nodes(parent):
        if isinstance(node, ast.FunctionDef | ast.ClassDef):
            yield node.name
        elif isinstance(node, ast.If) and "__main__" in ast.unparse(node.test):
            continue
        elif isinstance(node, ast.Assign) and isinstance(node.value, ast.Constant | ast.JoinedStr):
            continue  # A constant is no hook, since "fn" also stands for "file name".
        elif isinstance(node, ast.alias):
            yield node.asname or node.name
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            yield node.id
        else:
            yield from _bound(node)
