"""jina-embeddings-v3 has nomic-embed's layers without the gate, and RoBERTa's heads."""

from tiffin.engines.architectures import nomic, roberta
from tiffin.engines.architectures.spec import (
    Config,
    Spec,
)

MODEL_TYPES = ("jina_embeddings_v3",)
heads = roberta.heads


def encoder(config: Config) -> Spec:
    return nomic.encoder(config, gated=False)
