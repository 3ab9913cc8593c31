"""Runs the toolkit's `EndpointHandler`, or the older `PreTrainedPipeline`."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from copy import deepcopy
from typing import Any

from tiffin.engines.model import ModelSource
from tiffin.errors import BadInput
from tiffin.media.source import file_bytes
from tiffin.messages import AUDIO_TYPES, IMAGE_TYPES, JSON, Request
from tiffin.runner.handler import Item

from .foreign import ForeignHandler, one_for_each, opened, serialized, their_code


class ToolkitEndpoint(ForeignHandler[str]):
    reads = "body"
    answer_types = (JSON, *IMAGE_TYPES, *AUDIO_TYPES)

    def __init__(self, source: ModelSource, theirs: Any) -> None:
        self._theirs = theirs
        self.batches = hasattr(theirs, "tiffin_batch")
        self._takes_audio = source.settings.hf_task in ("automatic-speech-recognition", "audio-classification")
        super().__init__(source)

    def prepare(self, request: Request) -> tuple[Iterable[Item], str]:
        body = request.inputs
        # The toolkit decodes base64 audio only if the body also has parameters.
        if self._takes_audio and "parameters" in body and isinstance(body.get("inputs"), str):
            with suppress(BadInput):
                body = {**body, "inputs": file_bytes(body["inputs"], "inputs")}
        return [Item(body, 1, None if self.batches else object())], request.accept

    def compute(self, items: Sequence[Item]) -> Sequence[Any]:
        if self.batches:
            # The bodies are copied, because handlers pop from them, and a batch that fails is run again in halves.
            bodies = [opened(deepcopy(item.data)) for item in items]
            results = one_for_each(lambda: self._theirs.tiffin_batch(bodies), len(bodies), "tiffin_batch")
        else:
            with their_code():
                results = [self._theirs(opened(item.data)) for item in items]
        # Each result is wrapped in a tuple, because the scheduler acts on an output that is an Item or an error.
        return [(result,) for result in results]

    def finish(self, state: str, outputs: list[Any]) -> Any:
        return serialized(outputs[0][0], state)
