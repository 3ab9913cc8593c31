"""Reads a description's tensors straight from a model's safetensors files, with no torch."""

from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401 - This import teaches numpy bfloat16.
from safetensors import safe_open

from tiffin.hub.files import model_files


class Place(NamedTuple):
    key: str  # This is the tensor's name in the files.
    transposed: bool


class CheckpointTensors(Mapping[str, Any]):
    """Each read opens its file anew, so that the pages of a tensor that has been packed do not stay in memory."""

    def __init__(self, folder: Path, places: Mapping[str, Place]) -> None:
        self._files = _files_by_key(folder)
        self._places = places

    def __getitem__(self, name: str) -> Any:
        return _read(self._files, self._places[name], "np")

    def __contains__(self, name: object) -> bool:
        return name in self._places

    def __iter__(self) -> Iterator[str]:
        return iter(self._places)

    def __len__(self) -> int:
        return len(self._places)

    def are_tied(self, first: str, second: str) -> bool:
        return self._places[first] == self._places[second]


def locate(folder: Path, names: Iterable[str], loaded: Mapping[str, Any]) -> dict[str, Place] | None:
    """Finds each of the library's tensors in the files, by name and then by value. None means that one is not there."""
    files, places = _files_by_key(folder), {}
    wanted = {name: loaded[name] for name in names if name in loaded}
    for name, tensor in wanted.items():
        tied = [other for other, each in wanted.items() if each is tensor]
        keys = [key for key in files for other in tied if f".{key}".endswith(f".{other}")]
        candidates = (Place(key, transposed) for key in keys for transposed in (False, True)[: tensor.ndim])
        equal = (each for each in candidates if _read(files, each, "pt").to(tensor.dtype).equal(tensor))
        if not (place := next(equal, None)):
            return None
        places[name] = place
    return places


def _files_by_key(folder: Path) -> dict[str, Path]:
    found: dict[str, Path] = {}
    for name in model_files(folder):
        if name.endswith(".safetensors") and "/" not in name:
            with safe_open(folder / name, "np") as file:
                found |= dict.fromkeys(file.keys(), folder / name)
    return found


def _read(files: Mapping[str, Path], place: Place, framework: str) -> Any:
    with safe_open(files[place.key], framework) as file:
        tensor = file.get_tensor(place.key)
    return tensor.swapaxes(0, 1) if place.transposed else tensor
