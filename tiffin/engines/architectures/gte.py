"""GTE has nomic-embed's layers, BERT's classifier and RoBERTa's head for masked tokens."""

from dataclasses import replace

from tiffin.engines.architectures import bert, nomic, roberta
from tiffin.engines.architectures.spec import (
    Config,
    TaskHeads,
)

MODEL_TYPES = ("gte",)
encoder = nomic.encoder


def heads(config: Config) -> TaskHeads:
    return replace(roberta.heads(config), classifier=bert.POOLER)
