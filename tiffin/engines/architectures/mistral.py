"""Mistral is Llama with one sliding window in every layer."""

from tiffin.engines.architectures import llama
from tiffin.engines.architectures.spec import Config, Spec

MODEL_TYPES = ("mistral",)


def decoder(config: Config) -> Spec:
    return llama.decoder(config, [config.get("sliding_window", 4096)] * config["num_hidden_layers"])
