"""Tells whether a job is resumed with the model that began it. Checkpoints store it, so its recipe must not change."""

import hashlib
from pathlib import Path
from typing import Any, NamedTuple

from tiffin.config.settings import Settings
from tiffin.hub.files import list_folder, model_files, needed_files, with_shards
from tiffin.hub.sentence_types import is_image_text_model, module_classes
from tiffin.jobs.disk import file_digest

_SHAPING = (
    "hf_default_pipeline_name", "ignore_custom_handler", "api_inference_compat", "default_content_type",
    "default_accept", "default_top_k", "default_aggregation_strategy", "default_num_inference_steps",
    "default_guidance_scale",
)  # fmt: skip


class Fingerprint(NamedTuple):
    digest: str
    # An older checkpoint may hold this digest instead. It leaves out an adapter's base model and oddly named shards, or
    # every file of a model that has baked exports.
    former: str = ""
    # These two say that rows stored by an earlier release may be other vectors than today's.
    has_new_vectors: bool = False  # The digest covers this.
    has_new_length: bool = False  # This concerns only /v1/embeddings, which now scales vectors to unit length.


def fingerprint(description: dict[str, Any], settings: Settings) -> Fingerprint:
    """Returns a digest that is equal for models that give the same answers, wherever they are stored."""
    folder = Path(description["model_dir"])
    chosen = [(name, getattr(settings, name)) for name in _SHAPING]
    if (precision := description.get("precision")) in ("int8", "int4"):
        chosen.append(("precision", precision))
    chosen += [("auto_truncate", True)] * settings.tiffin_auto_truncate
    embeds = description["task"] == "sentence-embeddings"
    modules = module_classes(folder) if embeds else []
    has_new_vectors = embeds and (is_image_text_model(folder) or bool({"Router", "Asym"} & {*modules}))
    chosen += [("vectors", 2)] * has_new_vectors
    digest = hashlib.sha256(repr((description["task"], chosen)).encode())
    former = digest.hexdigest() if (folder / ".tiffin").is_dir() else ""
    listed = list_folder(folder)
    needed = needed_files(listed, "pytorch")
    _add_files(digest, folder, names := _hashed_files(listed, needed))
    # These come last, so that a model without them keeps the digest that checkpoints hold.
    shards = sorted({*with_shards(needed, listed, folder.joinpath)} - {*needed, *names})
    base = description.get("base_dir")
    program = None if settings.ignore_custom_handler else settings.sagemaker_program
    if program in ("inference", "inference.py"):  # These hooks run unless others are named.
        program = None
    if base or program or (shards and not _is_snapshot(folder)):
        # A checkpoint that names no program was answered without this one.
        former = "" if program else former or digest.hexdigest()
        digest.update(repr(program).encode())
        _add_files(digest, folder, shards)
        if base:
            _add_files(digest, Path(base), model_files(Path(base)))
    return Fingerprint(digest.hexdigest(), former, has_new_vectors, embeds and modules[-1:] != ["Normalize"])


def _is_snapshot(folder: Path) -> bool:
    """Returns whether the folder is in the Hub's cache, where its name is its commit."""
    return folder.parent.name == "snapshots"


def _add_files(digest: Any, folder: Path, names: list[str]) -> None:
    if _is_snapshot(folder):
        digest.update(folder.name.encode())
        return
    for name in names:
        digest.update(name.encode() + bytes.fromhex(file_digest(folder / name)))


def _hashed_files(listed: list[str], needed: list[str]) -> list[str]:
    has_code = any(name.endswith(".py") for name in listed)  # Custom code may read any file.
    outputs = {name.partition(".tiffin/")[0] for name in listed if ".tiffin/" in name} - {""}  # Jobs wrote these.
    names = sorted(listed if has_code else needed)
    return [name for name in names if not name.startswith((".", *outputs)) and not name.endswith((".pyc", ".log"))]
