"""From settings to a handler that is ready for requests."""

import logging
from typing import Any

from tiffin.cpus import compute_threads
from tiffin.engines.devices import pick_device
from tiffin.engines.model import ModelSource
from tiffin.hub.fetch import model_folder
from tiffin.hub.task import infer_task
from tiffin.runner.handler import Handler
from tiffin.runner.registry import find_handler
from tiffin.settings import Settings

logger = logging.getLogger(__name__)


def load_handler(settings: Settings, worker: int = 0) -> tuple[Handler[Any], dict[str, Any]]:
    """The handler, and its description for /info."""
    # What can be refused without the model is refused before its download.
    named = find_handler(settings.hf_task, "from HF_TASK") if settings.hf_task else None
    device = pick_device(settings, worker)
    folder = model_folder(settings)
    task, handler_class = named or find_handler(infer_task(folder, settings.model_name), "inferred from the model")
    if (folder / "handler.py").is_file():
        logger.warning("Custom handlers are not supported: %s is not run", folder / "handler.py")

    source = ModelSource(folder, device, compute_threads(settings, worker), settings)
    handler = handler_class(source)
    description = {
        "model_dir": str(folder),
        "task": task,
        "device": device,
        "threads": source.threads,
        **handler.describe(),
        "example": {"inputs": handler.tasks[task]},
    }
    return handler, description
