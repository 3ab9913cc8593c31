"""Names the kinds of model that we cannot serve, which would otherwise fail obscurely or answer wrongly."""

from collections.abc import Collection
from pathlib import Path

from tiffin.errors import StartupError, quoted
from tiffin.hub.files import has_weights, list_folder, read_json

_SERVED_TYPES = ("SentenceTransformer", "CrossEncoder")
# Older folders state no type, and show it only in the packages of their modules.
_TYPE_BY_PACKAGE = {
    "sparse_encoder": "SparseEncoder",
    "multi_vector_encoder": "MultiVectorEncoder",
    "pylate": "ColBERT",
}


def refuse_unserved(folder: Path, model_name: str, task: str | None) -> None:
    refuse_gguf(list_folder(folder), model_name)
    # sentence-transformers would drop such a model's modules, and pool its hidden states instead.
    # A sparse model's network is a masked language model, so that task has its right answers.
    if task != "fill-mask" and (kind := _sentence_type(folder)) not in _SERVED_TYPES:
        raise StartupError(
            f"{model_name} is a sentence-transformers model of the type {quoted(kind)}, whose vectors Tiffin cannot "
            f"compute. It serves the types {' and '.join(_SERVED_TYPES)}; a handler.py can serve others"
        )


def refuse_gguf(names: Collection[str], model_name: str) -> None:
    if not has_weights(names) and any(name.lower().endswith(".gguf") for name in names):
        raise StartupError(
            f"{model_name} has its weights only as GGUF, which Tiffin does not read; "
            "serve the model that it was converted from, with safetensors or PyTorch weights"
        )


def _sentence_type(folder: Path) -> str:
    stated = read_json(folder / "config_sentence_transformers.json", {}).get("model_type")
    if stated and stated not in _SERVED_TYPES:
        return str(stated)
    if "HF_ColBERT" in (read_json(folder / "config.json", {}).get("architectures") or ()):
        return "ColBERT"
    packages = (part for module in read_json(folder / "modules.json", []) for part in module["type"].split("."))
    return next((_TYPE_BY_PACKAGE[part] for part in packages if part in _TYPE_BY_PACKAGE), _SERVED_TYPES[0])
