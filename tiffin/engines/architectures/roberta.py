"""RoBERTa is BERT with positions that count on from the padding token's id."""

from dataclasses import replace

from tiffin.engines.architectures import bert
from tiffin.engines.architectures.spec import Config, Dense, Spec

MODEL_TYPES = ("roberta", "xlm-roberta", "camembert")
CLASSIFIER = (Dense("classifier.dense"), "tanh", Dense("classifier.out_proj"))


def encoder(config: Config) -> Spec:
    spec = bert.encoder(config)
    return replace(spec, embeddings=replace(spec.embeddings, padding_id=config.get("pad_token_id", 1)))
