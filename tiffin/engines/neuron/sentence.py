"""Loads sentence-transformers' models on Inferentia. The library cannot load compiled ones, so we read the settings."""

from dataclasses import replace
from typing import Any

import torch

from tiffin.engines import probes
from tiffin.engines.encoder import Encoder, run_apart
from tiffin.engines.model import Facts, ModelSource, Recipe
from tiffin.engines.neuron.choice import is_compiled
from tiffin.engines.neuron.traced import hollow_model, open_traced
from tiffin.engines.tokenization.layouts import read_layout
from tiffin.engines.tokenization.parts import load_part
from tiffin.engines.torch.network import PaddedNetwork, Tensors, torch_encoder
from tiffin.engines.torch.pretrained import load_config, load_model
from tiffin.errors import StartupError
from tiffin.hub.files import read_json

_OWN_SETTINGS = "config_sentence_transformers.json"


def open_compiled_sentence_model(source: ModelSource, recipe: Recipe) -> Encoder:
    assert source.static_shape
    if recipe.class_name not in ("SentenceTransformer", "CrossEncoder"):
        raise StartupError(f"a {recipe.class_name} cannot run on Inferentia; HF_DEVICE=cpu would serve it")
    ranks, tokenizer = recipe.class_name == "CrossEncoder", load_part(source, "tokenizer")
    network = _ranker(source) if ranks else _embedder(source)
    own = read_json(source.folder / _OWN_SETTINGS, {})
    stated = read_json(source.folder / "sentence_bert_config.json", {}).get("max_seq_length")
    limit = min(source.static_shape.length, stated or tokenizer.model_max_length)
    prompts = {name: prompt or "" for name, prompt in (own.get("prompts") or {}).items()}
    default_prompt = prompts.get(own.get("default_prompt_name", ""), "")
    facts = Facts(limit, prompts=prompts, default_prompt=default_prompt, truncate_dim=own.get("truncate_dim"))
    layout = replace(read_layout(network.model, tokenizer, limit, strips=not ranks), default_limit=limit)
    encoder = torch_encoder(network, tokenizer, layout, facts)
    width = run_apart(encoder, probes.TEXTS[:1])[0].shape[-1]
    widths: dict[str, Any] = {"labels": list(map(str, range(width)))} if ranks else {"dimensions": width}
    encoder.facts = replace(encoder.facts, **widths)
    return encoder


def _embedder(source: ModelSource) -> PaddedNetwork:
    from transformers import AutoModel

    name = source.settings.model_name
    if any(read_json(path, {}).get("include_prompt") is False for path in source.folder.glob("*/config.json")):
        raise StartupError(f"the pooling of {name} skips the prompt, which Inferentia cannot; HF_DEVICE=cpu can")
    _require_own_settings(source, "prompts")
    config = load_config(source)
    if not is_compiled(source.folder) or str(config.neuron.get("model_type")).endswith("transformer"):
        run = open_traced(source, "NeuronSentenceTransformers", "feature-extraction", "sentence_transformers")
        return PaddedNetwork(hollow_model(AutoModel, config), lambda _, inputs: run(inputs)["sentence_embedding"])
    if (source.folder / "modules.json").is_file():
        raise StartupError(f"{name} was compiled without its pooling; serve the original model")
    # The library also takes the mean for a bare model.
    return PaddedNetwork(load_model(source, ["AutoModel"]), _mean_of_tokens)


def _require_own_settings(source: ModelSource, lost: str) -> None:
    """Refuses an export without the model's settings. optimum-cli drops them, and records nothing of having had any."""
    if is_compiled(source.folder) and not (source.folder / _OWN_SETTINGS).is_file():
        raise StartupError(
            f"{source.settings.model_name} was compiled without its {lost}: serve the original model, or copy its "
            f"{_OWN_SETTINGS}, sentence_bert_config.json, modules.json and 1_Pooling beside the compiled one. "
            "If it has none of them, write {} into the first"
        )


def _mean_of_tokens(model: Any, inputs: Tensors) -> torch.Tensor:
    mask = inputs["attention_mask"][..., None]
    return (model(**inputs)[0] * mask).sum(1) / mask.sum(1)


def _ranker(source: ModelSource) -> PaddedNetwork:
    model = load_model(source, ["AutoModelForSequenceClassification"])
    named = (
        read_json(source.folder / _OWN_SETTINGS, {}).get("activation_fn")
        or getattr(model.config, "sentence_transformers", {}).get("activation_fn")
        or getattr(model.config, "sbert_ce_default_activation_function", None)
    )
    if not named:
        _require_own_settings(source, "activation")
        named = "Sigmoid" if model.config.num_labels == 1 else "Identity"
    activation = getattr(torch.nn, named.rpartition(".")[2])()

    def rank(model: Any, inputs: Tensors) -> torch.Tensor:
        logits = model(**inputs).logits.float()
        return torch.stack([activation(logits), logits], dim=1)

    return PaddedNetwork(model, rank)
