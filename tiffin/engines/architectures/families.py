"""Finds the description of a model.

A family is a module of this package. It lists its `MODEL_TYPES`, and has one of the functions `decoder`, `encoder`,
`seq2seq` and `tower`. A family of encoders also has `heads`. Every decoder can serve as an encoder too.
"""

import functools
import importlib
import pkgutil
from dataclasses import replace
from types import ModuleType
from typing import Literal

from tiffin.engines import architectures
from tiffin.engines.architectures.spec import Config, Dense, Head, Spec, TaskHeads, Unsupported

Role = Literal["decoder", "encoder", "seq2seq", "tower"]


@functools.cache
def families(role: Role) -> dict[str, ModuleType]:
    """Maps each model type to its module."""
    found = pkgutil.iter_modules(architectures.__path__, f"{architectures.__name__}.")
    modules = (importlib.import_module(each.name) for each in found)
    return {kind: module for module in modules if hasattr(module, role) for kind in module.MODEL_TYPES}


def describe_decoder(config: Config) -> Spec:
    if not (spec := _family(config, "decoder").decoder(config)).causal:
        raise Unsupported("the model attends both ways, so it cannot generate")
    return spec


def describe_seq2seq(config: Config) -> tuple[Spec, Spec]:
    """Returns the encoder and the decoder."""
    return _family(config, "seq2seq").seq2seq(config)


def describe_encoder(config: Config, class_name: str) -> Spec:
    """Describes an encoder with the head that transformers' class of that name has."""
    if config.get("model_type") in families("decoder"):
        family = _family(config, "decoder")
        spec = family.decoder(config)
    else:
        family = _family(config, "encoder")
        spec = family.encoder(config)
        if config.get("is_decoder"):
            raise Unsupported(f"there is no description of {config['model_type']} models that are decoders")
    own = getattr(family, "heads", decoder_heads)(config)
    heads = {
        "AutoModel": Head("none"),
        "AutoModelForSequenceClassification": own.classifier,
        "AutoModelForTokenClassification": Head("none", own.tagger),
        "AutoModelForQuestionAnswering": Head("none", own.answerer),
        "AutoModelForMaskedLM": own.masked_lm and Head("marked", token_steps=own.masked_lm),
    }
    if not (head := heads.get(class_name)):
        raise Unsupported(f"there is no description of the head of {class_name}")
    return replace(spec, head=head)


def decoder_heads(config: Config) -> TaskHeads:
    """Returns the heads that transformers gives most decoders."""
    return TaskHeads(Head("last", (Dense("score"),), skipped_id=config.get("pad_token_id")), tagger=(Dense("score"),))


def _family(config: Config, role: Role) -> ModuleType:
    kind = config.get("model_type") or "such"
    if kind not in families(role):
        raise Unsupported(f"there is no description of {kind} models for this task")
    return families(role)[kind]
