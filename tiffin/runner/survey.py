"""A short-lived process that works out the tasks of models from their files, and loads none of them."""

import json
import pickle
import socket
import tempfile
from concurrent.futures import ThreadPoolExecutor, as_completed
from pathlib import Path

from tiffin.config.settings import Settings
from tiffin.errors import StartupError, one_line
from tiffin.hub.custom import find_custom_code
from tiffin.hub.fetch import base_settings
from tiffin.hub.files import read_json
from tiffin.hub.outline import outline_folder
from tiffin.hub.task import infer_task
from tiffin.runner import registry
from tiffin.runner.handler import Handler
from tiffin.system import logs

_THREADS = 8  # They mostly wait for the Hub.


def main(socket_descriptor: str) -> None:
    """Reads the models' settings, and writes a line for each: its tasks, or why they are not known."""
    with socket.socket(fileno=int(socket_descriptor)).makefile("rwb") as worker, ThreadPoolExecutor(_THREADS) as pool:
        models: dict[str, Settings] = pickle.load(worker)
        keys = {pool.submit(_tasks_or_reason, settings): key for key, settings in models.items()}
        for done in as_completed(keys):
            worker.write(json.dumps([keys[done], done.result()]).encode() + b"\n")
            worker.flush()


def _tasks_or_reason(settings: Settings) -> list[str] | str:
    try:
        return sorted(expected_tasks(settings))
    except Exception as error:
        return logs.redacted(one_line(error), settings.secrets)


def expected_tasks(settings: Settings) -> set[str]:
    """Returns the tasks that the model will answer once it is loaded, with "chat" if it has a chat template."""
    with tempfile.TemporaryDirectory(prefix="tiffin-") as scratch:
        try:
            folder = outline_folder(settings, scratch)
        except StartupError:
            if not settings.hf_task:
                raise
            return _tasks_of(settings.hf_task, [Path(scratch)]) | ({"chat"} if _may_chat(settings.hf_task) else set())
        if folder.suffix.lower() == ".gguf" and not folder.is_dir():  # Nearly all of these have a chat template.
            return {"text-generation", "chat"}
        if find_custom_code(folder, settings):
            return set()
        base = outline_folder(of_base, scratch) if (of_base := base_settings(folder, settings)) else None
        task = settings.hf_task or infer_task(folder, settings.model_name, base)
        return _tasks_of(task, [folder, base] if base else [folder])


def _tasks_of(name: str, folders: list[Path]) -> set[str]:
    with_modules = next((each for each in folders if (each / "modules.json").is_file()), folders[-1])
    task, handler = registry.find_handler(name, "of a listed model", with_modules)
    tasks = {task, *(handler.tasks if handler.answers is Handler.answers else ())}
    if _may_chat(task) and not read_json(folders[-1] / "config.json", {}).get("is_encoder_decoder"):
        tasks |= {"text-generation", "chat"} if any(map(_has_chat_template, folders)) else {"text-generation"}
    return tasks


def _may_chat(task: str) -> bool:
    return task in ("text-generation", "image-text-to-text")


def _has_chat_template(folder: Path) -> bool:
    return any(folder.glob("chat_template.*")) or bool(
        read_json(folder / "tokenizer_config.json", {}).get("chat_template")
    )
