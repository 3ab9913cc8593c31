"""ELECTRA is BERT with other heads."""

from tiffin.engines.architectures import bert
from tiffin.engines.architectures.spec import Config, Dense, Head, Norm, Spec, TaskHeads, Unsupported

MODEL_TYPES = ("electra",)


def encoder(config: Config) -> Spec:
    if config.get("embedding_size", 128) != config["hidden_size"]:
        raise Unsupported("the model's embeddings are narrower than its layers")
    return bert.encoder(config)


def heads(config: Config) -> TaskHeads:
    classifier = Head("first", (Dense("classifier.dense"), "gelu", Dense("classifier.out_proj")))
    norm = Norm("generator_predictions.LayerNorm", "layer", config.get("layer_norm_eps", 1e-12))
    return TaskHeads(classifier, (Dense("generator_predictions.dense"), "gelu", norm, Dense("generator_lm_head")))
