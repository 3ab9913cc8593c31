"""Names the models that we cannot serve for a task, which would otherwise fail obscurely or answer wrongly."""

from pathlib import Path

from tiffin.errors import StartupError, quoted
from tiffin.hub.files import read_json
from tiffin.hub.sentence_types import TASK_BY_TYPE, sentence_type

_SERVED_TYPES = ("SentenceTransformer", "CrossEncoder", *TASK_BY_TYPE)
# A sparse model's network is a masked language model, so fill-mask has its right answers.
_OTHER_TASKS = {"SparseEncoder": ("fill-mask",), "MultiVectorEncoder": ("sentence-ranking", "text-ranking")}


def refuse_unserved(folder: Path, model_name: str, task: str | None) -> None:
    """Refuses a model of the wrong type, whose modules the library would drop, or fill up with random numbers."""
    kind = sentence_type(folder)
    named = f"{model_name} is a sentence-transformers model of the type {quoted(kind)}"
    if kind not in _SERVED_TYPES and task != "fill-mask":
        raise StartupError(
            f"{named}, whose vectors Tiffin cannot compute. "
            f"It serves the types {', '.join(_SERVED_TYPES)}; a handler.py can serve others"
        )
    if own := TASK_BY_TYPE.get(kind):
        if task not in (None, own, *_OTHER_TASKS[kind]):
            raise StartupError(f"{named}, so it cannot run {task}; leave the task unset, or set HF_TASK={own}")
    elif task in TASK_BY_TYPE.values() and not (task == "sparse-embeddings" and _is_plain_masked_lm(folder)):
        raise StartupError(f"{model_name} has no trained layers for {task}; check HF_TASK")


def _is_plain_masked_lm(folder: Path) -> bool:
    architectures = read_json(folder / "config.json", {}).get("architectures") or ()
    return any(name.endswith("ForMaskedLM") for name in architectures) and not (folder / "modules.json").is_file()
