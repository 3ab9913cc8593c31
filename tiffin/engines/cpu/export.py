"""Writes a text encoder's description and tensors, for a start that loads no torch."""

from pathlib import Path
from typing import Any

import numpy as np

from tiffin.engines.cpu.matrices import floats
from tiffin.engines.cpu.text_model import SPEC_FILE, STORED_SPEC
from tiffin.engines.heads import describe_loaded
from tiffin.engines.model import Recipe
from tiffin.engines.tensors import ModelTensors


def write_network(model: Any, recipe: Recipe, folder: Path) -> None:
    """Writes the description and tensors, or raises Unsupported. The caller must still check the answers."""
    spec, tensors = describe_loaded(model, recipe), ModelTensors(model)
    (folder / SPEC_FILE).write_bytes(STORED_SPEC.dump_json(spec))
    for name in filter(tensors.__contains__, spec.tensor_names()):
        np.save(folder / f"{name}.npy", np.ascontiguousarray(floats(tensors[name])))
