"""Loads the tokenizer or processor that prepares a model's inputs."""

from typing import Any

from tiffin.engines.model import ModelSource, from_pretrained_options

_CLASS_AND_FILES = {
    "tokenizer": ("AutoTokenizer", "tokenizer_config.json", "tokenizer.json"),
    "image_processor": ("AutoImageProcessor", "preprocessor_config.json", "processor_config.json"),
    "video_processor": ("AutoVideoProcessor", "video_preprocessor_config.json", "processor_config.json"),
    "feature_extractor": ("AutoFeatureExtractor", "preprocessor_config.json", "processor_config.json"),
    "processor": ("AutoProcessor", "preprocessor_config.json", "processor_config.json"),
}


def load_part(source: ModelSource, name: str) -> Any:
    import transformers

    if source.settings.log_level != "DEBUG":
        transformers.logging.set_verbosity_error()
    class_name, *files = _CLASS_AND_FILES[name]
    part_class = getattr(transformers, class_name)
    return part_class.from_pretrained(source.folder_with(*files), **from_pretrained_options(source))
