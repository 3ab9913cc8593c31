"""Infers a model's task from its files alone, so that it is the same online, offline and from a folder."""

import re
from pathlib import Path

import yaml

from tiffin.errors import StartupError
from tiffin.hub.files import read_json

_TASK_BY_CLASS_ENDING = {
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "ForMaskedLM": "fill-mask",
    "ForCausalLM": "text-generation",
    "LMHeadModel": "text-generation",
    "ForConditionalGeneration": "text2text-generation",
    "MTModel": "text2text-generation",
    "EncoderDecoderModel": "text2text-generation",
    "ForImageClassification": "image-classification",
    "ForObjectDetection": "object-detection",
    "ForAudioClassification": "audio-classification",
    "ForCTC": "automatic-speech-recognition",
    "Model": "feature-extraction",
}
_CROSS_ENCODER_KEYS = {"sentence_transformers", "sbert_ce_default_activation_function"}


def infer_task(folder: Path, name: str) -> str:
    config = read_json(folder / "config.json", {})
    architecture = (config.get("architectures") or [""])[0]
    by_class = next((task for end, task in _TASK_BY_CLASS_ENDING.items() if architecture.endswith(end)), None)
    by_card = _card_task(folder)
    sentence_model = read_json(folder / "config_sentence_transformers.json", {}).get("model_type")

    # Many rerankers' cards say text-classification, and only the name tells them from a regression model.
    one_score = len(config.get("id2label") or ()) == 1
    reranker = _CROSS_ENCODER_KEYS & config.keys() or (one_score and "rerank" in name.lower())
    if sentence_model == "CrossEncoder" or (reranker and one_score):
        return "sentence-ranking"
    if by_card == "sentence-similarity":
        return "sentence-embeddings"
    if (folder / "modules.json").is_file() and by_card in (None, "feature-extraction"):
        return "sentence-embeddings"
    if task := by_card or by_class:
        return task
    raise StartupError(f"cannot tell the task of {name} from the files in {folder}; set HF_TASK")


def _card_task(folder: Path) -> str | None:
    try:
        card = (folder / "README.md").read_text(encoding="utf-8-sig")
        # The one line, not the whole header: benchmark results can make that thousands of lines long.
        line = re.search(r"^pipeline_tag:.*$", card.split("\n---", 1)[0], re.MULTILINE)
        tag = yaml.safe_load(line[0])["pipeline_tag"] if line else None
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        return None
    return tag if isinstance(tag, str) else None
