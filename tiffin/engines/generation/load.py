"""Picks the fastest path that can run a language model, and checks it against the model's own forward pass."""

import logging
from dataclasses import replace
from typing import Any

import torch
from safetensors import safe_open

from tiffin.engines.architectures.spec import Spec, Unsupported
from tiffin.engines.cpu import support as cpu
from tiffin.engines.cuda.support import fall_back_to_torch, prepare_triton, wants_triton
from tiffin.engines.exports.checks import CheckCache
from tiffin.engines.fallback import fallback_reason
from tiffin.engines.generation import paths
from tiffin.engines.generation.check import Reference, make_reference
from tiffin.engines.generation.path import GenerationPath, stated_positions
from tiffin.engines.generation.reasons import describe_text_model, paging_obstacle
from tiffin.engines.gguf.library import unpacking_model
from tiffin.engines.gguf.tensors import is_gguf
from tiffin.engines.model import ModelSource
from tiffin.engines.tensors import ModelTensors
from tiffin.engines.torch.modules import require_pageable
from tiffin.engines.torch.pretrained import load_config, load_model
from tiffin.engines.torch.text_part import text_part
from tiffin.engines.towers import take_over_towers
from tiffin.errors import StartupError
from tiffin.system.memory import release_device_memory
from tiffin.system.progress import logged_wait

logger = logging.getLogger(__name__)

_SAFE_HALF_ERROR = 0.02  # This is a share of the logits' spread. Models trained in bfloat16 have about this much.


def load_causal_model(source: ModelSource, checks: CheckCache) -> GenerationPath:
    if source.settings.tiffin_engine == "onnx":
        raise StartupError("TIFFIN_ENGINE=onnx is not for language models; use auto or torch")
    config = load_config(source)
    return paths.compiled_path(source, config) if source.static_shape else _fastest_path(source, config, None, checks)


def load_vision_language_model(source: ModelSource, processor: Any) -> GenerationPath:
    path = _fastest_path(source, load_config(source), processor)
    if not path.tower_engine:
        return path
    towers = take_over_towers(path.model, source)
    reasons = [path.reason, None if towers.reason in (None, path.reason) else f"torch runs the tower: {towers.reason}"]
    return replace(path, tower_engine=towers.engine, reason="; ".join(filter(None, reasons)) or None)


def _fastest_path(source: ModelSource, config: Any, processor: Any, checks: CheckCache | None = None) -> GenerationPath:
    """Tries each path in turn. Only a model that will be given images has a `processor`."""
    if obstacle := paging_obstacle(source, config, reads_images=bool(processor)):
        return paths.general_path(source, _load(source, processor), obstacle)
    reason = None
    if source.device == "cpu" and not wants_triton(source):
        try:
            return _native_path(source, processor, _native_spec(source, config), checks)
        except Exception as error:
            reason = fallback_reason(error, "the native step failed its check")
    return _paged_or_general(source, processor, reason)


def _load(source: ModelSource, processor: Any, dtype: str | None = None) -> Any:
    return load_model(source, ["AutoModelForImageTextToText" if processor else "AutoModelForCausalLM"], dtype=dtype)


def _native_path(source: ModelSource, processor: Any, spec: Spec, checks: CheckCache | None) -> GenerationPath:
    model = load_as_stored(source, processor, spec)
    if checks:
        checks.locate([spec], ModelTensors(model))
    with logged_wait("Checking the model"):
        return paths.native_path(source, model, spec, _reference(source, model, processor))


def load_as_stored(source: ModelSource, processor: Any, spec: Spec) -> Any:
    """Loads the weights as they are stored, so that those to be packed are never held as float32."""
    if is_gguf(source.weights):
        return unpacking_model(source.weights)
    model = _load(source, processor, _stored_dtype(source))
    for parameter in set(model.parameters()) - set(text_part(model).parameters()):
        parameter.data = parameter.data.float()
    if hasattr(table := model.get_input_embeddings(), "embed_scale"):  # The load has rounded Gemma's scale.
        table.embed_scale = torch.tensor(spec.embeddings.scale)
    return model


def _paged_or_general(source: ModelSource, processor: Any, reason: str | None) -> GenerationPath:
    model = _load(source, processor)
    try:
        require_pageable(text_part(model))
        reference = _reference(source, model, processor).in_precision_of(model)
    except Exception as error:
        reason, reference = fallback_reason(error, "paged attention failed its check"), None
    if not reference:
        return paths.general_path(source, model, str(reason))
    if wants_triton(source):
        loaded_dtype = model.dtype
        try:
            return _triton_path(source, processor, model, reference)
        except Exception as error:
            reason = fall_back_to_torch(source, error)
        model = model if model.dtype == loaded_dtype else _reloaded(source, processor, model)
    # Each cache is sized by the memory that is free, so a failed path's must go first.
    release_device_memory()
    try:
        return paths.torch_path(source, model, reference, reason)
    except Exception as error:
        second = fallback_reason(error, "paged attention failed its check")
    release_device_memory()
    if wants_triton(source):
        return paths.general_path(source, model, f"{reason}, and {second}", tries_triton=False)
    return paths.general_path(source, model, second)


def _triton_path(source: ModelSource, processor: Any, model: Any, reference: Reference) -> GenerationPath:
    """Serves in float16 where that is safe. If this raises, the given model may be left with halved weights."""
    prepare_triton(source)
    if source.may_halve and model.dtype.itemsize == 4:
        for parameter in model.parameters():  # Buffers, such as the rotary frequencies, stay exact.
            parameter.data = parameter.data.half()
        if (halved := reference.in_precision_of(model)).own_error <= _SAFE_HALF_ERROR:
            return paths.triton_path(source, model, halved)
        logger.info("Serving in float32, because float16 moves the model's logits by %.2g", halved.own_error)
        model = _reloaded(source, processor, model)
    return paths.triton_path(source, model, reference)


def _reloaded(source: ModelSource, processor: Any, halved: Any) -> Any:
    """Loads the model again, after freeing the halved weights on the device."""
    halved.to("meta")
    release_device_memory()
    return _load(source, processor)


def _reference(source: ModelSource, model: Any, processor: Any) -> Reference:
    return make_reference(model, stated_positions(model), source.device != "cpu", processor)


def _native_spec(source: ModelSource, config: Any) -> Spec:
    """Describes the model for the native engine. Unlike an encoder, it may have a tokenizer with remote code."""
    if source.settings.tiffin_engine in ("torch", "onnx"):
        raise Unsupported(f"TIFFIN_ENGINE={source.settings.tiffin_engine}")
    cpu.require_supported(spec := describe_text_model(config))
    cpu.prepare_kernels(source)
    return spec


def _stored_dtype(source: ModelSource) -> str:
    """Returns a 16-bit dtype if all the weights are stored in it, else float32. config.json's dtype may be wrong."""
    found = set()
    for path in [] if source.base else source.weights.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            found |= {file.get_slice(name).get_dtype() for name in names if name.endswith(("weight", "_proj.bias"))}
    return {"BF16": "bfloat16", "F16": "float16"}.get(found.pop(), "float32") if len(found) == 1 else "float32"
