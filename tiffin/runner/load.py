"""Turns the settings into a handler that is ready for requests."""

import json
import logging
from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from tiffin import samples
from tiffin.config.settings import Settings
from tiffin.engines.cuda.support import wants_triton
from tiffin.engines.devices import pick_device
from tiffin.engines.gguf.folder import folder_for
from tiffin.engines.model import ModelSource
from tiffin.engines.neuron.choice import static_shape
from tiffin.errors import StartupError
from tiffin.hub.custom import CustomCode, find_azure_script, find_custom_code, find_sagemaker_script, require_program
from tiffin.hub.fetch import base_model_folder, model_folder
from tiffin.hub.sentence_types import TASK_BY_TYPE
from tiffin.hub.task import infer_task
from tiffin.hub.trust import require_trust
from tiffin.hub.unserved import refuse_unserved
from tiffin.runner import registry
from tiffin.runner.handler import Handler
from tiffin.runner.plan import fixed_costs
from tiffin.runner.requirements import install_requirements
from tiffin.system.cpus import compute_threads

logger = logging.getLogger(__name__)


def load_handler(
    settings: Settings, worker: int = 0, before_loading: Callable[[ModelSource], None] = lambda _: None
) -> tuple[Handler[Any], dict[str, Any]]:
    """Returns the handler, and its description for /info."""
    folder, code = _folder_and_code(settings)
    if settings.hf_task == "pooling":
        settings = settings.model_copy(update={"hf_task": _pooling_task(folder, settings)})
    if code:
        require_trust(code.file, folder, settings)
    # As in the toolkit, a Hub repository's requirements count only beside its code.
    if code or not settings.hf_model_id:
        install_requirements(folder, code.file.parent if code else folder, settings)
    # Only now may torch and numpy be imported, because the requirements may bring their own.
    source = ModelSource(folder, pick_device(settings, worker), compute_threads(settings, worker), settings)
    if code:
        before_loading(source)
        logger.info("Running the custom code in %s; IGNORE_CUSTOM_HANDLER=1 would not", code.file)
        handler = registry.custom_handlers().open_custom(code, source, _task_of, _open_own)
        task, example = settings.hf_task or "custom", {"inputs": "a text"}
    else:
        handler, task = _open_own(source, before_loading)
        example = handler.example_request(task)
    rows, described = handler.costs.fixed_rows, handler.describe()
    if (reason := described.get("engine_reason")) and not rows:
        level = logging.WARNING if wants_triton(source) and described["engine"] != "triton" else logging.INFO
        logger.log(level, "Serving with %s: %s", described["engine"], reason)
    return handler, {
        "model_dir": str(folder),
        "base_dir": handler.base_dir and str(handler.base_dir),
        "task": task,
        "other_tasks": [each for each in handler.tasks if each != task and handler.answers(each)],
        "custom_code": bool(code),
        "discard_left": settings.discard_left or not code,  # Custom code may have side effects.
        "device": source.device,
        "threads": source.threads,
        "precision": _precision(source, described.get("engine")),
        **described,
        **({"engine": "neuron", "engine_reason": None, "device": "neuron", "static_batch_size": rows} if rows else {}),
        "reads": handler.reads,
        "takes_media": handler.takes_media,
        "medium": samples.medium(example),
        "answer_types": list(handler.answer_types),
        "slow": handler.slow,
        "streams": handler.engine is not None,
        "chats": handler.chats,
        "max_batch_size": source.max_batch_size,
        # It is kept as text, which each poll of the status copies at no cost.
        "parameter_schema": json.dumps(handler.parameters.model_json_schema() if handler.parameters else {}),
        "example": example,
    }


def _folder_and_code(settings: Settings) -> tuple[Path, CustomCode | None]:
    script = find_azure_script(settings) or find_sagemaker_script(settings)
    if not script:
        if (folder := model_folder(settings)).is_file():
            return folder_for(folder, settings), None
        require_program(folder, settings)
        return folder, find_custom_code(folder, settings)
    if script.kind == "script" and not (settings.hf_model_id or settings.hf_model_dir or settings.azureml_model_dir):
        return script.file.parent, script
    # The operator's script serves, so a repository's own code needs no trust: it never runs.
    ignores = bool(settings.hf_model_id) and not settings.hf_trust_remote_code
    found = model_folder(settings.model_copy(update={"ignore_custom_handler": ignores}))
    return found.parent if found.is_file() else found, script


def _precision(source: ModelSource, engine: str | None) -> str:
    """Returns TIFFIN_PRECISION if it has an effect."""
    wanted = source.settings.tiffin_precision
    if source.bits and engine != "numba":
        reason = f"only the native engine has {wanted}, and it does not run this model"
    elif wanted.endswith("16") and source.device == "cpu" and source.settings.tiffin_engine != "triton":
        reason = "a CPU computes in float32"
    else:
        return wanted
    logger.warning("TIFFIN_PRECISION is not used: %s", reason)
    return "auto"


def _pooling_task(folder: Path, settings: Settings) -> str:
    """Reads vLLM's word for any model that gives vectors or scores."""
    with suppress(StartupError):
        if (task := infer_task(folder, settings.model_name)) in (*TASK_BY_TYPE.values(), "sentence-ranking"):
            return task
    return "sentence-embeddings"


def _task_of(source: ModelSource) -> str:
    return source.settings.hf_task or infer_task(source.folder, source.settings.model_name, source.base)


def _open_own(
    source: ModelSource, before_loading: Callable[[ModelSource], None] = lambda _: None
) -> tuple[Handler[Any], str]:
    refuse_unserved(source.folder, source.settings.model_name, source.settings.hf_task)
    source = replace(source, base=base_model_folder(source.folder, source.settings))
    origin = "from HF_TASK" if source.settings.hf_task else "inferred from the model"
    task, handler_class = registry.find_handler(_task_of(source), origin, source.folder_with("modules.json"))
    source = replace(source, task=task)
    shape = static_shape(source)
    before_loading(source)  # This comes late, so that a misspelt task cannot push other models out.
    handler = handler_class(replace(source, static_shape=shape))
    handler.base_dir = source.base
    if shape:
        handler.costs = fixed_costs(shape.rows, handler.costs, shape.length)
    return handler, task
