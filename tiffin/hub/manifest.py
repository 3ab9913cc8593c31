"""The manifest of a download, which lists the files to fetch and is written before the first byte of them.

It tells an interrupted download from a model, and one model's folder from another's.
"""

import json
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Self

from tiffin.errors import StartupError
from tiffin.hub.files import read_json

FORMAT_VERSION = 1
FOLDER_MANIFEST = ".tiffin-download.json"
_LEFT_OUT = ".left-out.json"


def cache_manifest(repo: Path, commit: str) -> Path:
    return repo / f".tiffin-{commit}.json"


@dataclass(frozen=True)
class Manifest:
    model_id: str
    revision: str
    commit: str
    files: dict[str, int]  # This maps each file's name to its size in bytes.
    # These are the repository's other files, or None if unknown. They are stored apart, to keep the manifest's format.
    left_out: dict[str, int] | None = None

    @classmethod
    def read(cls, path: Path) -> Self | None:
        stored = read_json(path, {})
        if not stored:
            return None
        if stored.pop("version", None) != FORMAT_VERSION:
            raise StartupError(f"{path} was written by a newer Tiffin")
        others = path.with_suffix(_LEFT_OUT)
        return cls(**stored, left_out=read_json(others, {}) if others.is_file() else None)

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        stored = {"version": FORMAT_VERSION, **asdict(self)}
        left_out = stored.pop("left_out")
        _replace(path, stored)
        if left_out is not None:
            _replace(path.with_suffix(_LEFT_OUT), left_out)

    def whole(self) -> Self:
        return replace(self, files=self.files | (self.left_out or {}), left_out={})

    def missing(self, folder: Path) -> list[str]:
        # huggingface_hub gives a file its name only once it is whole.
        return [name for name in self.files if not (folder / name).is_file()]


def _replace(path: Path, value: object) -> None:
    draft = path.with_suffix(".draft")
    draft.write_text(json.dumps(value))
    draft.replace(path)
