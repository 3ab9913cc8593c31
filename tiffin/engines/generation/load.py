"""Picks the fastest path that can run a language model, and checks it against the model's own forward pass."""

import logging
from typing import Any

from safetensors import safe_open

from tiffin.engines.architectures.families import describe_decoder
from tiffin.engines.architectures.spec import Spec, Unsupported
from tiffin.engines.cpu import support as cpu
from tiffin.engines.cuda.support import fall_back_to_torch, prepare_triton, wants_triton
from tiffin.engines.fallback import fallback_reason
from tiffin.engines.generation import paths
from tiffin.engines.generation.check import Reference, make_reference
from tiffin.engines.generation.paths import GenerationPath
from tiffin.engines.model import ModelSource
from tiffin.engines.torch.modules import require_pageable
from tiffin.engines.torch.pretrained import load_config, load_model
from tiffin.errors import StartupError
from tiffin.system.memory import release_device_memory

logger = logging.getLogger(__name__)

_CLASSES = ["AutoModelForCausalLM"]
_SAFE_HALF_ERROR = 0.02  # This is a share of the logits' spread. Models trained in bfloat16 have about this much.


def load_causal_model(source: ModelSource) -> GenerationPath:
    if source.settings.tiffin_engine == "onnx":
        raise StartupError("TIFFIN_ENGINE=onnx is not for language models; use auto or torch")
    config = load_config(source)
    if source.static_shape:
        return paths.compiled_path(source, config)
    if obstacle := _paging_obstacle(source, config):
        return paths.general_path(source, load_model(source, _CLASSES), obstacle)
    reason = None
    if source.device == "cpu" and not wants_triton(source):
        try:
            spec = _native_spec(source, config)
            model = load_model(source, _CLASSES, dtype=_stored_dtype(source))
            return paths.native_path(source, model, spec, _reference(source, model))
        except Exception as error:
            reason, model = fallback_reason(error, "the native step failed its check"), None
    return _paged_or_general(source, reason)


def _paged_or_general(source: ModelSource, reason: str | None) -> GenerationPath:
    model = load_model(source, _CLASSES)
    try:
        require_pageable(model)
        reference = _reference(source, model).in_precision_of(model)
    except Exception as error:
        reason, reference = fallback_reason(error, "paged attention failed its check"), None
    if not reference:
        return paths.general_path(source, model, str(reason))
    if wants_triton(source):
        loaded_dtype = model.dtype
        try:
            return _triton_path(source, model, reference)
        except Exception as error:
            reason = fall_back_to_torch(source, error)
        model = model if model.dtype == loaded_dtype else _reloaded(source, model)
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


def _triton_path(source: ModelSource, model: Any, reference: Reference) -> GenerationPath:
    """Serves in float16 where that is safe. If this raises, the given model may be left with halved weights."""
    prepare_triton(source)
    if source.may_halve and model.dtype.itemsize == 4:
        for parameter in model.parameters():  # Buffers, such as the rotary frequencies, stay exact.
            parameter.data = parameter.data.half()
        if (halved := reference.in_precision_of(model)).own_error <= _SAFE_HALF_ERROR:
            return paths.triton_path(source, model, halved)
        logger.info("Serving in float32, because float16 moves the model's logits by %.2g", halved.own_error)
        model = _reloaded(source, model)
    return paths.triton_path(source, model, reference)


def _reloaded(source: ModelSource, halved: Any) -> Any:
    """Loads the model again, after freeing the halved weights on the device."""
    halved.to("meta")
    release_device_memory()
    return load_model(source, _CLASSES)


def _reference(source: ModelSource, model: Any) -> Reference:
    return make_reference(model, paths.stated_positions(model), thorough=source.device != "cpu")


def _native_spec(source: ModelSource, config: Any) -> Spec:
    """Describes the model for the native engine. Unlike an encoder, it may have a tokenizer with remote code."""
    if source.settings.tiffin_engine == "torch":
        raise Unsupported("TIFFIN_ENGINE=torch")
    cpu.require_supported(spec := describe_decoder(config.to_dict()))
    cpu.prepare_kernels(source)
    return spec


def _paging_obstacle(source: ModelSource, config: Any) -> str | None:
    if source.settings.hf_trust_remote_code and getattr(config, "auto_map", None):
        return "the model has its own code"
    if source.settings.hf_device_map:
        return "HF_DEVICE_MAP is set"
    if getattr(config, "quantization_config", None):
        return "the model is quantized"
    if any(kind in repr(getattr(config, "rope_scaling", None)) for kind in ("dynamic", "longrope")):
        return "the model's rotary positions change with the length"
    return None


def _stored_dtype(source: ModelSource) -> str:
    """Returns a 16-bit dtype if all the weights are stored in it, else float32. config.json's dtype may be wrong."""
    found = set()
    for path in [] if source.base else source.weights.glob("model*.safetensors"):
        with safe_open(path, "pt") as file:
            names = file.keys()
            found |= {file.get_slice(name).get_dtype() for name in names if name.endswith(("weight", "_proj.bias"))}
    return {"BF16": "bfloat16", "F16": "float16"}.get(found.pop(), "float32") if len(found) == 1 else "float32"
