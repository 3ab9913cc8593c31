"""Makes an ordinary model's folder for a GGUF file, once. The weights stay where they are, behind a link."""

import json
import logging
import tempfile
from pathlib import Path
from typing import Any

from tiffin.config.settings import Settings
from tiffin.engines.exports.cache import content_key, release
from tiffin.errors import StartupError, one_line
from tiffin.hub.gguf import GGUF_INDEX, shards_of
from tiffin.system.folders import build_once
from tiffin.system.progress import logged_wait

logger = logging.getLogger(__name__)

_ROPE_FACTORS = "rope_freqs.weight"


def folder_for(file: Path, settings: Settings) -> Path:
    if settings.hf_task not in (None, "text-generation", "conversational"):
        raise StartupError(f"a GGUF file is served only for text-generation, and HF_TASK is {settings.hf_task}")
    shards = [file.with_name(name) for name in shards_of(file.name)]
    if missing := [each.name for each in shards if not each.is_file()]:
        raise StartupError(f"{file} is split into parts, and {missing[0]} is missing")
    here = Path(__file__).parent
    stamps = [(each.resolve(), each.stat().st_size, each.stat().st_mtime_ns) for each in shards]
    key = content_key((stamps, release("transformers")), {here: sorted(path.name for path in here.glob("*.py"))})
    folder = settings.cache_dir / "gguf" / key
    try:
        build_once(folder, lambda: _fill(folder, shards))
    except OSError as error:
        logger.warning("Cannot keep the model's tokenizer (%s); set TIFFIN_CACHE_DIR to start faster", error)
        _fill(folder := Path(tempfile.mkdtemp(prefix="tiffin-")), shards)
    return folder


def _fill(folder: Path, shards: list[Path]) -> None:
    from tiffin.engines.gguf.config import generation_config, model_config
    from tiffin.engines.gguf.tokenizer import read_tokenizer

    try:
        with logged_wait(f"Reading {shards[0].name}"):
            readers = list(map(_read, shards))
            metadata = {name: field.contents() for name, field in readers[0].fields.items()}
            tensors = {each.name: (number, each) for number, reader in enumerate(readers) for each in reader.tensors}
            factors = tensors.pop(_ROPE_FACTORS)[1].data if _ROPE_FACTORS in tensors else None
            config = model_config(metadata, tensors, factors)
            (folder / "config.json").write_text(json.dumps(config))
            (folder / "generation_config.json").write_text(json.dumps(generation_config(metadata)))
            (folder / GGUF_INDEX).write_text(json.dumps(_index(folder, metadata["general.architecture"], tensors)))
            read_tokenizer(shards[0], metadata).save_pretrained(folder)
    except KeyError as error:
        raise StartupError(f"{shards[0]} cannot be served: it lacks {error.args[0]}") from None
    except StartupError as error:
        raise StartupError(f"{shards[0]} cannot be served: {error}") from None
    for number, shard in enumerate(shards):
        (folder / _link_name(number)).symlink_to(shard.resolve())


def _link_name(number: int) -> str:
    return f"weights-{number}.gguf"


def _read(path: Path) -> Any:
    from gguf import GGUFReader

    with path.open("rb") as file:
        if file.read(4) != b"GGUF":
            raise StartupError(f"{path.name} is not a GGUF file; if it came from Git, run `git lfs pull`")
    try:
        reader = GGUFReader(path)
    except (ValueError, IndexError) as error:
        if "GGMLQuantizationType" in str(error) or "version" in str(error):
            raise StartupError(f"the gguf package cannot read it ({one_line(error, 200)})") from None
        raise StartupError(f"{path.name} is cut short or damaged; download it again") from None
    if reader.byte_order != "I":
        raise StartupError("it was written for a big-endian machine")
    return reader


def _index(folder: Path, family: str, tensors: dict[str, tuple[int, Any]]) -> dict[str, Any]:
    """Finds each of the library's parameters in the files. A tensor that is left over would change the answers."""
    from gguf import MODEL_ARCH_NAMES, get_tensor_name_map

    from tiffin.engines.gguf.library import empty_model

    model, left = empty_model(folder), dict(tensors)
    kind = next(kind for kind, name in MODEL_ARCH_NAMES.items() if name == family)
    names, index = get_tensor_name_map(kind, model.config.num_hidden_layers), {}
    for name, parameter in model.named_parameters():
        number, tensor = left.pop(names.get_name(name, (".weight", ".bias")) or name)
        if (shape := tensor.shape.tolist()[::-1]) != list(parameter.shape):
            raise StartupError(
                f"its {tensor.name} has the shape {shape}, and its metadata says {list(parameter.shape)}"
            )
        index[name.removeprefix("model.")] = {
            "file": _link_name(number),
            "offset": int(tensor.data_offset),
            "size": int(tensor.n_bytes),
            "kind": tensor.tensor_type.name,
            "shape": shape,
            # llama.cpp's converter interleaves the halves of Llama's rotated heads, and adds 1 to Gemma's norms.
            "head_size": model.config.head_dim * (family == "llama" and name.split(".")[-2] in ("q_proj", "k_proj")),
            "added": int(family == "gemma3" and name.endswith("norm.weight")),
        }
    if left:
        raise StartupError(f"it has a tensor that Tiffin would leave out ({min(left)})")
    index.setdefault("lm_head.weight", index["embed_tokens.weight"])
    return index
