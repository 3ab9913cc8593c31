"""Finds the description of a model.

A family is a module of this package. It lists its `MODEL_TYPES`, and has one of the functions `decoder`, `encoder`
and `seq2seq`. A family of encoders also has a `CLASSIFIER`, the steps from the first token's state to the labels.
"""

import functools
import importlib
import pkgutil
from dataclasses import replace
from types import ModuleType
from typing import Literal

from tiffin.engines import architectures
from tiffin.engines.architectures.spec import Config, Dense, Head, Spec, Unsupported

Role = Literal["decoder", "encoder", "seq2seq"]

_PER_TOKEN_HEADS = {
    "AutoModel": (),
    "AutoModelForTokenClassification": (Dense("classifier"),),
    "AutoModelForQuestionAnswering": (Dense("qa_outputs"),),
}


@functools.cache
def families(role: Role) -> dict[str, ModuleType]:
    """Maps each model type to its module."""
    found = pkgutil.iter_modules(architectures.__path__, f"{architectures.__name__}.")
    modules = (importlib.import_module(each.name) for each in found)
    return {kind: module for module in modules if hasattr(module, role) for kind in module.MODEL_TYPES}


def describe_decoder(config: Config) -> Spec:
    return _family(config, "decoder").decoder(config)


def describe_seq2seq(config: Config) -> tuple[Spec, Spec]:
    """Returns the encoder and the decoder."""
    return _family(config, "seq2seq").seq2seq(config)


def describe_encoder(config: Config, class_name: str) -> Spec:
    """Describes an encoder with the head that transformers' class of that name has."""
    family = _family(config, "encoder")
    if config.get("is_decoder"):
        raise Unsupported(f"there is no description of {config['model_type']} models that are decoders")
    if class_name == "AutoModelForSequenceClassification":
        return replace(family.encoder(config), head=Head("first", family.CLASSIFIER))
    if class_name not in _PER_TOKEN_HEADS:
        raise Unsupported(f"there is no description of the head of {class_name}")
    return replace(family.encoder(config), head=Head("none", _PER_TOKEN_HEADS[class_name]))


def _family(config: Config, role: Role) -> ModuleType:
    kind = config.get("model_type") or "such"
    if kind not in families(role):
        raise Unsupported(f"there is no description of {kind} models for this task")
    return families(role)[kind]
