"""Runs a sentence-transformers model through the library's own `encode` or `predict`."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import sentence_transformers
import torch
from transformers import PreTrainedTokenizerBase

from tiffin.engines.encoder import Encoded, Floats
from tiffin.engines.model import Facts
from tiffin.engines.tokenization.tokens import MAX_CHARACTERS_READ, Role, Text, TokenOptions, too_long
from tiffin.errors import BadInput
from tiffin.messages import TokenIds

_ENCODE_OPTIONS = {
    "SentenceTransformer": {"convert_to_tensor": True},
    "SparseEncoder": {"convert_to_sparse_tensor": False},
}


@dataclass
class LibraryEncoder:
    """Hands the library whole texts. It serves any model, and is the reference for the token path."""

    facts: Facts
    model: Any
    limits: dict[str, int]  # This is the limit of each role, if they differ.
    reason: str = ""  # This says what keeps the model from the token path.
    engine: str = "torch"
    refused_roles: set[str] = field(default_factory=set)
    _template_sizes: dict[tuple[str, Role | None], int] = field(default_factory=dict)

    def encode(self, text: Text, options: TokenOptions) -> Encoded:
        if isinstance(text, TokenIds):
            raise BadInput("this model takes text, not token ids")
        if options.role in self.refused_roles:
            raise BadInput(
                f"this model's own code has no task named {options.role}; leave out input_type, and set prompt"
            )
        limit = self.limits.get(options.role or "", self.facts.max_tokens)
        is_shorter = (options.max_length or limit) < limit
        if is_shorter or options.truncation_side or options.truncation in ("only_first", "only_second"):
            raise BadInput("this model does its own truncation, which can only be on or off")
        given = (text,) if isinstance(text, str) else text
        parts = [part[:MAX_CHARACTERS_READ] for part in given]
        self._require_text(parts)
        size = self._count(options.prompt + parts[0], *parts[1:]) + self._template_tokens(options)
        truncated = size > limit or max(map(len, given)) > MAX_CHARACTERS_READ
        if truncated and options.truncation == "do_not_truncate":
            raise too_long(limit, size)
        data = (parts[0] if isinstance(text, str) else tuple(parts), options.prompt, options.role)
        size = min(size, limit)
        return Encoded(data, size, (options.prompt, options.role, self.facts.batching_key(size)), truncated)

    def run(self, batch: Sequence[tuple[Text, str, Role | None]]) -> list[Floats]:
        texts, (_, prompt, role) = [text for text, _, _ in batch], batch[0]
        options: dict[str, Any] = {"batch_size": len(texts), "show_progress_bar": False}
        if prompt or self.facts.default_prompt:
            options["prompt"] = prompt
        if ranks(self.model):
            activation = self.model.activation_fn
            try:
                logits = self.model.predict(texts, activation_fn=torch.nn.Identity(), convert_to_tensor=True, **options)
            finally:
                self.model.activation_fn = activation  # Version 5 keeps the activation that it was last given.
            output = with_scores(self.model, logits.reshape(len(texts), -1))
        else:
            options |= _ENCODE_OPTIONS.get(type(self.model).__name__, {}) | ({"task": role} if role else {})
            output = self.model.encode(texts, **options)
        return [np.asarray(each.float().cpu()) for each in output]

    def _require_text(self, texts: list[str]) -> None:
        """Refuses a path or a URL that the library would open, as it does for a model that reads media too."""
        if {"image", "audio", "video"} & set(getattr(self.model, "modalities", ())):
            from sentence_transformers.base.modality import infer_modality

            if any(infer_modality(text) != "text" for text in texts):
                raise BadInput("it names a file, and only this model's text inputs are served")

    def _count(self, *texts: str) -> int:
        tokenizer = getattr(self.model, "tokenizer", None)
        if isinstance(tokenizer, PreTrainedTokenizerBase):
            return len(tokenizer(*texts, verbose=False)["input_ids"])
        return max(1, sum(len(text.split()) for text in texts))

    def _template_tokens(self, options: TokenOptions) -> int:
        """Counts the tokens that a chat template adds, which are more if it has a prompt to wrap."""
        if not has_template(self.model):
            return 0
        if (key := ("a " * bool(options.prompt), options.role)) not in self._template_sizes:
            (prompt, role), second = key, ("b",) * ranks(self.model)
            ids = self.model.preprocess([("a", *second) if second else "a"], prompt=prompt, task=role)["input_ids"]
            self._template_sizes[key] = ids.shape[1] - self._count(prompt + "a", *second)
        return self._template_sizes[key]


def ranks(model: Any) -> bool:
    return isinstance(model, sentence_transformers.CrossEncoder)


def has_template(model: Any) -> bool:
    return "message" in getattr(model, "modalities", ())


def with_scores(model: Any, logits: torch.Tensor) -> torch.Tensor:
    """Returns, for each pair, its scores by the model's own activation and then its logits."""
    return torch.stack([model.activation_fn(logits.float()), logits.float()], dim=1)
