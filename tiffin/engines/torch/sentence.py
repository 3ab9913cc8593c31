"""Loads sentence-transformers' models with their own modules: pooling, dense layers, normalizing and prompts."""

import logging
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import sentence_transformers
import torch
from transformers import PreTrainedTokenizerBase

from tiffin.engines import probes
from tiffin.engines.encoder import Encoded, Encoder, Floats, run_apart
from tiffin.engines.model import Facts, ModelSource, Recipe, from_pretrained_options, weight_options
from tiffin.engines.tokenization.layouts import max_tokens, read_layout, require_vocabulary
from tiffin.engines.tokenization.tokens import MAX_CHARACTERS_READ, Text, TokenOptions, too_long
from tiffin.engines.torch.network import (
    PaddedNetwork,
    Tensors,
    TorchEncoder,
    is_half_precision,
    settle_batching,
    torch_encoder,
)
from tiffin.errors import BadInput, StartupError
from tiffin.hub.files import read_json
from tiffin.messages import TokenIds

logger = logging.getLogger(__name__)


@dataclass
class LibraryEncoder:
    """Hands the library whole texts. It serves any model, and is the reference for the token path."""

    facts: Facts
    model: Any
    engine: str = "torch"

    def encode(self, text: Text, options: TokenOptions) -> Encoded:
        if isinstance(text, TokenIds):
            raise BadInput("this model takes text, not token ids")
        if options.max_length or options.truncation_side or options.truncation in ("only_first", "only_second"):
            raise BadInput("this model does its own truncation, which can only be on or off")
        given = (text,) if isinstance(text, str) else text
        parts = [part[:MAX_CHARACTERS_READ] for part in given]
        size = self._count(options.prompt + parts[0], *parts[1:])
        truncated = size > self.facts.max_tokens or max(map(len, given)) > MAX_CHARACTERS_READ
        if truncated and options.truncation == "do_not_truncate":
            raise too_long(self.facts.max_tokens, size)
        data = (parts[0] if isinstance(text, str) else tuple(parts), options.prompt)
        size = min(size, self.facts.max_tokens)
        return Encoded(data, size, (options.prompt, self.facts.batching_key(size)), truncated)

    def run(self, batch: Sequence[tuple[Text, str]]) -> list[Floats]:
        texts, prompt = [text for text, _ in batch], batch[0][1]
        options: dict[str, Any] = {"batch_size": len(texts), "show_progress_bar": False, "convert_to_tensor": True}
        if prompt or self.facts.default_prompt:
            options["prompt"] = prompt
        if _ranks(self.model):
            activation = self.model.activation_fn
            try:
                logits = self.model.predict(texts, activation_fn=torch.nn.Identity(), **options)
            finally:
                self.model.activation_fn = activation  # Version 5 keeps the activation that it was last given.
            output = _with_scores(self.model, logits.reshape(len(texts), -1))
        else:
            output = self.model.encode(texts, **options)
        return list(np.asarray(output.float().cpu()))

    def _count(self, *texts: str) -> int:
        tokenizer = getattr(self.model, "tokenizer", None)
        if isinstance(tokenizer, PreTrainedTokenizerBase):
            return len(tokenizer(*texts, verbose=False)["input_ids"])
        return max(1, sum(len(text.split()) for text in texts))


def open_sentence_model(source: ModelSource, recipe: Recipe, attention: str | None) -> Encoder:
    if recipe.class_name == "CrossEncoder":
        _require_scoring_head(source)
    model = getattr(sentence_transformers, recipe.class_name)(
        str(source.folder),
        device=None if source.settings.hf_device_map else source.device,
        model_kwargs=weight_options(source, attention),
        **from_pretrained_options(source),
    ).eval()
    if isinstance(getattr(model, "tokenizer", None), PreTrainedTokenizerBase):
        require_vocabulary(model.tokenizer, source.folder)
    prompts = {name: prompt or "" for name, prompt in getattr(model, "prompts", {}).items()}
    limit = getattr(model, "max_seq_length", None) or getattr(model, "max_length", None)
    facts = Facts(
        max_tokens=int(min(limit or MAX_CHARACTERS_READ, MAX_CHARACTERS_READ)),
        prompts=prompts,
        default_prompt=prompts.get(getattr(model, "default_prompt_name", ""), ""),
        truncate_dim=getattr(model, "truncate_dim", None),
    )
    model.truncate_dim = None  # A request may ask for more, so the handler does the cutting.

    reference = LibraryEncoder(facts, model)
    texts = probes.PAIRS if _ranks(model) else probes.TEXTS
    alone = run_apart(reference, texts)
    width = alone[0].shape[-1]
    if _ranks(model):
        reference.facts = replace(facts, labels=[str(label) for label in range(width)])
    else:
        reference.facts = replace(facts, dimensions=width)
    half_precision = is_half_precision(model)
    try:
        encoder = _token_path(model, reference.facts)
        for options in (TokenOptions(), TokenOptions(prompt="Topic: " if hasattr(model, "prompts") else "")):
            got, wanted = run_apart(encoder, texts, options), run_apart(reference, texts, options)
            if not probes.agree(got, wanted, half_precision):
                raise ValueError("its answers differ from the library's")
    # Static embeddings, routers, chat templates and pooling that skips the prompt end up here.
    except Exception as error:
        logger.debug("The token path does not fit this model: %r", error)
        settle_batching(reference, texts, half_precision)
        return reference
    return encoder


def _require_scoring_head(source: ModelSource) -> None:
    """Refuses a model that has no scoring head, to which the library would give one of random numbers."""
    architectures = read_json(source.folder / "config.json", {}).get("architectures") or []
    saved_as = read_json(source.folder / "config_sentence_transformers.json", {}).get("model_type")
    heads = ("ForSequenceClassification", "ForCausalLM")
    if architectures and not architectures[0].endswith(heads) and saved_as != "CrossEncoder":
        raise StartupError(f"{source.settings.model_name} is a {architectures[0]}, not a cross-encoder; check HF_TASK")


def _token_path(model: Any, facts: Facts) -> TorchEncoder:
    tokenizer = model.tokenizer
    transformer = model.model if _ranks(model) else model[0].auto_model
    facts = replace(facts, max_tokens=min(facts.max_tokens, max_tokens(transformer, tokenizer)))
    layout = read_layout(transformer, tokenizer, facts.max_tokens, strips=_strips(model))
    network = PaddedNetwork(model, _rank if _ranks(model) else _embed)
    return torch_encoder(network, tokenizer, replace(layout, default_limit=facts.max_tokens), facts)


def _strips(model: Any) -> bool:
    """Says whether the library strips white space from the ends of a text, as some of its versions do."""
    preprocess = getattr(model, "preprocess", None) or getattr(model, "tokenize", None)
    if preprocess is None:
        return False
    bare, spaced = (preprocess([text])["input_ids"].tolist() for text in ("water", " \n water \n "))
    return bool(bare == spaced)


def _ranks(model: Any) -> bool:
    return isinstance(model, sentence_transformers.CrossEncoder)


def _embed(model: Any, inputs: Tensors) -> torch.Tensor:
    return model(inputs)["sentence_embedding"]


def _rank(model: Any, inputs: Tensors) -> torch.Tensor:
    # Before version 5.4, a cross-encoder was a bare transformers model rather than a chain of modules.
    logits = model(inputs)["scores"] if isinstance(model, torch.nn.Sequential) else model.model(**inputs).logits
    return _with_scores(model, logits.reshape(logits.shape[0], -1))


def _with_scores(model: Any, logits: torch.Tensor) -> torch.Tensor:
    """Returns, for each pair, its scores by the model's own activation and then its logits."""
    return torch.stack([model.activation_fn(logits.float()), logits.float()], dim=1)
