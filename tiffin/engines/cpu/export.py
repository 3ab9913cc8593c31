"""Writes a text encoder's description and tensors, for a start that loads no torch."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import TypeAdapter

from tiffin.engines.architectures.spec import Dense, Spec
from tiffin.engines.heads import describe_loaded
from tiffin.engines.model import Recipe
from tiffin.engines.tensors import ModelTensors

SPEC_FILE = "spec.json"
STORED_SPEC = TypeAdapter(Spec)


def write_network(model: Any, recipe: Recipe, folder: Path) -> None:
    """Writes the description and tensors, or raises Unsupported. The caller must still check the answers."""
    spec, tensors = describe_loaded(model, recipe), ModelTensors(model)
    # A layer of which only a few outputs are computed may have one for each word, so only those rows are stored.
    narrow = [step for step in spec.head.steps if isinstance(step, Dense) and step.rows]
    rows = {f"{step.name}.{part}": list(step.rows) for step in narrow for part in ("weight", "bias")}
    steps = tuple(replace(step, rows=()) if isinstance(step, Dense) else step for step in spec.head.steps)
    (folder / SPEC_FILE).write_bytes(STORED_SPEC.dump_json(replace(spec, head=replace(spec.head, steps=steps))))
    for name in filter(tensors.__contains__, spec.tensor_names()):
        np.save(
            folder / f"{name}.npy", tensors[name][rows.get(name, slice(None))].detach().float().contiguous().numpy()
        )
