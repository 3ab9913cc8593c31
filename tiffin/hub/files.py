"""Decides which of a repository's files a model needs."""

import json
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Iterable
from pathlib import Path, PurePosixPath
from typing import Any

from tiffin.errors import StartupError

NEURON_CONFIG = "neuron_config.json"  # This file marks a language model that is compiled for Inferentia.

_UNUSED_FOLDER = re.compile(
    r"\..*|__pycache__|(onnx|openvino|coreml|tflite|checkpoint).*|.*\.mlpackage|runs|logs|eval|original"
)
_UNUSED_SUFFIXES = {
    ".bin", ".ckpt", ".gguf", ".gz", ".h5", ".mlmodel", ".msgpack", ".onnx", ".onnx_data", ".ot", ".pb",
    ".pt", ".pth", ".safetensors", ".tflite", ".zip",  # The weights that we want are picked separately.
    ".arrow", ".csv", ".gif", ".ipynb", ".jpeg", ".jpg", ".jsonl", ".log", ".mp4", ".parquet", ".pdf", ".png",
}  # fmt: skip
_SHARD = r"(-\d+-of-\d+)?"
_SAFETENSORS = re.compile(rf"(adapter_|diffusion_pytorch_)?model{_SHARD}\.safetensors(\.index\.json)?")
_PICKLED = re.compile(rf"(pytorch|adapter|diffusion_pytorch)_model{_SHARD}\.bin(\.index\.json)?")
# Some diffusers repositories have only half-precision weights.
_HALF = re.compile(rf"(diffusion_pytorch_)?model(\.fp16{_SHARD}\.safetensors|\.safetensors\.index\.fp16\.json)")
_LINKED_GGUF = re.compile(r"weights-\d+\.gguf")  # A folder that we make for a GGUF file has these links.
_INDEX = re.compile(r".*\.(safetensors|bin|h5|msgpack)\.index(\.\w+)?\.json")


def needed_files(names: Iterable[str], framework: str) -> list[str]:
    """Returns the configuration, tokenizer and code files, and one copy of the weights in each folder."""
    names = list(names)
    if NEURON_CONFIG in names:  # The compiled program is a .pt file, and its weights lie in checkpoint/.
        return sorted(name for name in names if not name.startswith("."))
    formats = {"pt": (_PICKLED, _SAFETENSORS), "safetensors": (_SAFETENSORS,)}.get(framework, (_SAFETENSORS, _PICKLED))
    folders: dict[PurePosixPath, list[PurePosixPath]] = defaultdict(list)
    for path in map(PurePosixPath, names):
        if not path.name.startswith(".") and not any(map(_UNUSED_FOLDER.fullmatch, path.parent.parts)):
            folders[path.parent].append(path)

    needed = []
    for paths in folders.values():
        needed += [p for p in paths if p.suffix not in _UNUSED_SUFFIXES and not _INDEX.fullmatch(p.name)]
        # A CTC model decodes with the language model in this folder.
        needed += [p for p in paths if p.parent.name == "language_model" and p.suffix == ".bin"]
        for weights in (*formats, _HALF, _LINKED_GGUF):
            if found := [p for p in paths if weights.fullmatch(p.name)]:
                needed += found
                break
    return sorted(map(str, needed))


def with_shards(needed: list[str], names: Collection[str], find: Callable[[str], Path]) -> list[str]:
    """Adds the files that the indexes name, since shards may be called anything. `find` gives an index's path."""
    shards = {
        str(PurePosixPath(index).parent / shard)
        for index in filter(_INDEX.fullmatch, needed)
        for shard in read_json(find(index), {}).get("weight_map", {}).values()
    }
    return sorted({*needed, *shards.intersection(names)})


def model_files(folder: Path, framework: str = "pytorch") -> list[str]:
    """Returns the needed files of a local folder."""
    names = list_folder(folder)
    return with_shards(needed_files(names, framework), names, folder.joinpath)


def has_weights(names: Iterable[str]) -> bool:
    return any(name.endswith((".safetensors", ".bin", ".neuron", NEURON_CONFIG)) for name in names)


def is_empty(folder: Path) -> bool:
    # A fresh volume holds lost+found or dot files.
    return not any(not path.name.startswith(".") and path.name != "lost+found" for path in folder.glob("*"))


def list_folder(folder: Path) -> list[str]:
    return [path.relative_to(folder).as_posix() for path in folder.rglob("*") if path.is_file()]


def read_json(path: Path, default: Any) -> Any:
    """Returns the file's value, which must be of the default's type, or the default if there is no such file."""
    if not path.is_file():
        return default
    try:
        value = json.loads(path.read_bytes())
    except ValueError as error:
        raise StartupError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(value, type(default)):
        raise StartupError(f"{path} does not hold a JSON {'list' if default == [] else 'object'}")
    return value


def has_remote_modules(folder: Path) -> bool:
    """Returns whether sentence-transformers would import code that is not its own."""
    modules = read_json(folder / "modules.json", [])
    # The library reads PyLate's dense layer as its own.
    kinds = {module["type"] for module in modules} - {"pylate.models.Dense.Dense"}
    return any(not kind.startswith("sentence_transformers.") for kind in kinds)


def has_remote_code(folder: Path) -> bool:
    configs = ("config.json", "tokenizer_config.json")
    return has_remote_modules(folder) or any("auto_map" in read_json(folder / name, {}) for name in configs)
