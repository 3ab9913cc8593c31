"""Samples on the device. Only token ids, and the logprobs that were asked for, come back to the host."""

import math
from collections import OrderedDict
from collections.abc import Callable
from typing import Any

import numpy as np
import torch

from tiffin.engines.cuda.kernels.sampling import DRAW, NOT_FINITE, RULED_OUT, draw
from tiffin.engines.cuda.steps import fill_in_flight
from tiffin.engines.cuda.transfers import Section, download, upload, upload_sections
from tiffin.engines.generation.batcher import LogitsRow, Logprobs, Sample, Sampling, Sequence
from tiffin.engines.generation.sampling import LEAST_LOGPROB, SequenceSampler, not_finite, ruled_out
from tiffin.engines.probes import Mismatch

_FAILURES = {RULED_OUT: ruled_out, NOT_FINITE: not_finite}
# These odd numbers spread a prompt's draws, and a sequence's positions, far apart among the seeds.
_DRAW_STRIDE, _POSITION_STRIDE = 0xD1342543DE82EF95, 0x9E3779B97F4A7C15


class DeviceSampler:
    def __init__(self, vocabulary: int, max_running: int, device: torch.device) -> None:
        self.drawn = torch.zeros(max_running, dtype=torch.int32, device=device)  # This holds the last step's tokens.
        self._histories = torch.empty(max_running, vocabulary, dtype=torch.int32, device=device)
        # This maps a sequence's number to its history's row and the tokens counted there. The least recent is first.
        self._counted = OrderedDict((-1 - row, (row, 0)) for row in range(max_running))

    def sample(self, logits: Any, rows: list[LogitsRow | None]) -> Callable[[], list[Sample]]:
        scores, device = logits.float().contiguous(), logits.device
        live = [(at, row) for at, row in enumerate(rows) if row]
        draws = {at: row.sequence for at, row in live if row.draws}
        scored = [(at, row) for at, row in live if at not in draws or row.sequence.logprobs is not None]
        numbers = {at: number for number, at in enumerate(draws)}
        if scored:  # The logprobs come first, because the kernel overwrites the scores.
            given = [-1 - numbers[at] if at in draws else row.sequence.tokens[row.position] for at, row in scored]
            places, chosen = upload_sections([Section([at for at, _ in scored]), Section(given)], device, None)
            logprobs = scores.index_select(0, places).log_softmax(-1).clamp_(min=LEAST_LOGPROB)
        if draws:
            self._draw(scores, draws)
        outputs = [self.drawn]
        if scored:
            most = min(scores.shape[1], max(row.sequence.logprobs or 0 for _, row in scored))
            own = logprobs.gather(1, fill_in_flight(chosen, self.drawn).long()[:, None])
            outputs += [own[:, 0], (logprobs > own).sum(1) + 1, *logprobs.topk(most)]
        wait = download(*outputs)

        def result() -> list[Sample]:
            tokens, *columns = (each.tolist() for each in wait())
            found = {}
            for (at, row), logprob, rank, values, ids in zip(scored, *columns or [()] * 4, strict=True):
                found[at] = Logprobs(logprob, rank, list(zip(ids, values, strict=True))[: row.sequence.logprobs or 0])
            chosen = (tokens[numbers[at]] if at in draws else row.sequence.tokens[row.position] for at, row in live)
            return [
                Sample(row.sequence, row.position, token if token >= 0 else _FAILURES[token](), found.get(at))
                for (at, row), token in zip(live, chosen, strict=True)
            ]

        return result

    def _draw(self, scores: torch.Tensor, draws: dict[int, Sequence]) -> None:
        records, extras = [], bytearray()
        start, mask_bytes = len(draws) * DRAW.itemsize, 4 * math.ceil(scores.shape[1] / 32)
        for sequence in draws.values():  # This keeps the step's own histories from being given to other sequences.
            if sequence.number in self._counted:
                self._counted.move_to_end(sequence.number)
        for at, sequence in draws.items():
            sampling, mask_offset = sequence.sampling, 0
            if sequence.allowed is not None:
                mask_offset = (start + len(extras)) // 4
                extras += sequence.allowed.tobytes()[:mask_bytes].ljust(mask_bytes, b"\0")
            bias, bias_offset = (
                sampling.logit_bias | dict.fromkeys(sequence.banned, -math.inf),
                (start + len(extras)) // 4,
            )
            if bias:
                extras += np.fromiter(bias, np.int32).tobytes() + np.fromiter(bias.values(), np.float32).tobytes()
            seed = (
                sequence.seed[0] + sequence.seed[1] * _DRAW_STRIDE + len(sequence.tokens) * _POSITION_STRIDE
            ) % 2**64
            places = (at, self._history(sequence) if sampling.penalizes else -1, mask_offset, bias_offset, len(bias))
            filters = (sampling.temperature, sampling.top_p, sampling.min_p, sampling.typical_p)
            penalties = (sampling.repetition_penalty, sampling.presence_penalty, sampling.frequency_penalty)
            records.append((seed, *places, min(sampling.top_k, scores.shape[1]), *filters, *penalties, 0))
        words = np.frombuffer(bytearray(np.array(records, DRAW).tobytes()) + extras, np.int32)
        draw(self.drawn, scores, upload(words, self.drawn.new_empty(len(words))), self._histories, len(draws))

    def _history(self, sequence: Sequence) -> int:
        """Returns a sequence's row of counts. The kernel counts what it draws, so a row is uploaded only when stale."""
        known = sequence.number in self._counted
        row, counted = self._counted.pop(sequence.number) if known else (self._counted.popitem(last=False)[1][0], 0)
        try:
            if counted != len(sequence.tokens):
                tokens = np.array(sequence.tokens)
                counts = 2 * np.bincount(tokens[sequence.prompt_length :], minlength=self._histories.shape[1])
                prompt = tokens[: sequence.prompt_length]
                counts[prompt[prompt < len(counts)]] |= 1  # An image's token may have no logit.
                upload(counts.astype(np.int32), self._histories[row])
        finally:
            self._counted[sequence.number] = row, len(sequence.tokens) + 1
        return row

    def check(self) -> None:
        """Raises unless each kind of parameter gives a token that the host's sampler could have drawn."""
        vocabulary = self._histories.shape[1]
        logits = np.random.default_rng(0).normal(0, 3, vocabulary).astype(np.float32)
        best, second = np.argsort(-logits)[:2].tolist()
        for sampling in (
            Sampling(repetition_penalty=9, logit_bias={second: -9}),
            Sampling(9, top_k=2),
            Sampling(2, top_p=1e-3),
            Sampling(2, min_p=0.9),
            Sampling(1, typical_p=1e-3),
        ):
            host = SequenceSampler(sampling, [best], [0])
            scores = host.scores(logits, None)
            possible = host.weights(scores - scores.max()) > 0 if sampling.temperature else scores == scores.max()
            on_device = torch.tensor(logits[None], device=self.drawn.device)
            (sample,) = self.sample(on_device, [LogitsRow(Sequence([best], sampling=sampling), 1)])()
            if isinstance(sample.token, Exception) or not possible[sample.token]:
                raise Mismatch("its sampler drew a token that the parameters rule out")
