"""Shares the places of a batch evenly among callers, so that one long list keeps nobody out."""

from collections import Counter
from collections.abc import Iterable

from tiffin.engines.generation.batcher import Sequence


class FairShare:
    """Counts the running sequences of each owner. A batcher makes one when it admits or preempts."""

    def __init__(self, running: Iterable[Sequence]) -> None:
        self._running = list(running)
        self._places = Counter(sequence.owner for sequence in self._running)

    def __len__(self) -> int:
        return len(self._running)

    @property
    def has_surplus(self) -> bool:
        """Says whether any owner has more than one place."""
        return max(self._places.values(), default=0) > 1

    def is_served(self, sequence: Sequence) -> bool:
        """Says whether the sequence's owner has a place already."""
        return self._places[sequence.owner] > 0

    def priority(self, sequence: Sequence) -> tuple[int, int]:
        """Returns a sort key for admission: first the owner with the fewest places, and then the oldest sequence."""
        return self._places[sequence.owner], sequence.number

    def admit(self, sequence: Sequence) -> None:
        self._running.append(sequence)
        self._places[sequence.owner] += 1

    def preempt(self) -> Sequence | None:
        """Takes out the youngest sequence of the owner with the most places, but never an owner's only one."""
        if not self.has_surplus:
            return None
        owner = self._places.most_common(1)[0][0]
        youngest = max((each for each in self._running if each.owner == owner), key=lambda each: each.number)
        self._running.remove(youngest)
        self._places[owner] -= 1
        return youngest
