"""Completes an encoder's description with the pooling and head that its library has put after it."""

from contextlib import suppress
from dataclasses import replace
from typing import Any, cast, get_args

from tiffin.engines.architectures.families import describe_encoder
from tiffin.engines.architectures.spec import Dense, Head, HeadFunction, HeadStep, Norm, Pooling, Spec, Unsupported
from tiffin.engines.model import ModelSource, Recipe
from tiffin.engines.tensors import ModelTensors
from tiffin.hub.files import read_json

_POOLINGS: dict[str, Pooling] = {"cls": "first", "mean": "mean", "max": "max", "lasttoken": "last"}
_OLD_POOLINGS = {"cls_token": "cls", "mean_tokens": "mean", "max_tokens": "max"}
_OWN_HEADS = ("SequenceClassification", "MaskedLM")
_WITHOUT_STEPS = ("Dropout", "MultiVectorMask")  # The tokenizer applies the mask's skip list.


def describe_saved(source: ModelSource, recipe: Recipe) -> Spec | None:
    """Describes an encoder from config.json, to rule it out early. Returns None if the file leaves out too much."""
    config = read_json(source.folder_with("config.json") / "config.json", {})
    if recipe.library == "sentence_transformers" and "model_type" not in config:  # Its modules have folders.
        return None
    with suppress(KeyError):
        return describe_encoder(config, recipe.class_name if recipe.library == "transformers" else "AutoModel")
    return None


def describe_loaded(model: Any, recipe: Recipe) -> Spec:
    """Describes a loaded encoder. The caller must check its answers, as it may have options that we do not read."""
    transformer = ModelTensors(model).transformer
    config = transformer.config.to_dict()
    if recipe.library == "transformers":
        return describe_encoder(config, recipe.class_name)
    task = type(transformer).__name__.rpartition("For")[2]
    spec = describe_encoder(config, f"AutoModelFor{task}" if task in _OWN_HEADS else "AutoModel")
    head = replace(spec.head, pooling="none") if spec.head.pooling == "marked" else spec.head
    # Before version 5.4, a cross-encoder was a bare transformers model rather than a chain of modules.
    for name, module in list(model.named_children())[1:]:
        if name != "activation_fn":
            head = _followed_by(head, name, module)
    if recipe.class_name == "CrossEncoder":
        head = replace(head, scores=_function(model.activation_fn))
    return replace(spec, head=head)


def _followed_by(head: Head, name: str, module: Any) -> Head:
    """Adds one of sentence-transformers' modules to the head."""
    kind, so_far = type(module).__name__, (*head.token_steps, *head.steps)
    if kind == "Pooling":
        return Head(_pooling(module), token_steps=so_far)
    if kind == "SpladePooling":
        squashed: tuple[HeadStep, ...] = ("relu", "log1p")
        if module.activation_function == "log1p_relu":
            squashed += ("log1p",)
        if module.pooling_strategy == "max":  # These functions keep the order, so they can follow the maximum.
            return Head("max", squashed, token_steps=so_far)
        return Head("sum", token_steps=so_far + squashed)
    if kind == "LogitScore":
        if module.false_token_id is None:
            return Head("last", (Dense("lm_head", rows=(module.true_token_id,)),))
        return Head("last", (Dense("lm_head", rows=(module.true_token_id, module.false_token_id)), "difference"))
    return replace(head, steps=head.steps + _steps(name, module))


def _pooling(module: Any) -> Pooling:
    config = module.get_config_dict()
    flags = (key.removeprefix("pooling_mode_") for key, on in config.items() if key.startswith("pooling_mode_") and on)
    modes = config.get("pooling_mode") or [_OLD_POOLINGS.get(flag, flag) for flag in flags]
    mode = modes if isinstance(modes, str) else "+".join(modes)
    if mode not in _POOLINGS:
        raise Unsupported(f"there is no description of this model's pooling, {mode}")
    return _POOLINGS[mode]


def _steps(name: str, module: Any) -> tuple[HeadStep, ...]:
    kind = type(module).__name__
    if kind == "Dense":
        if getattr(module, "use_residual", False):
            raise Unsupported("there is no description of this model's Dense module, which has a residual")
        return Dense(f"{name}.linear"), _function(module.activation_function)
    if kind == "LayerNorm":
        return (Norm(f"{name}.norm", "layer", module.norm.eps),)
    return () if kind in _WITHOUT_STEPS else (_function(module),)


def _function(module: Any) -> HeadFunction:
    name = type(module).__name__
    if name.lower() not in get_args(HeadFunction):
        raise Unsupported(f"there is no description of this model's {name} module")
    return cast(HeadFunction, name.lower())
