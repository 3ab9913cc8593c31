"""feature-extraction: a vector for each token."""

from collections.abc import Iterable
from typing import Any, ClassVar

from tiffin.engines.encoder import Floats
from tiffin.engines.model import Recipe
from tiffin.messages import Request
from tiffin.runner.handler import Item

from ._parameters import TokenizerParameters
from ._text import EncoderHandler, spread, strings, wrong_shape


class FeatureExtraction(EncoderHandler[bool]):
    tasks: ClassVar = {"feature-extraction": "Green tea"}
    recipe = Recipe("transformers", "AutoModel")

    def prepare(self, request: Request) -> tuple[Iterable[Item], bool]:
        inputs, given = spread(request, "inputs")
        nested = given.get("tokenize_kwargs") or {}
        if not isinstance(nested, dict):
            raise wrong_shape("tokenize_kwargs", nested, "an object")
        parameters = TokenizerParameters.parse({**nested, **given, "tokenize_kwargs": None})
        pads = parameters.padding not in (False, "do_not_pad")
        options = parameters.token_options(
            pad_to=(parameters.max_length or "usual_limit") if parameters.padding == "max_length" else 0,
            pad_to_multiple_of=parameters.pad_to_multiple_of if pads else None,
            padding_side=parameters.padding_side,
        )
        single = isinstance(inputs, str)
        texts = [inputs] if single else strings(inputs, "inputs", "a string or a list of strings")
        return self.items(texts, options), single

    def finish(self, state: bool, outputs: list[Floats]) -> Any:
        results = [vectors[None] for vectors in outputs]  # the pipeline keeps its batch axis
        return results[0] if state else results
