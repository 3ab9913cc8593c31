"""Turns a tagger's scores into entities, with the results of transformers' pipeline, which would import torch."""

from collections.abc import Sequence
from itertools import pairwise
from statistics import fmean
from typing import Any

from tiffin.config.variables import Aggregation
from tiffin.engines.encoder import Floats

from ._windows import WindowToken

Entity = dict[str, Any]


class Tagger:
    def __init__(self, tokenizer: Any, labels: list[str]) -> None:
        self._tokenizer = tokenizer
        self._labels = labels
        self._unknown = tokenizer.unk_token_id
        core = tokenizer.backend_tokenizer.model if tokenizer.is_fast else None
        self._marks_pieces = bool(getattr(core, "continuing_subword_prefix", None))  # WordPiece does, with "##".

    def entities(
        self, text: str, tokens: Sequence[WindowToken], scores: Floats, strategy: Aggregation, first_index: int
    ) -> list[Entity]:
        """Labels each token, or each word, and joins neighbours of one kind unless the strategy is "none"."""
        listed = self._tokenizer.convert_ids_to_tokens([token.id for token in tokens])
        spellings = [
            text[token.start : token.end] if token.id == self._unknown else own
            for token, own in zip(tokens, listed, strict=True)
        ]
        by_word = strategy not in ("none", "simple")
        begins = [not (by_word and self._continues(text, *each)) for each in zip(tokens, spellings, strict=True)]
        units: list[Entity] = []
        for start, end in _runs(begins):
            row = _row_of_word(scores[start:end], strategy)
            word = self._tokenizer.convert_tokens_to_string(spellings[start:end]) if by_word else spellings[start]
            label = {"entity": self._labels[row.argmax()], "score": float(row.max()), "index": first_index + start}
            units.append({**label, "word": word, "start": tokens[start].start, "end": tokens[end - 1].end})
        if strategy == "none":
            return units
        labels = [unit["entity"] for unit in units]
        begins = [own.startswith("B-") or _kind(own) != _kind(last) for last, own in pairwise(["", *labels])]
        return [self._joined(units[start:end]) for start, end in _runs(begins)]

    def _continues(self, text: str, token: WindowToken, spelling: str) -> bool:
        """Says whether the token is a later piece of a word."""
        if token.id == self._unknown:
            return False
        if self._marks_pieces:
            return len(spelling) != token.end - token.start
        return token.start > 0 and " " not in text[token.start - 1 : token.start + 1]

    def _joined(self, units: list[Entity]) -> Entity:
        return {
            "entity_group": units[0]["entity"].split("-", 1)[-1],
            "score": fmean(unit["score"] for unit in units),
            "word": self._tokenizer.convert_tokens_to_string([unit["word"] for unit in units]),
            "start": units[0]["start"],
            "end": units[-1]["end"],
        }


def without_overlaps(entities: list[Entity]) -> list[Entity]:
    """Keeps the longer of two entities that overlap, as those of neighbouring windows may, or else the surer."""
    kept: list[Entity] = []
    for entity in sorted(entities, key=lambda each: each["start"]):
        if kept and entity["start"] < kept[-1]["end"]:
            kept[-1] = max(kept[-1], entity, key=lambda each: (each["end"] - each["start"], each["score"]))
        else:
            kept.append(entity)
    return kept


def _runs(begins: list[bool]) -> list[tuple[int, int]]:
    """Returns the start and end of each run. The first entry always begins one."""
    return list(pairwise([*(at for at, each in enumerate(begins) if each or not at), len(begins)]))


def _row_of_word(scores: Floats, strategy: Aggregation) -> Floats:
    if strategy == "average":
        return scores.mean(0)
    return scores[scores.max(1).argmax() if strategy == "max" else 0]


def _kind(label: str) -> str:
    return label[2:] if label.startswith(("B-", "I-")) else label
