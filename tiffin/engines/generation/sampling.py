"""Samples on the host, a row of logits at a time. Nothing here reads another row."""

from collections import Counter
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import numpy as np
from numpy.typing import NDArray

from tiffin.engines.encoder import Floats
from tiffin.engines.generation.batcher import LogitsRow, Logprobs, Sample, Sampling, Sequence
from tiffin.errors import BadInput

LEAST_LOGPROB = -9999  # JSON has no infinity.
_GROUP = 256


def ruled_out() -> Exception:
    return BadInput("the parameters rule out every token")


def not_finite() -> Exception:
    return ArithmeticError("no token has a finite score")


class HostSampler:
    def __init__(self) -> None:
        self._samplers: WeakKeyDictionary[Sequence, SequenceSampler] = WeakKeyDictionary()

    def sample(self, logits: Any, rows: list[LogitsRow | None]) -> Callable[[], list[Sample]]:
        logits = logits if isinstance(logits, np.ndarray) else logits.cpu().float().numpy()
        samples = [self._sample(own, row) for own, row in zip(logits, rows, strict=True) if row]
        return lambda: samples

    def _sample(self, logits: Floats, row: LogitsRow) -> Sample:
        sequence, position = row
        try:
            token = self._draw(logits, sequence) if row.draws else sequence.tokens[position]
        except (BadInput, ArithmeticError) as error:
            return Sample(sequence, position, error)
        if row.draws and sequence.logprobs is None:
            return Sample(sequence, position, token)
        return Sample(sequence, position, token, _logprobs(logits, token, sequence.logprobs or 0))

    def _draw(self, logits: Floats, sequence: Sequence) -> int:
        if sequence not in self._samplers:
            prompt = [token for token in sequence.tokens if token < len(logits)]  # An image's token may have no logit.
            self._samplers[sequence] = SequenceSampler(sequence.sampling, prompt, list(sequence.seed))
        if sequence.allowed is None:
            return self._samplers[sequence].pick(logits, list(sequence.banned) or None)
        banned = np.unpackbits(sequence.allowed, count=len(logits), bitorder="little") == 0
        banned[list(sequence.banned)] = True
        return self._samplers[sequence].pick(logits, banned)


class SequenceSampler:
    def __init__(self, sampling: Sampling, prompt: list[int], seed: list[int]) -> None:
        self._sampling = sampling
        self._seen = set(prompt) if sampling.repetition_penalty != 1 else set()
        self._generated: Counter[int] = Counter()
        self._rng = np.random.default_rng(seed)

    def pick(self, logits: Floats, banned: NDArray[np.bool_] | list[int] | None) -> int:
        scores = self.scores(logits, banned)
        token = int(scores.argmax())
        if not np.isfinite(scores[token]):
            raise ruled_out() if np.isfinite(logits).all() else not_finite()
        if self._sampling.temperature:
            token = self._draw(self.weights(scores - scores[token]))
        self._generated[token] += 1
        self._seen.add(token)
        return token

    def scores(self, logits: Floats, banned: NDArray[np.bool_] | list[int] | None) -> Floats:
        sampling = self._sampling
        if banned is None and not sampling.logit_bias and not sampling.penalizes:
            return logits
        scores = logits.copy()
        if sampling.logit_bias:
            scores[list(sampling.logit_bias)] += np.array(list(sampling.logit_bias.values()), np.float32)
        if (penalty := sampling.repetition_penalty) != 1:
            seen = np.fromiter(self._seen, np.int64)
            scores[seen] = np.where(scores[seen] < 0, scores[seen] * penalty, scores[seen] / penalty)
        if self._generated and (sampling.presence_penalty or sampling.frequency_penalty):
            counts = np.fromiter(self._generated.values(), np.float32)
            scores[list(self._generated)] -= sampling.presence_penalty + sampling.frequency_penalty * counts
        if banned is not None:
            scores[banned] = -np.inf
        return scores

    def weights(self, scores: Floats) -> Floats:
        """Returns the filtered weights, given scores whose highest is 0. The filters come in transformers' order."""
        sampling = self._sampling
        weights = np.exp(scores / np.float32(sampling.temperature))
        if 0 < sampling.top_k < len(weights):
            weights *= weights >= np.partition(weights, -sampling.top_k)[-sampling.top_k]
        if sampling.top_p < 1:
            total = weights.sum(dtype=np.float64)
            # Weights below this threshold cannot add up to the tail that is cut, so they need no sorting.
            ranked = np.sort(weights[weights >= min(1, (1 - sampling.top_p) * total / len(weights))])[::-1]
            last = np.searchsorted(ranked.cumsum(dtype=np.float64), sampling.top_p * total)
            weights *= weights >= ranked[min(int(last), len(ranked) - 1)]
        if sampling.min_p:
            weights *= weights >= sampling.min_p
        if sampling.typical_p < 1:
            _keep_typical(weights, sampling.typical_p)
        return weights

    def _draw(self, weights: Floats) -> int:
        """Draws a token by two exponential races: one among groups of tokens, and one within the winning group.

        In a running sum over the vocabulary, rounding that differs with the batch would often pick a neighbour.
        """
        start = _GROUP * self._race(np.add.reduceat(weights, np.arange(0, len(weights), _GROUP)))
        return start + self._race(weights[start : start + _GROUP])

    def _race(self, weights: Floats) -> int:
        return int((weights / (self._rng.standard_exponential(len(weights)) + 1e-300)).argmax())


def _keep_typical(weights: Floats, mass: float) -> None:
    alive = np.flatnonzero(weights)
    probabilities = weights[alive] / weights.sum(dtype=np.float64)
    surprise = -np.log(probabilities)
    distance = np.abs(surprise - (probabilities * surprise).sum())
    order = distance.argsort()
    last = min(int(np.searchsorted(probabilities[order].cumsum(), mass)), len(order) - 1)
    weights[alive[distance > distance[order[last]]]] = 0


def _logprobs(logits: Floats, token: int, count: int) -> Logprobs:
    shifted = logits - logits.max()
    logprobs, count = np.maximum(shifted - np.log(np.exp(shifted).sum()), LEAST_LOGPROB), min(count, len(logits))
    best = np.argpartition(logprobs, -count)[-count:].tolist() if count else []
    top = sorted(((each, float(logprobs[each])) for each in best), key=lambda each: -each[1])
    return Logprobs(float(logprobs[token]), 1 + int(np.count_nonzero(logprobs > logprobs[token])), top)
