"""Loads language models on Inferentia. They are compiled to give logits, so that our sampling and grammars apply."""

import logging
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

import transformers

from tiffin.engines.model import ModelSource
from tiffin.engines.neuron.cache import compiled_once, optimum
from tiffin.engines.neuron.choice import is_compiled
from tiffin.engines.neuron.cores import worker_cores
from tiffin.engines.neuron.traced import hollow_model
from tiffin.errors import BadInput, StartupError
from tiffin.hub.fetch import model_folder
from tiffin.hub.files import NEURON_CONFIG, read_json

logger = logging.getLogger(__name__)


def open_language_model(source: ModelSource, config: Any) -> tuple[Any, Any]:
    """Returns the compiled model, and a transformers model that holds only its settings."""
    stated = read_json(source.folder / NEURON_CONFIG, {})
    batches_continuously = stated.get("continuous_batching") or stated.get("batch_size") == 1
    suits = batches_continuously and not stated.get("on_device_sampling")
    folder = source.folder if is_compiled(source.folder) and suits else _compiled(_with_weights(source, stated), stated)
    compiled = optimum("NeuronModelForCausalLM").from_pretrained(str(folder))

    model = hollow_model(transformers.AutoModelForCausalLM, config)
    if (source.folder / "generation_config.json").is_file():
        model.generation_config = transformers.GenerationConfig.from_pretrained(source.folder)
    model.generate = _refuse
    return compiled, model


def _refuse(**_: Any) -> NoReturn:
    raise BadInput("beam search and the other options of the library's generate do not run on Inferentia")


def _with_weights(source: ModelSource, stated: dict[str, Any]) -> ModelSource:
    if not is_compiled(source.folder):
        return source
    name = source.settings.model_name
    logger.warning("%s samples on the chip or lacks continuous batching, so it is compiled again", name)
    if any(source.folder.glob("model*.safetensors")):
        return source
    if not stated.get("checkpoint_id"):
        raise StartupError(f"{name} must be compiled again, and names no checkpoint; serve the original model")
    own = {
        "hf_model_id": stated["checkpoint_id"],
        "hf_model_dir": None,
        "ignore_custom_handler": True,  # Only the checkpoint's weights are used.
        "hf_revision": stated.get("checkpoint_revision"),
    }
    return replace(source, folder=model_folder(source.settings.model_copy(update=own)))


def _compiled(source: ModelSource, stated: dict[str, Any]) -> Path:
    assert source.static_shape
    model_class, (rows, length) = optimum("NeuronModelForCausalLM"), source.static_shape
    cores = stated.get("tp_degree") or len(worker_cores(source.settings, 0))

    def compile_into(draft: Path) -> None:
        config = model_class.get_neuron_config(
            str(source.folder), batch_size=rows, sequence_length=length, tensor_parallel_size=cores
        )
        config.on_device_sampling, config.continuous_batching = False, rows > 1
        model_class.export(str(source.folder), neuron_config=config).save_pretrained(str(draft))

    return compiled_once(source, ("text-generation", rows, length, cores), compile_into)
