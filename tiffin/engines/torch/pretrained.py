"""Loads a transformers model, with its PEFT adapter if it has one, and the library's pipeline around it."""

import pkgutil
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from tiffin.engines.gguf.tensors import is_gguf
from tiffin.engines.model import ModelSource, from_pretrained_options, weight_options
from tiffin.engines.neuron.traced import traced_model
from tiffin.engines.tokenization.layouts import require_vocabulary
from tiffin.engines.tokenization.parts import load_part
from tiffin.errors import StartupError

# Checkpoints leave these out, and no task but pooled image features reads them.
_UNUSED_WEIGHTS = ("pooler.", "masked_spec_embed", "num_batches_tracked")
_HEAD_WEIGHTS = (".classifier.weight", ".classifier.out_proj.weight", ".score.weight")
_PARTS = ("tokenizer", "image_processor", "video_processor", "feature_extractor", "processor")


def untrusted(source: ModelSource) -> StartupError:
    name = source.settings.model_name
    return StartupError(f"{name} runs code from its repository; read it, then set HF_TRUST_REMOTE_CODE=1")


@contextmanager
def loading(source: ModelSource) -> Iterator[None]:
    torch.set_num_threads(source.threads)
    if source.settings.log_level != "DEBUG":
        transformers.logging.set_verbosity_error()
        transformers.logging.disable_progress_bar()
    try:
        yield
    except ValueError as error:
        if "trust_remote_code" in str(error):
            raise untrusted(source) from None
        raise


def load_config(source: ModelSource) -> Any:
    folder = source.folder_with("config.json")
    with loading(source):
        return transformers.AutoConfig.from_pretrained(folder, **from_pretrained_options(source))


def load_model(
    source: ModelSource, class_names: Sequence[str], attention: str | None = None, dtype: str | None = None
) -> Any:
    """Loads the model with the first class that knows its type. Its `unloaded` names the weights that it lacks."""
    config = load_config(source)
    options = from_pretrained_options(source)
    with loading(source):
        if source.static_shape:
            return traced_model(source, _model_class(source, config, class_names), config)
        if is_gguf(source.weights):
            return _from_gguf(source, dtype or weight_options(source, None)["dtype"])
        adapter = _adapter_weights(source)
        if heads := [each for name, each in adapter.items() if name.endswith(_HEAD_WEIGHTS)]:
            config.num_labels = len(heads[-1])  # The base model may never have had labels.
        if getattr(config.get_text_config(decoder=True), "attn_logit_softcapping", None):
            attention = "eager"  # The library's default attention leaves the soft cap out.
        if (getattr(config, "quantization_config", None) or {}).get("quant_method") == "mxfp4":
            # To keep these weights packed, the library fetches a kernel from the Hub and runs it.
            config.quantization_config["dequantize"] = (
                source.device == "cpu" or not source.settings.hf_trust_remote_code
            )
        options |= weight_options(source, attention) | ({"dtype": dtype} if dtype else {})
        model, report = _model_class(source, config, class_names).from_pretrained(
            source.weights, config=config, output_loading_info=True, **options
        )
    model.unloaded = sorted(name for name in report["missing_keys"] if f"base_model.model.{name}" not in adapter)
    # transformers fills missing weights with random numbers.
    if untrained := [name for name in model.unloaded if not any(part in name for part in _UNUSED_WEIGHTS)]:
        raise StartupError(
            f"{source.settings.model_name} has no weights for {untrained[0]}, "
            f"so it was not trained as a {type(model).__name__}; check HF_TASK"
        )
    if source.base:
        model = _merged(model, source)
    return (model if source.settings.hf_device_map else model.to(source.device)).eval()


def _from_gguf(source: ModelSource, dtype: str) -> Any:
    from tiffin.engines.gguf.library import unpacked_model

    if source.settings.hf_device_map:
        raise StartupError("HF_DEVICE_MAP cannot place a GGUF file; set HF_DEVICE")
    return unpacked_model(source.weights, torch.bfloat16 if dtype == "auto" else getattr(torch, dtype)).to(
        source.device
    )


def _model_class(source: ModelSource, config: Any, class_names: Sequence[str]) -> Any:
    for name in class_names:
        found = getattr(transformers, name, None)
        if found and (
            not name.startswith("Auto")
            or type(config) in found._model_mapping
            or name in getattr(config, "auto_map", ())
        ):
            return found
    raise StartupError(
        f"{source.settings.model_name} is a {config.model_type} model, not one for {class_names[0]}; check HF_TASK"
    )


def _adapter_weights(source: ModelSource) -> dict[str, torch.Tensor]:
    if not source.base:
        return {}

    from peft import load_peft_weights

    return load_peft_weights(str(source.folder), device="cpu")


def _merged(model: Any, source: ModelSource) -> Any:
    """Merges the adapter into the weights, so that it costs nothing at run time and can be exported."""
    from peft import PeftModel

    adapted = PeftModel.from_pretrained(model, source.folder)
    if adapted.active_peft_config.is_prompt_learning:
        raise StartupError(f"{source.settings.model_name} is a prompt-tuning adapter; only weight adapters are served")
    return adapted.merge_and_unload()


def load_pipeline(source: ModelSource, task: str) -> Any:
    """Builds a pipeline from parts, because transformers' factory would accept a head of random numbers."""
    _, entry, _ = transformers.pipelines.check_task(task)
    kind = pkgutil.resolve_name(entry["impl"]) if isinstance(entry["impl"], str) else entry["impl"]
    model = load_model(source, [*(each.__name__ for each in entry["pt"]), *_own_class(load_config(source), task)])
    with loading(source):
        parts = {}
        for name in _PARTS:
            needed = getattr(kind, f"_load_{name}", False)  # None means that the part is optional.
            try:
                if needed is not False:
                    parts[name] = load_part(source, name)
            except (OSError, ValueError, KeyError, TypeError, ImportError):
                if needed:
                    raise
        if kind._load_tokenizer:
            require_vocabulary(parts["tokenizer"], source.folder)
        device = {} if getattr(model, "hf_device_map", None) else {"device": model.device}
        return kind(model=model, task=task, **device, **parts)


def _own_class(config: Any, task: str) -> list[str]:
    """Returns the checkpoint's own classes, for the tasks whose tables in transformers list few of their models."""
    return (config.architectures or []) if task in ("table-question-answering", "text-to-audio") else []
