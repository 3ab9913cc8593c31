"""ELECTRA is BERT with another classifier."""

from tiffin.engines.architectures import bert
from tiffin.engines.architectures.spec import Config, Dense, Spec, Unsupported

MODEL_TYPES = ("electra",)
CLASSIFIER = (Dense("classifier.dense"), "gelu", Dense("classifier.out_proj"))


def encoder(config: Config) -> Spec:
    if config.get("embedding_size", 128) != config["hidden_size"]:
        raise Unsupported("the model's embeddings are narrower than its layers")
    return bert.encoder(config)
