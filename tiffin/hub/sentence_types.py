"""Tells from a model's files which kind of vectors it makes."""

from pathlib import Path

from tiffin.hub.files import read_json

TASK_BY_TYPE = {"SparseEncoder": "sparse-embeddings", "MultiVectorEncoder": "multi-vector-embeddings"}

# Older folders state no type, and show it only in the packages of their modules.
_TYPE_BY_PACKAGE = {
    "sparse_encoder": "SparseEncoder",
    "multi_vector_encoder": "MultiVectorEncoder",
    "pylate": "MultiVectorEncoder",
}
_IMAGE_TEXT_TYPES = ("clip", "siglip", "siglip2")


def sentence_type(folder: Path) -> str:
    """Names sentence-transformers' class for the folder. A plain model counts as a SentenceTransformer."""
    stated = read_json(folder / "config_sentence_transformers.json", {}).get("model_type")
    if stated == "ColBERT" or "HF_ColBERT" in (read_json(folder / "config.json", {}).get("architectures") or ()):
        return "MultiVectorEncoder"
    if stated and stated != "SentenceTransformer":
        return str(stated)
    packages = (part for module in read_json(folder / "modules.json", []) for part in module["type"].split("."))
    return next((_TYPE_BY_PACKAGE[part] for part in packages if part in _TYPE_BY_PACKAGE), "SentenceTransformer")


def is_image_text_model(folder: Path) -> bool:
    modules = read_json(folder / "modules.json", [])
    first = folder / modules[0].get("path", "") if modules else folder
    return read_json(first / "config.json", {}).get("model_type") in _IMAGE_TEXT_TYPES


def module_classes(folder: Path) -> list[str]:
    return [module["type"].rpartition(".")[2] for module in read_json(folder / "modules.json", [])]
