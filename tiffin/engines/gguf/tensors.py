"""Reads a GGUF model's tensors under transformers' names, as they are stored. This imports no torch."""

import logging
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from tiffin.engines.gguf.quants import PACKED, Array
from tiffin.hub.files import read_json
from tiffin.hub.gguf import GGUF_INDEX

logger = logging.getLogger(__name__)

_FLOAT_KINDS = {"F32", "F16", "BF16"}


def is_gguf(folder: Path) -> bool:
    return (folder / GGUF_INDEX).is_file()


@dataclass(frozen=True)
class StoredRows:
    """A matrix whose rows are still in one of GGML's types. numpy reads it as float32."""

    kind: str
    data: Array  # This has each row's bytes.
    depth: int

    @property
    def shape(self) -> tuple[int, int]:
        return len(self.data), self.depth

    @property
    def storage(self) -> int | None:
        """Names the native engine's storage that keeps it packed, if there is one."""
        return PACKED[self.kind][0] if self.kind in PACKED else None

    def levels_and_halves(self) -> tuple[Array, Array]:
        _, size, read = PACKED[self.kind]
        levels, halves = read(self.data.reshape(-1, size))
        return levels.reshape(self.shape), np.stack([each.reshape(len(self), -1) for each in halves], axis=2)

    def __len__(self) -> int:
        return len(self.data)

    def __getitem__(self, rows: Any) -> "StoredRows":
        return replace(self, data=self.data[rows])

    def __array__(self, dtype: Any = None, copy: Any = None) -> Array:
        from gguf import GGMLQuantizationType, dequantize

        values = dequantize(self.data, GGMLQuantizationType[self.kind])
        # Sixteen bits hold an unpacked type in half the memory, and lose far less than its quantizer did.
        return values if self.kind in {*_FLOAT_KINDS, *PACKED} else values.astype(np.float16).astype(np.float32)


class GgufTensors(Mapping[str, Any]):
    """Each read copies from the file, so that no page of a tensor that has been packed stays in the process."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._index: dict[str, dict[str, Any]] = read_json(folder / GGUF_INDEX, {})
        self.kinds = {each["kind"] for each in self._index.values()}

    @property
    def are_packed(self) -> bool:
        return bool(self.kinds & PACKED.keys())

    def log_unpacked(self, by_native_engine: bool) -> None:
        if kinds := sorted(self.kinds - _FLOAT_KINDS - (PACKED.keys() if by_native_engine else set())):
            reason = "the native engine cannot keep them packed" if by_native_engine else "torch loads this model"
            logger.info("Unpacking the weights in %s, which then take more memory: %s", ", ".join(kinds), reason)

    def are_tied(self, first: str, second: str) -> bool:
        return self._index[first] == self._index[second]

    def __getitem__(self, name: str) -> Any:
        entry = self._index[name]
        data, shape = (
            np.fromfile(self._folder / entry["file"], np.uint8, entry["size"], offset=entry["offset"]),
            entry["shape"],
        )
        order: Array = slice(None)
        if size := entry["head_size"]:
            order = np.arange(shape[0]).reshape(-1, size // 2, 2).swapaxes(1, 2).ravel()
        if len(shape) == 1:
            return np.asarray(StoredRows(entry["kind"], data[None], shape[0]))[0, order] - entry["added"]
        return StoredRows(entry["kind"], data.reshape(shape[0], -1)[order], shape[1])

    def __contains__(self, name: object) -> bool:
        return name in self._index

    def __iter__(self) -> Iterator[str]:
        return iter(self._index)

    def __len__(self) -> int:
        return len(self._index)
