"""EuroBERT is Llama with attention both ways."""

from tiffin.engines.architectures import llama
from tiffin.engines.architectures.spec import (
    Config,
    Dense,
    Head,
    Spec,
    TaskHeads,
)

MODEL_TYPES = ("eurobert",)


def encoder(config: Config) -> Spec:
    return llama.decoder({**config, "is_causal": False})


def heads(config: Config) -> TaskHeads:
    pooling = config.get("classifier_pooling", "late")
    classifier = Head("first" if pooling == "bos" else "mean", (Dense("dense"), "gelu", Dense("classifier")))
    if pooling == "late":
        classifier = Head("mean", token_steps=classifier.steps)
    return TaskHeads(classifier, (Dense("lm_head"),))
