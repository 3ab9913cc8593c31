"""Decides whether a model runs on Inferentia, and in which shape."""

import logging
from pathlib import Path

from tiffin.engines.model import ModelSource, StaticShape
from tiffin.engines.neuron.cores import visible_cores, worker_cores
from tiffin.errors import StartupError
from tiffin.hub.files import NEURON_CONFIG, read_json

logger = logging.getLogger(__name__)

_IMAGE_TASKS = ("image-classification", "image-segmentation")
_SOUND_TASKS = ("automatic-speech-recognition", "audio-classification")
_TASKS = (
    "text-classification", "zero-shot-classification", "token-classification", "question-answering", "fill-mask",
    "feature-extraction", "sentence-embeddings", "sentence-similarity", "sentence-ranking", "text-generation",
    *_IMAGE_TASKS,
)  # fmt: skip


def is_compiled(folder: Path) -> bool:
    return any(folder.glob("*.neuron")) or all((folder / name).is_file() for name in (NEURON_CONFIG, "model.pt"))


def static_shape(source: ModelSource) -> StaticShape | None:
    """Returns the shape in which the model runs on Inferentia, or None if it is to run elsewhere."""
    settings, name = source.settings, source.settings.model_name
    shape, cores = _wanted_shape(source), visible_cores(settings)
    if settings.hf_device != "auto" or settings.tiffin_engine != "auto" or not (shape or cores):
        return None
    if not shape:
        logger.warning("Not using Inferentia: set HF_OPTIMUM_SEQUENCE_LENGTH to compile %s for it", name)
        return None
    if not cores and is_compiled(source.folder) and not _has_torch_weights(source.folder):
        raise StartupError(f"{name} is compiled for Inferentia, and there is no /dev/neuron0 here")
    if not cores:
        logger.warning("Not using Inferentia: there is no /dev/neuron0 here")
        return None
    if not worker_cores(settings, 0):
        raise StartupError(f"WORKERS={settings.workers} is more than the {len(cores)} NeuronCores here")
    if source.task in _SOUND_TASKS:  # optimum-neuron compiles these with no attention mask.
        raise StartupError(
            f"{source.task} cannot run on Inferentia, where a recording's padding would change the answer; "
            "HF_DEVICE=cpu would serve the original model"
        )
    if source.task not in _TASKS or source.base:
        what = "an adapter that is not merged" if source.base else source.task
        raise StartupError(f"{what} cannot run on Inferentia; HF_DEVICE=cpu would serve it")
    if not shape.length and source.task not in _IMAGE_TASKS:
        raise StartupError(f"set HF_OPTIMUM_SEQUENCE_LENGTH, to compile {name} for Inferentia")
    return shape


def _wanted_shape(source: ModelSource) -> StaticShape | None:
    """Returns the shape that the model's files state or, failing that, the one that the variables state."""
    settings = source.settings
    stated = read_json(source.folder / NEURON_CONFIG, {}) or read_json(source.folder / "config.json", {}).get("neuron")
    stated = {name.removeprefix("static_"): x for name, x in stated.items()} if isinstance(stated, dict) else {}
    rows = stated.get("batch_size") or settings.hf_optimum_batch_size
    length = stated.get("sequence_length") or stated.get("audio_sequence_length") or settings.hf_optimum_sequence_length
    if not all(each is None or (type(each) is int and each > 0) for each in (rows, length)):
        raise StartupError(f"the Neuron shapes in the configuration of {settings.model_name} must be whole numbers")
    return StaticShape(rows or 1, length or 0) if rows or length else None


def _has_torch_weights(folder: Path) -> bool:
    return any(path.suffix in (".safetensors", ".bin") for path in folder.glob("*model*"))
