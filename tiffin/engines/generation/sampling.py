"""Turns one row of logits into a token. Nothing here reads another row."""

from collections import Counter
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import NDArray

from tiffin.engines.generation.batcher import Floats
from tiffin.errors import BadInput

_GROUP = 256


@dataclass(frozen=True)
class Sampling:
    temperature: float = 0.0  # 0 is greedy
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    typical_p: float = 1.0
    repetition_penalty: float = 1.0  # counts the prompt too; the next two do not
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    logit_bias: dict[int, float] = field(default_factory=dict)


class Sampler:
    def __init__(self, sampling: Sampling, prompt: list[int], seed: list[int]) -> None:
        self._sampling = sampling
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._written: Counter[int] = Counter()
        self._chance = np.random.default_rng(seed)

    def pick(self, logits: Floats, banned: NDArray[np.bool_] | list[int] | None) -> int:
        scores = self.scores(logits, banned)
        token = int(scores.argmax())
        if not np.isfinite(scores[token]):
            if np.isfinite(logits).all():
                raise BadInput("the parameters rule out every token")
            raise ArithmeticError("no token has a finite score")
        if self._sampling.temperature:
            token = self._draw(self.weights(scores - scores[token]))
        self._written[token] += 1
        self._seen.add(token)
        return token

    def scores(self, logits: Floats, banned: NDArray[np.bool_] | list[int] | None) -> Floats:
        sampling = self._sampling
        penalizes = sampling.repetition_penalty != 1 or sampling.presence_penalty or sampling.frequency_penalty
        if banned is None and not sampling.logit_bias and not penalizes:
            return logits
        scores = logits.copy()
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.int64)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        if self._written and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = np.fromiter(self._written.values(), np.float32)
            scores[list(self._written)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if banned is not None:
            scores[banned] = -np.inf
        return scores

    def weights(self, scores: Floats) -> Floats:
        """For scores whose highest is 0. The filters come in transformers' order."""
        sampling = self._sampling
        weights = np.exp(scores / np.float32(sampling.temperature))
        if 0 < sampling.top_k < len(weights):
            weights *= weights >= np.partition(weights, -sampling.top_k)[-sampling.top_k]
        if sampling.top_p < 1:
            total = weights.sum(dtype=np.float64)
            # Those below this cannot add up to the tail that is cut, so they need no sorting.
            ranked = np.sort(weights[weights >= min(1, (1 - sampling.top_p) * total / len(weights))])[::-1]
            last = np.searchsorted(ranked.cumsum(dtype=np.float64), sampling.top_p * total)
            weights *= weights >= ranked[min(int(last), len(ranked) - 1)]
        if sampling.min_p:
            weights *= weights >= sampling.min_p
        if sampling.typical_p < 1:
            _keep_typical(weights, sampling.typical_p)
        return weights

    def _draw(self, weights: Floats) -> int:
        """Two races: among groups of tokens, then within one.

        In a running sum over the vocabulary, rounding that differs with the batch would often pick a neighbour.
        """
        start = _GROUP * self._race(np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)))
        return start + self._race(weights[start : start + _GROUP])

    def _race(self, weights: Floats) -> int:
        return int((weights / (self._chance.standard_exponential(len(weights)) + 1e-300)).argmax())


def _keep_typical(weights: Floats, mass: float) -> None:
    alive = np.flatnonzero(weights)
    chances = weights[alive] / weights.sum(dtype=np.float64)
    surprise = -np.log(chances)
    distance = np.abs(surprise - (chances * surprise).sum())
    order = distance.argsort()
    last = min(int(np.searchsorted(chances[order].cumsum(), mass)), len(order) - 1)
    weights[alive[distance > distance[order[last]]]] = 0


def log_probabilities(logits: Floats) -> Floats:
    shifted = logits - logits.max()
    return shifted - np.log(np.exp(shifted).sum())
