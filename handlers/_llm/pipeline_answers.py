"""Lets the engine do the work of `generate` for a pipeline, which still reads the inputs and shapes the answers."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

from tiffin.messages import Choice
from tiffin.runner.handler import Item

if TYPE_CHECKING:
    from tiffin.engines.generation.sequence_state import Options, Prompt, SequenceState
    from tiffin.engines.generation.vocabulary import Vocabulary


@dataclass
class PausedInput:
    """An input whose code waits in `generate`, and what that call asks for."""

    item: Item
    prompt: "Prompt"
    options: "Options"
    draws: int
    filler: int  # This token follows the end of a row that is shorter than the others.
    rows: dict[int, list[int]] = field(default_factory=dict)


class PipelineAnswers:
    """Resumes each input as soon as its texts are whole, because its code holds the tensors of its images."""

    def __init__(self, resume: Callable[[Item, Any], Any]) -> None:
        self._resume = resume
        self._paused: dict[int, PausedInput] = {}  # The key is the index of a sequence.
        self._answers: dict[int, Any] = {}

    def states(self, inputs: Iterable[PausedInput], vocabulary: "Vocabulary") -> Iterator["SequenceState"]:
        from tiffin.engines.generation.sequence_state import SequenceState

        first = 0
        for paused in inputs:
            for draw in range(paused.draws):
                self._paused[first + draw] = paused
                yield SequenceState(paused.prompt, paused.options, vocabulary, first + draw, draw)
            first += paused.draws

    def take(self, choice: Choice) -> None:
        import torch

        paused = self._paused.pop(choice.index)
        paused.rows[choice.index] = paused.prompt.ids + choice.ids
        if len(paused.rows) == paused.draws:
            rows = [torch.tensor(paused.rows[index]) for index in sorted(paused.rows)]
            output = torch.nn.utils.rnn.pad_sequence(rows, batch_first=True, padding_value=paused.filler)
            if isinstance(answer := self._resume(paused.item, output), Exception):
                raise answer
            self._answers[min(paused.rows)] = answer

    def in_order(self) -> list[Any]:
        return [self._answers[index] for index in sorted(self._answers)]
