"""Qwen2 is Llama with a sliding window in some layers. Qwen3 adds norms of each head's queries and keys."""

from tiffin.engines.architectures import llama
from tiffin.engines.architectures.spec import Config, Spec

MODEL_TYPES = ("qwen2", "qwen3")


def decoder(config: Config) -> Spec:
    window = config.get("sliding_window", 4096) if config.get("use_sliding_window") else None
    slides = [kind == "sliding_attention" for kind in config.get("layer_types") or ()]
    slides = slides or [at >= config.get("max_window_layers", 28) for at in range(config["num_hidden_layers"])]
    return llama.decoder(config, [window if each else None for each in slides], config["model_type"] == "qwen3")
