"""Remembers that a model which generates has passed its check on the native engine, so later starts need no torch."""

import json
import logging
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

from pydantic import BaseModel

from tiffin.engines.architectures.families import Role, families
from tiffin.engines.architectures.spec import Spec, Unsupported
from tiffin.engines.choice import reason_against_native
from tiffin.engines.cpu.support import prepare_kernels
from tiffin.engines.exports.cache import BAKED_CACHE, cache_key
from tiffin.engines.exports.checkpoint import Place, locate
from tiffin.engines.gguf.tensors import is_gguf
from tiffin.engines.model import ModelSource
from tiffin.engines.tokenization.parts import class_path
from tiffin.engines.tokenization.tokens import TokenizerPath
from tiffin.hub.files import read_json
from tiffin.system.folders import build_once

logger = logging.getLogger(__name__)

CHECKS = "checks"  # This is the name of their folder in the cache.
_FILE = "passed.json"


class PassedCheck(BaseModel):
    specs: list[Spec]
    places: dict[str, Place]
    tokenizer_class: TokenizerPath | None
    facts: dict[str, Any]  # The handler would otherwise read these from the library's model.


class CheckCache:
    def __init__(self, source: ModelSource, role: Role) -> None:
        self._source = source
        self._key: Path | None = None
        self._located: dict[str, Any] | None = None
        # Hashing a large model takes seconds, so it is not done for one that the native engine cannot run.
        is_described = read_json(source.weights / "config.json", {}).get("model_type") in families(role)
        if is_described and not (source.base or source.static_shape or reason_against_native(source)):
            self._key = Path(CHECKS, cache_key(source, (role, source.bits), ("cuda", "neuron")))

    def read(self) -> PassedCheck | None:
        """Returns an earlier start's check, if there is one and the kernels run on this machine."""
        source = self._source
        roots = (source.folder / BAKED_CACHE, source.settings.cache_dir)
        found = next(filter(None, (_parsed(root / self._key) for root in roots if self._key)), None)
        if found:
            with suppress(Unsupported):
                prepare_kernels(source)
                return found
        return None

    def locate(self, specs: list[Spec], loaded: Mapping[str, Any]) -> None:
        """Finds the library's tensors in the model's files. Call it before they are packed."""
        names = (name for spec in specs for name in spec.tensor_names())
        if is_gguf(self._source.weights):  # Its folder has an index of its own.
            self._located = {"specs": specs, "places": {}}
        elif self._key and (places := locate(self._source.weights, names, loaded)):
            self._located = {"specs": specs, "places": places}

    def write(self, tokenizer: Any, facts: dict[str, Any]) -> None:
        if not (self._key and self._located):
            return
        passed = PassedCheck(**self._located, tokenizer_class=class_path(tokenizer), facts=facts)
        folder, text = self._source.settings.cache_dir / self._key, json.dumps(passed.model_dump(), default=str)

        def build() -> None:
            (folder / _FILE).write_text(text)

        try:
            build_once(folder, build, lambda _: bool(_parsed(folder)))
        except OSError as error:
            logger.warning("Cannot keep the model's check (%s); set TIFFIN_CACHE_DIR to start faster", error)


def _parsed(folder: Path) -> PassedCheck | None:
    with suppress(OSError, ValueError):
        return PassedCheck.model_validate_json((folder / _FILE).read_bytes())
    return None
