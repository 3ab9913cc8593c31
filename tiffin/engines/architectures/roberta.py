"""RoBERTa is BERT with positions that count on from the padding token's id."""

from dataclasses import replace

from tiffin.engines.architectures import bert
from tiffin.engines.architectures.spec import Config, Dense, Head, Norm, Spec, TaskHeads

MODEL_TYPES = ("roberta", "xlm-roberta", "camembert")


def encoder(config: Config) -> Spec:
    spec = bert.encoder(config)
    return replace(spec, embeddings=replace(spec.embeddings, padding_id=config.get("pad_token_id", 1)))


def heads(config: Config) -> TaskHeads:
    classifier = Head("first", (Dense("classifier.dense"), "tanh", Dense("classifier.out_proj")))
    norm = Norm("lm_head.layer_norm", "layer", config.get("layer_norm_eps", 1e-12))
    return TaskHeads(classifier, (Dense("lm_head.dense"), "gelu", norm, Dense("lm_head.decoder")))
