"""Completes an encoder's description with the pooling and head that its library has put after it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, cast, get_args

from tiffin.engines.architectures.families import describe_encoder
from tiffin.engines.architectures.spec import Dense, Head, HeadFunction, HeadStep, Pooling, Spec, Unsupported
from tiffin.engines.model import ModelSource, Recipe
from tiffin.engines.tensors import ModelTensors
from tiffin.hub.files import read_json

_OLD_POOLINGS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens", "max": "pooling_mode_max_tokens"}
_POOLINGS: dict[str, Pooling] = {"cls": "first", "mean": "mean", "max": "max"}
_CLASSES = {"SentenceTransformer": "AutoModel", "CrossEncoder": "AutoModelForSequenceClassification"}


def describe_saved(source: ModelSource, recipe: Recipe) -> Spec | None:
    """Describes an encoder from config.json, to rule it out early. Returns None if the file leaves out too much."""
    with suppress(KeyError):
        return describe_encoder(read_json(source.folder_with("config.json") / "config.json", {}), _class_name(recipe))
    return None


def describe_loaded(model: Any, recipe: Recipe) -> Spec:
    """Describes a loaded encoder. The caller must check its answers, as it may have options that we do not read."""
    spec = describe_encoder(ModelTensors(model).transformer.config.to_dict(), _class_name(recipe))
    if recipe.class_name == "SentenceTransformer":
        return replace(spec, head=_sentence_head(model))
    if recipe.class_name == "CrossEncoder":
        return replace(spec, head=replace(spec.head, scores=_function(model.activation_fn)))
    return spec


def _class_name(recipe: Recipe) -> str:
    return _CLASSES.get(recipe.class_name, recipe.class_name)


def _sentence_head(model: Any) -> Head:
    _, (_, pooling), *others = model.named_children()
    config = pooling.get_config_dict()
    modes = config.get("pooling_mode") or [mode for mode, key in _OLD_POOLINGS.items() if config.get(key)]
    mode = modes if isinstance(modes, str) else "+".join(modes)
    if mode not in _POOLINGS:
        raise Unsupported(f"there is no description of this model's pooling, {mode}")
    steps: list[HeadStep] = []
    for name, module in others:
        dense = type(module).__name__ == "Dense"
        steps += [Dense(f"{name}.linear"), _function(module.activation_function)] if dense else [_function(module)]
    return Head(_POOLINGS[mode], tuple(steps))


def _function(module: Any) -> HeadFunction:
    name = type(module).__name__
    if name.lower() not in get_args(HeadFunction):
        raise Unsupported(f"there is no description of this model's {name} module")
    return cast(HeadFunction, name.lower())
