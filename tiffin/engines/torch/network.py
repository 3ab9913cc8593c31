"""Runs a torch module as an encoder."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import torch

from tiffin.engines import probes
from tiffin.engines.encoder import Batch, Encoder, Floats, PaddedEncoder, run_apart, run_together
from tiffin.engines.model import Facts
from tiffin.engines.tokenization.layouts import fastest_split
from tiffin.engines.tokenization.tokens import Text, Tokenizer, TokenLayout

Tensors = dict[str, torch.Tensor]


class PaddedNetwork(torch.nn.Module):
    """A module that goes from padded token ids to one output tensor, so that all of it can be exported."""

    def __init__(self, model: Any, call: Callable[[Any, Tensors], torch.Tensor]) -> None:
        super().__init__()
        self.model = model
        self._call = call

    def forward(
        self, input_ids: torch.Tensor, attention_mask: torch.Tensor, token_type_ids: torch.Tensor | None = None
    ) -> torch.Tensor:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            inputs["token_type_ids"] = token_type_ids
        return self._call(self.model, inputs)

    def run(self, batch: Batch) -> Floats:
        with torch.inference_mode():
            output = self(**{name: torch.from_numpy(ids).to(self.model.device) for name, ids in batch.items()})
            return output.float().cpu().numpy()


@dataclass
class TorchEncoder(PaddedEncoder):
    network: PaddedNetwork
    library_tokenizer: Any


def torch_encoder(network: PaddedNetwork, tokenizer: Any, layout: TokenLayout, facts: Facts) -> TorchEncoder:
    ours = Tokenizer(fastest_split(tokenizer), layout, facts.max_tokens)
    encoder = TorchEncoder(facts, "torch", ours, network.eval().run, network, tokenizer)
    settle_batching(encoder, probes.TEXTS, is_half_precision(network))
    return encoder


def settle_batching(encoder: Encoder, texts: Sequence[Text], half_precision: bool) -> None:
    """Finds out, by trying, how freely the model's inputs may be batched."""
    texts = [*texts, *texts[:2]]
    alone = run_apart(encoder, texts)
    for batching in ("any", "equal"):
        encoder.facts = replace(encoder.facts, batching=batching)
        with suppress(ValueError):  # A decoder with no padding token refuses batches.
            if probes.agree(run_together(encoder, texts), alone, half_precision):
                return
    encoder.facts = replace(encoder.facts, batching="none")


def is_half_precision(model: torch.nn.Module) -> bool:
    return any(weights.dtype in (torch.float16, torch.bfloat16) for weights in model.parameters())
