"""A note of what a download set out to fetch, written before its first byte.

It tells an interrupted download from a model, and one model's folder from another's.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Self

from tiffin.errors import StartupError
from tiffin.hub.files import read_json

FORMAT_VERSION = 1
FOLDER_RECEIPT = ".tiffin-download.json"


def cache_receipt(repo: Path, commit: str) -> Path:
    return repo / f".tiffin-{commit}.json"


@dataclass(frozen=True)
class Receipt:
    model_id: str
    revision: str
    commit: str
    files: dict[str, int]  # their sizes in bytes

    @classmethod
    def read(cls, path: Path) -> Self | None:
        stored = read_json(path, {})
        if not stored:
            return None
        if stored.pop("version", None) != FORMAT_VERSION:
            raise StartupError(f"{path} was written by a newer Tiffin")
        return cls(**stored)

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".draft")
        draft.write_text(json.dumps({"version": FORMAT_VERSION, **asdict(self)}))
        draft.replace(path)

    def missing(self, folder: Path) -> list[str]:
        # huggingface_hub gives a file its name only once it is whole.
        return [name for name in self.files if not (folder / name).is_file()]
