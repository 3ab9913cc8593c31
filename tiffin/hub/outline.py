"""Finds the few small files that say what a model does, without downloading its weights."""

import tempfile
from pathlib import Path, PurePosixPath

from tiffin.config.settings import Settings
from tiffin.hub.custom import candidates
from tiffin.hub.download import ask_hub, one_file
from tiffin.hub.fetch import folder_at_hand
from tiffin.hub.gguf import split_quantization

_TELLING_FILES = {
    "README.md", "adapter_config.json", "chat_template.jinja", "chat_template.json", "config.json",
    "config_sentence_transformers.json", "model_index.json", "modules.json", "tokenizer_config.json",
}  # fmt: skip


def outline_folder(settings: Settings, scratch: str) -> Path:
    """Returns the model's folder if it is here, and otherwise a folder in `scratch` with only those files.

    For a model in GGUF, it returns the file's path, which may not exist.
    """
    if folder := folder_at_hand(settings):
        return folder
    manifest, folder = (
        ask_hub(settings, split_quantization(str(settings.hf_model_id))[0]),
        Path(tempfile.mkdtemp(dir=scratch)),
    )
    if (first := min(manifest.files)).lower().endswith(".gguf"):
        return folder / first
    for name in manifest.files:
        if PurePosixPath(name).name in _TELLING_FILES or name in candidates(settings):
            one_file(settings, manifest.model_id, manifest.commit, str(folder), name)
        elif name.startswith("adapter_model.") and "/" not in name:  # Its name alone marks an adapter.
            (folder / name).touch()
    return folder
