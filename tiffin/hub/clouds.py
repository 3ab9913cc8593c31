"""Finds the model that a cloud has given its container."""

from pathlib import Path

from tiffin.config.settings import Settings
from tiffin.errors import StartupError
from tiffin.hub.custom import candidates
from tiffin.hub.storage import copied_from_storage

_MARKS = {"config.json", "modules.json", "model_index.json", "adapter_config.json"}
_MAX_DEPTH = 4


def cloud_folder(settings: Settings) -> Path | None:
    if settings.aip_storage_uri:
        return _model_within(copied_from_storage(settings.aip_storage_uri, settings.cache_dir), settings)
    if folder := settings.azureml_model_dir:  # A scoring script finds the model in the folder by itself.
        return folder if settings.azureml_entry_script else _model_within(folder, settings)
    return _model_within(settings.sagemaker_base_dir / "model", settings) if settings.has_sagemaker_model else None


def _model_within(root: Path, settings: Settings) -> Path:
    """Searches below `root` too, since Azure keeps the registered folder's name and archives often hold a folder."""
    level, marks = [root], {*_MARKS, *candidates(settings)}
    for _ in range(_MAX_DEPTH):
        found = [folder for folder in level if any((folder / name).exists() for name in marks)]
        if len(found) > 1:
            names = ", ".join(str(folder.relative_to(root)) for folder in found)
            raise StartupError(f"{root} holds several models ({names}); choose one with HF_MODEL_DIR")
        if found:
            return found[0]
        inside = (path for folder in level for path in sorted(folder.glob("*")))
        level = [path for path in inside if path.is_dir() and not path.name.startswith((".", "__MACOSX"))]
    return root
