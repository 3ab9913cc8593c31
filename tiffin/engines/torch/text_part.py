"""Presents the text model and the head of a vision-language model as a causal language model of their own."""

from typing import Any

import torch
from transformers.modeling_outputs import CausalLMOutput

from tiffin.engines.generation.images import IMAGE_MODEL_TYPES


class TextPart(torch.nn.Module):
    base_model_prefix = "base_model"

    def __init__(self, whole: Any) -> None:
        super().__init__()
        inner = whole.base_model
        self.base_model: Any = inner.language_model if hasattr(inner, "language_model") else inner.text_model
        self.lm_head = whole.lm_head
        self.config, self.device, self.dtype = self.base_model.config, whole.device, self.base_model.dtype
        self.get_input_embeddings = self.base_model.get_input_embeddings

    def forward(self, logits_to_keep: torch.Tensor, **inputs: Any) -> CausalLMOutput:
        return CausalLMOutput(logits=self.lm_head(self.base_model(**inputs).last_hidden_state[:, logits_to_keep]))


def text_part(model: Any) -> Any:
    """Returns the part of a model that the paged decoder runs. It shares the model's modules."""
    return TextPart(model) if model.config.model_type in IMAGE_MODEL_TYPES else model
