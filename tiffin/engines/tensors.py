"""Finds a description's modules and tensors in a model that a library has loaded."""

from collections.abc import Iterator, Mapping
from contextlib import suppress
from operator import attrgetter
from typing import Any

from tiffin.engines.architectures.spec import Dense


class ModelTensors(Mapping[str, Any]):
    """A model's tensors by name. A linear layer's weight always has a row for each output."""

    def __init__(self, model: Any) -> None:
        """Takes a transformers model, or a sentence-transformers model that wraps one."""
        self.transformer = next(module for module in model.modules() if hasattr(module, "base_model_prefix"))
        self._roots = (self.transformer.base_model, self.transformer, model)

    def find(self, name: str) -> Any:
        for root in self._roots:
            with suppress(AttributeError):
                if (found := attrgetter(name)(root)) is not None:
                    return found
        raise KeyError(name)

    def __getitem__(self, name: str) -> Any:
        module, _, part = name.rpartition(".")
        # GPT-2's layers store their weights the other way round.
        flipped = part == "weight" and type(self.find(module)).__name__ == "Conv1D"
        return self.find(name).T if flipped else self.find(name)

    def are_tied(self, first: str, second: str) -> bool:
        return self.find(first) is self.find(second)

    def __iter__(self) -> Iterator[str]:
        return iter(self._roots[-1].state_dict())

    def __len__(self) -> int:
        return len(self._roots[-1].state_dict())


def dense_tensors(dense: Dense, tensors: Mapping[str, Any]) -> tuple[Any, Any]:
    """Returns the weight of a head's linear layer, and its bias or None."""
    weight, bias = tensors[f"{dense.name}.weight"], tensors.get(dense.outside_bias or f"{dense.name}.bias")
    rows = list(dense.rows) or slice(None)
    return weight[rows], None if bias is None else bias.reshape(-1)[rows]
