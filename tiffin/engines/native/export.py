"""Takes a text encoder's tensors out of its library, and says what surrounds its layers."""

import json
from dataclasses import asdict, replace
from pathlib import Path
from typing import Any

import numpy as np
import torch

from tiffin.engines.model import Recipe
from tiffin.engines.native.blueprints import of_encoder
from tiffin.engines.native.design import Unsupported
from tiffin.engines.native.encoder import FUNCTIONS, NETWORK, POOLINGS, Ends
from tiffin.engines.native.matrices import floats

_OLD_POOLINGS = {"cls": "pooling_mode_cls_token", "mean": "pooling_mode_mean_tokens", "max": "pooling_mode_max_tokens"}


def write_network(model: Any, recipe: Recipe, folder: Path) -> None:
    """Raises Unsupported. The caller must still check the answers: a model may have options that nothing here reads."""
    transformer = next(module for module in model.modules() if hasattr(module, "base_model_prefix"))
    body = transformer.base_model
    blueprint, embeddings = of_encoder(body), body.embeddings
    if hasattr(body, "embeddings_project"):
        raise Unsupported("the model's embeddings are narrower than its layers")
    tables = {"words": "word_embeddings", "positions": "position_embeddings", "types": "token_type_embeddings"}
    blueprint.modules |= {name: getattr(embeddings, own) for name, own in tables.items() if hasattr(embeddings, own)}

    reads, steps = _sentence_head(model) if recipe.class_name == "SentenceTransformer" else _head(transformer)
    names = [f"step{at}" if isinstance(step, torch.nn.Linear) else _function(step) for at, step in enumerate(steps)]
    blueprint.modules |= {name: step for name, step in zip(names, steps, strict=True) if name not in FUNCTIONS}
    ends = Ends(reads, names, embeddings.position_embeddings.padding_idx)
    if recipe.class_name == "CrossEncoder":
        ends = replace(ends, scored_by=_function(model.activation_fn))

    (folder / NETWORK).write_text(json.dumps({"design": asdict(blueprint.design), "ends": asdict(ends)}))
    for name, tensor in blueprint.tensors.items():
        np.save(folder / f"{name}.npy", np.ascontiguousarray(floats(tensor)))


def _head(model: Any) -> tuple[str, list[Any]]:
    name, kind = type(model).__name__, model.config.model_type
    if name.endswith("ForSequenceClassification"):
        if kind == "bert":
            return "first", [model.bert.pooler.dense, "Tanh", model.classifier]
        if kind == "distilbert":
            return "first", [model.pre_classifier, "ReLU", model.classifier]
        return "first", [model.classifier.dense, "GELU" if kind == "electra" else "Tanh", model.classifier.out_proj]
    if name.endswith("ForTokenClassification"):
        return "every", [model.classifier]
    if name.endswith("ForQuestionAnswering"):
        return "every", [model.qa_outputs]
    if model is model.base_model:
        return "every", []
    raise Unsupported(f"the native engine has no head for {name}")


def _sentence_head(model: Any) -> tuple[str, list[Any]]:
    _, pooling, *others = model
    config = pooling.get_config_dict()
    modes = config.get("pooling_mode") or [mode for mode, key in _OLD_POOLINGS.items() if config.get(key)]
    mode = modes if isinstance(modes, str) else "+".join(modes)
    if mode not in ("cls", *POOLINGS):
        raise Unsupported(f"the native engine lacks this model's pooling, {mode}")
    steps = []
    for module in others:
        steps += [module.linear, module.activation_function] if type(module).__name__ == "Dense" else [module]
    return "first" if mode == "cls" else mode, steps


def _function(step: Any) -> str:
    name = step if isinstance(step, str) else type(step).__name__
    if name not in FUNCTIONS:
        raise Unsupported(f"the native engine lacks this model's {name} module")
    return name
