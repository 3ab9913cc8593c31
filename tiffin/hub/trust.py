"""Keeps code that we downloaded from running until the operator trusts it."""

import os
from collections.abc import Iterable
from pathlib import Path

from tiffin.config.settings import Settings
from tiffin.errors import StartupError
from tiffin.hub.files import read_json
from tiffin.hub.manifest import FOLDER_MANIFEST, Manifest, cache_manifest

BAKED_DOWNLOADS = ".tiffin-from-hub.json"  # This file lists the files of a bento's model that came from the Hub.


class Untrusted(StartupError):
    def __init__(self, model_name: str, file_name: str) -> None:
        super().__init__(
            f"{model_name} brings {file_name} from the Hub, and that runs code. Read it, then set "
            "HF_TRUST_REMOTE_CODE=1; or set IGNORE_CUSTOM_HANDLER=1 to serve the model without it"
        )


def require_trust(file: Path, folder: Path, settings: Settings) -> None:
    """Raises Untrusted if the file came with a download to the model's folder."""
    name = os.path.relpath(file, folder)
    if not settings.hf_trust_remote_code and downloaded([name], folder, settings):
        raise Untrusted(settings.model_name, name)


def downloaded(names: Iterable[str], folder: Path, settings: Settings) -> list[str]:
    """Returns those of the folder's files that are not the operator's own."""
    repo = folder.parent.parent
    # A Hub id stands for a download even if another tool has filled the cache.
    by_id = repo.name == f"models--{settings.hf_model_id}".replace("/", "--")
    if by_id or cache_manifest(repo, folder.name).is_file():
        return [name for name in names if not name.startswith("../")]
    manifest = Manifest.read(folder / FOLDER_MANIFEST)
    listed = {*(manifest.files if manifest else ()), *read_json(folder / BAKED_DOWNLOADS, [])}
    return [name for name in names if name in listed]
