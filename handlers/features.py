"""Serves feature-extraction, which gives a vector for each token."""

from collections.abc import Iterable
from typing import Any, ClassVar, NamedTuple

from tiffin.engines.encoder import Floats
from tiffin.engines.model import Recipe
from tiffin.messages import Request
from tiffin.runner.handler import Item

from ._inputs import client_extras, spread, strings, unlisted
from ._parameters import TokenizerParameters
from ._text import EncoderHandler


class FeatureParameters(TokenizerParameters):
    groups = ("tokenize_kwargs",)


class FeatureState(NamedTuple):
    single: bool
    compat: bool


class FeatureExtraction(EncoderHandler[FeatureState]):
    tasks: ClassVar = {"feature-extraction": "Green tea"}
    parameters = FeatureParameters
    recipe = Recipe("transformers", "AutoModel")

    def prepare(self, request: Request) -> tuple[Iterable[Item], FeatureState]:
        inputs, given = spread(request, "inputs")
        parameters = FeatureParameters.parse({**client_extras(request), **given})
        pads = parameters.padding not in (False, "do_not_pad")
        options = parameters.cutting_only_if(self.source.settings.tiffin_auto_truncate).token_options(
            pad_to=(parameters.max_length or "default_limit") if parameters.padding == "max_length" else 0,
            pad_to_multiple_of=parameters.pad_to_multiple_of if pads else None,
            padding_side=parameters.padding_side,
        )
        single = isinstance(inputs, str)
        texts = [inputs] if single else strings(inputs, "inputs", "a string or a list of strings")
        return self.items(texts, options), FeatureState(single, request.compat)

    def finish(self, state: FeatureState, outputs: list[Floats]) -> Any:
        # The pipeline keeps its batch axis.
        return unlisted(outputs if state.compat else [vectors[None] for vectors in outputs], state.single)
