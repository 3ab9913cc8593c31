"""Picks an encoder's engine: our own for the device, then ONNX Runtime on a CPU, then torch as the last resort."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar, cast

from tiffin.engines.architectures.spec import Unsupported
from tiffin.engines.cpu.support import prepare_kernels, require_supported
from tiffin.engines.cuda import support as cuda
from tiffin.engines.encoder import Encoder
from tiffin.engines.exports.cache import ExportKind, NoExport, NoExportOfAnyKind, damaged, exported
from tiffin.engines.heads import describe_saved
from tiffin.engines.model import ModelSource, Recipe
from tiffin.engines.routes import RoutedEncoder
from tiffin.engines.token_weights import read_token_weights
from tiffin.errors import StartupError
from tiffin.hub.files import has_remote_code
from tiffin.system.memory import release_device_memory

Opened = TypeVar("Opened")


def open_encoder(source: ModelSource, recipe: Recipe) -> tuple[Encoder, str | None]:
    """Returns the encoder and, unless our own engine runs it, the reason. Only the engine that serves is imported."""
    opened = _open_route(source, recipe)
    if not (routes := opened[0].facts.routes):
        return opened
    first, *others = dict.fromkeys(routes.values())
    by_route = {first: opened, **{role: _open_route(source, replace(recipe, role=role)) for role in others}}
    # The slowest route speaks for the model. A table of token weights is never that, if there is a network.
    slowest, reason = max(by_route.values(), key=lambda each: (each[0].engine != "numpy", each[1] is not None))
    return RoutedEncoder({role: by_route[route][0] for role, route in routes.items()}, slowest.engine), reason


def _open_route(source: ModelSource, recipe: Recipe) -> tuple[Encoder, str | None]:
    if cuda.wants_triton(source):
        return _open_on_gpu(source, recipe)
    not_native = reason_against_native(source)
    if not not_native and not source.static_shape:
        try:
            if spec := describe_saved(source, recipe):
                require_supported(spec)
            prepare_kernels(source)

            from tiffin.engines.cpu.text_model import open_native

            return _opened(source, recipe, "tensors", open_native), None
        except NoExportOfAnyKind as error:
            return _open_torch(source, recipe), str(error)
        except (Unsupported, NoExport) as error:
            not_native = str(error)

    from tiffin.engines.onnx.session import open_export

    encoder, reason = open_onnx(source, recipe, open_export, not_native)
    if not encoder:
        return _open_torch(source, recipe), reason
    return encoder, not_native


def _open_on_gpu(source: ModelSource, recipe: Recipe) -> tuple[Encoder, str | None]:
    try:
        cuda.prepare_triton(source)
        if source.settings.hf_trust_remote_code and has_remote_code(source.folder):
            raise Unsupported("the model has remote code")
        if spec := describe_saved(source, recipe):
            cuda.require_supported(spec)

        from tiffin.engines.cuda.open_text_model import open_triton

        return open_triton(source, recipe), None
    except Exception as error:
        reason = cuda.fall_back_to_torch(source, error)
    release_device_memory()
    return _open_torch(source, recipe), reason


def _open_torch(source: ModelSource, recipe: Recipe) -> Encoder:
    from tiffin.engines.torch.load import open_torch

    return open_torch(source, recipe)


def open_onnx(
    source: ModelSource, recipe: Recipe, opener: Callable[[Path, ModelSource], Opened], not_native: str | None = None
) -> tuple[Opened | None, str | None]:
    """Returns the opened export, or the reason why torch must serve, which starts with the native engine's."""
    if source.static_shape:
        return None, None
    reason = _reason_for_torch(source)
    if reason is None:
        try:
            return _opened(source, recipe, "onnx", opener), None
        except NoExport as error:
            reason = str(error)
    if source.settings.tiffin_engine == "onnx":
        raise StartupError(f"TIFFIN_ENGINE=onnx cannot be met: {reason}")
    if not_native and not_native != reason:
        reason = f"{not_native}; and for ONNX Runtime, {reason}"
    return None, reason


def _opened(
    source: ModelSource, recipe: Recipe, kind: ExportKind, opener: Callable[[Path, ModelSource], Opened]
) -> Opened:
    with exported(source, recipe, kind) as folder:
        try:
            return cast(Opened, read_token_weights(folder, source)) or opener(folder, source)
        except Exception as error:
            raise damaged(folder, error) from None


def reason_against_native(source: ModelSource) -> str | None:
    """Returns the reason, if any, why the native engine cannot serve, whatever the model's architecture is."""
    return _reason_for_torch(source) or ("TIFFIN_ENGINE=onnx" if source.settings.tiffin_engine == "onnx" else None)


def _reason_for_torch(source: ModelSource) -> str | None:
    settings = source.settings
    if settings.tiffin_engine in ("torch", "triton"):
        return f"TIFFIN_ENGINE={settings.tiffin_engine}"
    if settings.hf_device_map:
        return "HF_DEVICE_MAP is set"
    if source.device != "cpu":
        return f"the device is {source.device}"
    if settings.tiffin_engine == "auto" and settings.hf_trust_remote_code and has_remote_code(source.folder):
        return "the model has remote code"
    return None
