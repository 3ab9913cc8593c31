"""Loads the tokenizer or processor that prepares a model's inputs."""

import pkgutil
import re
from typing import Any

from tiffin.engines.model import ModelSource, from_pretrained_options
from tiffin.engines.tokenization.tokens import TOKENIZER_PATH

_CLASS_AND_FILES = {
    "tokenizer": ("AutoTokenizer", "tokenizer_config.json", "tokenizer.json"),
    "image_processor": ("AutoImageProcessor", "preprocessor_config.json", "processor_config.json"),
    "video_processor": ("AutoVideoProcessor", "video_preprocessor_config.json", "processor_config.json"),
    "feature_extractor": ("AutoFeatureExtractor", "preprocessor_config.json", "processor_config.json"),
    "processor": ("AutoProcessor", "preprocessor_config.json", "processor_config.json"),
}


def load_part(source: ModelSource, name: str, known_class: str | None = None) -> Any:
    """The Auto classes import torch. A `known_class`, which `class_path` gave at an earlier start, may not."""
    import transformers

    if source.settings.log_level != "DEBUG":
        transformers.logging.set_verbosity_error()
    class_name, *files = _CLASS_AND_FILES[name]
    part_class = pkgutil.resolve_name(known_class) if known_class else getattr(transformers, class_name)
    return part_class.from_pretrained(source.folder_with(*files), **from_pretrained_options(source))


def class_path(tokenizer: Any) -> str | None:
    """Names the class of a tokenizer, unless that is a repository's own code."""
    path = f"{type(tokenizer).__module__}:{type(tokenizer).__name__}"
    return path if re.match(TOKENIZER_PATH, path) else None
