"""Finds the model that a cloud has given its container."""

import os
from pathlib import Path

from tiffin.errors import StartupError
from tiffin.hub.files import is_empty
from tiffin.hub.storage import copied_from_storage
from tiffin.settings import Settings

_MARKS = {"config.json", "modules.json", "model_index.json", "adapter_config.json", "handler.py", "code"}
_MAX_DEPTH = 4


def cloud_folder(settings: Settings) -> Path | None:
    if settings.aip_storage_uri:
        return _model_within(copied_from_storage(settings.aip_storage_uri, settings.cache_dir))
    if folder := settings.azureml_model_dir:
        return folder if settings.azureml_entry_script else _model_within(folder)  # a script finds its own way
    folder = settings.sagemaker_base_dir / "model"
    return _model_within(folder) if os.path.isdir(folder) and not is_empty(folder) else None


def _model_within(root: Path) -> Path:
    """Azure keeps the name of the folder that was registered, and people pack an archive with its folder."""
    level = [root]
    for _ in range(_MAX_DEPTH):
        found = [folder for folder in level if any((folder / name).exists() for name in _MARKS)]
        if len(found) > 1:
            names = ", ".join(str(folder.relative_to(root)) for folder in found)
            raise StartupError(f"{root} holds several models ({names}); choose one with HF_MODEL_DIR")
        if found:
            return found[0]
        inside = (path for folder in level for path in sorted(folder.glob("*")))
        level = [path for path in inside if path.is_dir() and not path.name.startswith((".", "__MACOSX"))]
    return root
