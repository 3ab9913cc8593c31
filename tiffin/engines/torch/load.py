"""Loads an encoder with torch."""

from typing import Any

import torch

from tiffin.engines.encoder import Encoder
from tiffin.engines.model import Facts, ModelSource, Recipe
from tiffin.engines.tokenization.layouts import max_tokens, read_layout, require_vocabulary
from tiffin.engines.tokenization.parts import load_part
from tiffin.engines.torch.network import PaddedNetwork, Tensors, torch_encoder
from tiffin.engines.torch.pretrained import load_model, loading, untrusted
from tiffin.hub.files import has_remote_modules


def open_torch(source: ModelSource, recipe: Recipe, attention: str | None = None) -> Encoder:
    with loading(source):
        if recipe.library == "transformers":
            return _open_transformers(source, recipe, attention)
        require_trusted_modules(source)
        if source.static_shape:
            from tiffin.engines.neuron.sentence import open_compiled_sentence_model

            return open_compiled_sentence_model(source, recipe)

        from tiffin.engines.torch.sentence import open_sentence_model

        return open_sentence_model(source, recipe, attention)


def require_trusted_modules(source: ModelSource) -> None:
    # sentence-transformers 5 trusts every local folder, and ours is local by now.
    if has_remote_modules(source.folder) and not source.settings.hf_trust_remote_code:
        raise untrusted(source)


def _open_transformers(source: ModelSource, recipe: Recipe, attention: str | None) -> Encoder:
    model = load_model(source, [recipe.class_name], attention)
    tokenizer = load_part(source, "tokenizer")
    require_vocabulary(tokenizer, source.folder)

    config = model.config
    config.use_cache = False
    limit = max_tokens(model, tokenizer)
    facts = Facts(
        max_tokens=limit,
        per_token=recipe.class_name not in ("AutoModelForSequenceClassification", "AutoModelForMaskedLM"),
        labels=[config.id2label[index] for index in sorted(config.id2label)],
        problem_type=config.problem_type,
    )
    call = {"AutoModelForQuestionAnswering": _starts_and_ends, "AutoModelForMaskedLM": _marked_token}
    if type(model).__name__ in ("BartForSequenceClassification", "MBartForSequenceClassification"):
        call[recipe.class_name] = _last_end_token
    network = PaddedNetwork(model, call.get(recipe.class_name, _first_output))
    return torch_encoder(network, tokenizer, read_layout(model, tokenizer, limit), facts)


def _first_output(model: Any, inputs: Tensors) -> torch.Tensor:
    return model(**inputs)[0]


def _last_end_token(model: Any, inputs: Tensors) -> torch.Tensor:
    """Classifies BART's last </s>. Its own way cannot be exported, and refuses a batch where a text spells out </s>."""
    states = model.model(**inputs)[0]
    last = (inputs["input_ids"] == model.config.eos_token_id).long().cumsum(1).argmax(1).to(states.device)
    return model.classification_head(states.gather(1, last[:, None, None].expand(-1, 1, states.shape[-1]))[:, 0])


def _starts_and_ends(model: Any, inputs: Tensors) -> torch.Tensor:
    return torch.stack(model(**inputs)[:2], dim=-1)


def _marked_token(model: Any, inputs: Tensors) -> torch.Tensor:
    """Returns the logits where the attention mask is highest. The other tokens' would be a third of the work."""
    mask = inputs["attention_mask"]
    narrowed = []

    def narrow(states: torch.Tensor) -> torch.Tensor:
        narrowed.append(True)
        return states.gather(1, mask.argmax(1).to(states.device)[:, None, None].expand(-1, 1, states.shape[-1]))

    head = model.get_output_embeddings() or torch.nn.Identity()
    with head.register_forward_pre_hook(lambda _, arguments: (narrow(arguments[0]),)):
        logits = model(**{**inputs, "attention_mask": mask.clamp(max=1)})[0]
    return (logits if narrowed else narrow(logits))[:, 0]  # Some heads use the layer's weights without calling it.
