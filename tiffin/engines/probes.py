"""Inputs on which a faster way to run a model must give the reference's answers."""

from collections.abc import Sequence
from itertools import pairwise
from typing import Any

import numpy as np

from tiffin.engines.tokenization.tokens import TokenOptions

TEXTS = (
    "Fine.",
    "The last train leaves at a quarter past nine.",
    "  Spaces, CAPITALS and a line break:\nare they kept? ",
    "Grüße aus Köln, 東京へようこそ 🙂",
    "Lentils, rice and pickles each travel in a tin of their own, stacked and clipped under one handle. " * 3,
)
PAIRS = tuple(pairwise(TEXTS))
QUERY = TokenOptions(prompt="Topic: ", role="query")
# This is past an encoder's usual window. At 8,192 tokens and more, the reference would need gigabytes and minutes.
MAX_TOKENS = 600
# An answer's error may be this share of the size of a typical answer.
TOLERANCES = {"float32": 5e-4, "float16": 1e-2, "bfloat16": 8e-2}
QUANTIZED_TOLERANCES = {8: 0.25, 4: 0.7}  # The key is the bits of a weight. Unrelated answers differ by 1.4.


class Mismatch(ArithmeticError):
    """An engine's answers are not the reference's."""


def longest_text(max_tokens: int) -> str:
    return "A long road runs by the river, past old mills and new houses. " * (max_tokens // 10 + 1)


def agree(got: Sequence[Any], wanted: Sequence[Any], half_precision: bool = False) -> bool:
    """Says whether outputs agree. In float32 this is tighter than the promised 1e-3, because real inputs vary more."""
    absolute, relative = (5e-2, 5e-2) if half_precision else (3e-4, 1e-4)
    return all(
        np.shape(one) == np.shape(other) and np.allclose(one, other, atol=absolute, rtol=relative)
        for one, other in zip(got, wanted, strict=True)
    )


def logits_agree(got: Any, wanted: Any, tolerance: float) -> bool:
    """Says whether logits agree within a share of the largest one. NaN agrees with nothing."""
    return bool(np.abs(got - wanted).max() <= tolerance * max(1, np.abs(wanted).max()))
