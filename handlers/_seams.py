"""Joins Whisper's overlapping windows, so that words that both have heard appear once.

The library compares only the sentences at a window's edge, and repeats words where two windows break them differently.
"""

from collections.abc import Callable, Hashable, Iterable, Sequence
from difflib import SequenceMatcher
from itertools import takewhile
from typing import NamedTuple

import numpy as np

_SLACK_SECONDS = 2  # Whisper's timestamps are only approximate.
_MATCH = 2  # A token that both windows have scores this much. Any other token in the overlap costs 1.
_PHRASE_TOKENS = 3
_MAX_OVERLAP_TOKENS = 448  # A window cannot hold more tokens than this.


class TimedToken(NamedTuple):
    id: int  # A timestamp's id counts from the start of the recording.
    time: float  # This is when the token ends in the recording, if word timestamps were requested.
    language: str
    # These are the times of the token's sentence, or of its window if there are no timestamps.
    span: tuple[float, float]


class Passage(NamedTuple):
    tokens: list[TimedToken]
    start: float
    end: float


def timed_tokens(
    ids: Sequence[int], times: Sequence[float], language: str, span: tuple[float, float], zero: int, precision: float
) -> Passage:
    """Returns a window's tokens with times that count from the recording's start. `zero` is the id of timestamp 0."""
    start, end = span
    tokens: list[TimedToken] = []
    opened, since, latest = start, 0, zero
    for token_id, time in zip(ids, times, strict=True):
        if token_id >= zero:
            latest = max(token_id, latest)
            closed = start + (latest - zero) * precision
            tokens[since:] = [each._replace(span=(opened, closed)) for each in tokens[since:]]
            opened, since = closed, len(tokens)
        moved = latest + round(start / precision) if token_id >= zero else token_id
        tokens.append(TimedToken(moved, start + time, language, (opened, end)))
    return Passage(tokens, start, end)


def joined(windows: Iterable[Passage], spelling: Callable[[int], Hashable], zero: int) -> list[Passage]:
    """Merges overlapping windows into passages. Windows that have no words in common stay apart.

    `spelling` returns an empty value for a token that is not spoken.
    """
    passages: list[Passage] = []
    for window in windows:
        overlaps = passages and window.start < passages[-1].end - 1e-6
        if not (overlaps and (seam := _seam(passages[-1], window, spelling))):
            passages.append(window._replace(tokens=list(window.tokens)))
            continue
        tokens = passages[-1].tokens
        del tokens[seam[0] :]
        # The tokenizer takes a time that goes back for the start of another 30 s.
        least = next((each.id + 1 for each in reversed(tokens[-_MAX_OVERLAP_TOKENS:]) if each.id >= zero), zero)
        rest = window.tokens[seam[1] :]
        tokens += [each._replace(id=least) if zero <= each.id < least else each for each in rest]
        passages[-1] = passages[-1]._replace(end=window.end)
    return passages


def _seam(earlier: Passage, later: Passage, spelling: Callable[[int], Hashable]) -> tuple[int, int] | None:
    """Returns the index, in each passage, of one token that both have heard."""
    start, end = later.start - _SLACK_SECONDS, earlier.end + _SLACK_SECONDS
    last = range(len(earlier.tokens))[-_MAX_OVERLAP_TOKENS:]
    left = [*takewhile(lambda at: earlier.tokens[at].span[1] > start, reversed(last))][::-1]
    right = [*takewhile(lambda at: later.tokens[at].span[0] < end, range(len(later.tokens)))]
    tail = {at: spelled for at in left if (spelled := spelling(earlier.tokens[at].id))}
    head = {at: spelled for at in right if (spelled := spelling(later.tokens[at].id))}
    pair = _aligned([*tail.values()], [*head.values()])
    # A window may have made up words at its edge. A common phrase is then enough, if its times lie in the overlap.
    if not pair:
        tail = {at: each for at, each in tail.items() if earlier.tokens[at].span[0] >= start}
        head = {at: each for at, each in head.items() if later.tokens[at].span[1] <= end}
        a, b, size = SequenceMatcher(None, [*tail.values()], [*head.values()], autojunk=False).find_longest_match()
        pair = (a + size // 2, b + size // 2) if size >= _PHRASE_TOKENS else None
    return ([*tail][pair[0]], [*head][pair[1]]) if pair else None


def _aligned(tail: Sequence[Hashable], head: Sequence[Hashable]) -> tuple[int, int] | None:
    """Aligns the end of `tail` with the start of `head`, and returns the middle of the longest run that agrees."""
    codes: dict[Hashable, int] = {}
    left, right = (np.array([codes.setdefault(each, len(codes)) for each in side], int) for side in (tail, head))
    gains, steps = np.where(left[:, None] == right, _MATCH, -1), np.arange(len(head) + 1)
    scores = np.zeros((len(tail) + 1, len(head) + 1), int)
    scores[0] = -steps
    for row in range(len(tail)):
        scores[row + 1, 1:] = np.maximum(scores[row, :-1] + gains[row], scores[row, 1:] - 1)
        scores[row + 1] = np.maximum.accumulate(scores[row + 1] + steps) - steps
    row, column = len(tail), int(scores[-1].argmax())
    if scores[row, column] < _MATCH:
        return None
    run = 0
    longest = (0, 0, 0)
    while row and column:
        if scores[row, column] == scores[row - 1, column - 1] + gains[row - 1, column - 1]:
            row, column = row - 1, column - 1
            run = run + 1 if gains[row, column] > 0 else 0
            longest = max(longest, (run, row + run // 2, column + run // 2))
        elif scores[row, column] == scores[row - 1, column] - 1:
            row, run = row - 1, 0
        else:
            column, run = column - 1, 0
    return longest[1:]
