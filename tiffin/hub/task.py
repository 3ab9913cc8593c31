"""Infers a model's task from its files alone, so that it is the same online, offline and from a folder."""

import re
from pathlib import Path

import yaml

from tiffin.errors import StartupError
from tiffin.hub.files import read_json
from tiffin.hub.sentence_types import TASK_BY_TYPE, sentence_type

# The first pattern that matches decides.
_TASK_BY_CLASS = {
    r"TapasForQuestionAnswering": "table-question-answering",
    r"(Vilt|Blip).*ForQuestionAnswering": "visual-question-answering",
    r"LayoutLM.*ForQuestionAnswering": "document-question-answering",
    r"Owl.*ForObjectDetection|GroundingDino.*": "zero-shot-object-detection",
    r"(Wav2Vec2|Hubert|WavLM|UniSpeech|Data2VecAudio).*ForSequenceClassification": "audio-classification",
    r"(Whisper|Speech2Text|Moonshine)ForConditional.*|SpeechEncoderDecoderModel": "automatic-speech-recognition",
    r"Musicgen.*|VitsModel|BarkModel|.*ForTextToSpeech": "text-to-audio",
    r"VisionEncoderDecoderModel|GitForCausalLM|(Blip2?|Pix2Struct)ForConditionalGeneration": "image-to-text",
    r"(CLIP|Siglip2?|ChineseCLIP|Align)Model": "zero-shot-image-classification",
    r"ClapModel": "zero-shot-audio-classification",
    r".*ForSequenceClassification": "text-classification",
    r".*ForTokenClassification": "token-classification",
    r".*ForQuestionAnswering": "question-answering",
    r".*ForMaskedLM": "fill-mask",
    r".*(ForCausalLM|LMHeadModel)": "text-generation",
    r".*(ForConditionalGeneration|MTModel|EncoderDecoderModel)": "text2text-generation",
    r".*ForImageClassification(WithTeacher)?": "image-classification",
    r".*ForObjectDetection": "object-detection",
    r".*Segmentation": "image-segmentation",
    r".*ForDepthEstimation": "depth-estimation",
    r".*ForImageSuperResolution": "image-to-image",
    r".*ForVideoClassification": "video-classification",
    r".*ForAudioClassification": "audio-classification",
    r".*ForCTC": "automatic-speech-recognition",
    r".*Model": "feature-extraction",
}
_TASK_WITH_IMAGES = {"feature-extraction": "image-feature-extraction", "text2text-generation": "image-text-to-text"}
_TASK_BY_ADAPTER = {
    "SEQ_CLS": "text-classification",
    "TOKEN_CLS": "token-classification",
    "QUESTION_ANS": "question-answering",
    "CAUSAL_LM": "text-generation",
}
_CROSS_ENCODER_KEYS = {"sentence_transformers", "sbert_ce_default_activation_function"}


def infer_task(folder: Path, name: str, base: Path | None = None) -> str:
    """Returns the model's task. If the folder holds an adapter, `base` is the folder of its base model."""
    if (folder / "model_index.json").is_file():
        return "image-to-image" if _card_task(folder) == "image-to-image" else "text-to-image"
    if task := TASK_BY_TYPE.get(sentence_type(folder)):
        return task
    if base and not (folder / "modules.json").is_file():
        kind = read_json(folder / "adapter_config.json", {}).get("task_type")
        return _card_task(folder) or _TASK_BY_ADAPTER.get(kind) or infer_task(base, name)

    config = read_json(folder / "config.json", {})
    architecture = (config.get("architectures") or [""])[0]
    by_class = next((task for pattern, task in _TASK_BY_CLASS.items() if re.fullmatch(pattern, architecture)), None)
    if {"image_size", "vision_config", "num_channels"} & config.keys():
        by_class = _TASK_WITH_IMAGES.get(by_class or "", by_class)
    if "pretrained_cfg" in config:  # Only timm's models have this key.
        by_class = "image-classification" if config.get("num_classes") else "image-feature-extraction"
    by_card = _card_task(folder)
    sentence_model = read_json(folder / "config_sentence_transformers.json", {}).get("model_type")

    # Many rerankers' cards say text-classification, and only the name tells them from a regression model.
    one_score = len(config.get("id2label") or ()) == 1
    reranker = _CROSS_ENCODER_KEYS & config.keys() or (one_score and "rerank" in name.lower())
    if sentence_model == "CrossEncoder" or (reranker and one_score):
        return "sentence-ranking"
    if by_class == "text-generation" and "rerank" in name.lower() and _has_template_of_pairs(folder):
        return "sentence-ranking"
    compiled_as = config["neuron"].get("model_type") if isinstance(config.get("neuron"), dict) else None
    if by_card == "sentence-similarity" or str(compiled_as).endswith("transformer"):
        return "sentence-embeddings"
    if (folder / "modules.json").is_file() and by_card in (None, "feature-extraction"):
        return "sentence-embeddings"
    if task := by_card or by_class:
        return task
    raise StartupError(f"cannot tell the task of {name} from the files in {folder}; set HF_TASK")


def _has_template_of_pairs(folder: Path) -> bool:
    file = folder / "chat_template.jinja"
    stored = read_json(folder / "tokenizer_config.json", {}).get("chat_template")
    template = file.read_text(errors="replace") if file.is_file() else str(stored)
    return all(re.search(f"[\"']{role}[\"']", template) for role in ("query", "document"))


def _card_task(folder: Path) -> str | None:
    try:
        card = (folder / "README.md").read_bytes()  # Only the tag's line has to be UTF-8.
        # Only this line is parsed, because benchmark results can make the header thousands of lines long.
        line = re.search(rb"^pipeline_tag:.*$", card.split(b"\n---", 1)[0], re.MULTILINE)
        tag = yaml.safe_load(line[0])["pipeline_tag"] if line else None
    except (OSError, ValueError, TypeError, yaml.YAMLError):
        return None
    return tag if isinstance(tag, str) else None
