"""Loads a text encoder for the Triton engine, in the lowest precision whose answers are the library's."""

import logging
import os
from collections.abc import Sequence
from dataclasses import replace
from itertools import accumulate, cycle, takewhile
from typing import TYPE_CHECKING, cast

import numpy as np
import torch

from tiffin.engines import probes
from tiffin.engines.architectures.spec import Unsupported
from tiffin.engines.cuda.support import require_supported
from tiffin.engines.cuda.text_model import CudaTextNetwork, TritonEncoder
from tiffin.engines.cuda.weights import DeviceWeights
from tiffin.engines.encoder import Encoded, Encoder, Floats
from tiffin.engines.heads import describe_loaded
from tiffin.engines.model import ModelSource, Recipe
from tiffin.engines.probes import Mismatch
from tiffin.engines.tensors import ModelTensors
from tiffin.engines.token_weights import TokenWeights
from tiffin.engines.tokenization.tokens import Text, TokenOptions
from tiffin.engines.torch.load import open_torch
from tiffin.engines.torch.network import TorchEncoder
from tiffin.system.memory import release_device_memory

if TYPE_CHECKING:
    from tiffin.engines.torch.sentence_library import LibraryEncoder

logger = logging.getLogger(__name__)

_MAX_CHECKED_TOKENS = 8192
_MAX_INTERPRETED_TOKENS = 70  # This is more than one tile of attention.


def open_triton(source: ModelSource, recipe: Recipe) -> Encoder:
    # The worker turns the tokenizer's threads off, because on a CPU they would compete with the model's.
    os.environ.update(TOKENIZERS_PARALLELISM="true", RAYON_NUM_THREADS=str(source.threads))
    exact = source.settings.model_copy(update={"tiffin_precision": "float32"})
    reference = open_torch(replace(source, settings=exact), recipe)
    if isinstance(reference, TokenWeights):
        return reference
    if not isinstance(reference, TorchEncoder):
        raise Unsupported(cast("LibraryEncoder", reference).reason)
    model, facts = reference.network.model, reference.facts
    require_supported(spec := describe_loaded(model, recipe))
    longest = min(facts.max_tokens, _MAX_INTERPRETED_TOKENS if source.device == "cpu" else _MAX_CHECKED_TOKENS)
    pairs = probes.PAIRS[:1] if reference.tokenizer.layout.takes_pairs else ()
    texts: list[Text] = [*probes.TEXTS[:2], probes.TEXTS[3], *pairs, probes.longest_text(longest)]
    inputs = [reference.encode(text, TokenOptions(max_length=longest)) for text in texts]
    if reference.tokenizer.layout.masks_queries:
        inputs.insert(1, reference.encode(probes.TEXTS[0], probes.QUERY))
    wanted = [reference.run([each.data])[0] for each in inputs]
    model.to("cpu")  # The model leaves first, so that the card never holds the weights twice.

    def checked(precision: str) -> TritonEncoder:
        release_device_memory()
        device, dtype = torch.device(source.device), getattr(torch, precision)
        network = CudaTextNetwork(spec, DeviceWeights(spec, ModelTensors(model), device, dtype, facts.max_tokens))
        encoder = TritonEncoder(replace(facts, batching="any"), "triton", reference.tokenizer, network)
        _check(encoder, inputs, wanted)
        return encoder

    *lower, last = precisions(source)
    for precision in lower:
        try:
            return checked(precision)
        except ArithmeticError as error:
            logger.info("Serving in %s, because in %s %s", last, precision, error)
    return checked(last)


def precisions(source: ModelSource) -> list[str]:
    if source.settings.tiffin_precision in probes.TOLERANCES:
        return [source.settings.tiffin_precision]
    return ["float16", "float32"] if source.may_halve else ["float32"]


def _check(encoder: TritonEncoder, inputs: Sequence[Encoded], wanted: Sequence[Floats]) -> None:
    """Fills each graph with the short texts, and then runs all the texts in a batch that is too large for a graph."""
    sizes = encoder.network.graph_tokens

    def filled(count: int, tokens: int) -> list[int]:
        totals = accumulate(inputs[at].size for at in cycle(range(count)))
        return [at % count for at, _ in enumerate(takewhile(tokens.__ge__, totals))]

    batches = [filled(len(inputs) - 1, tokens) for tokens in sizes]
    batches.append([*range(len(inputs)), *filled(len(inputs), sizes[-1])])
    typical = np.sqrt(np.mean([np.mean(np.square(each)) for each in wanted]))
    tolerance = probes.TOLERANCES[encoder.network.precision]
    for batch in filter(None, batches):
        for at, got in zip(batch, encoder.run([inputs[at].data for at in batch]), strict=True):
            if (error := np.sqrt(np.mean(np.square(got - wanted[at]))) / typical) > tolerance:
                raise Mismatch(f"its answers differ from the library's by {error:.2g}, and {tolerance:.2g} is allowed")
