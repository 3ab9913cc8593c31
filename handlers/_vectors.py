"""What the handlers of dense, sparse and multi-vector embeddings share."""

import re
from collections.abc import Iterable, Iterator
from typing import Any, ClassVar, Literal

from pydantic import Field

from tiffin.engines.tokenization.tokens import Role, TokenOptions
from tiffin.errors import BadInput
from tiffin.messages import Blob, Request, TokenIds
from tiffin.runner.handler import Item, State

from ._inputs import client_extras, is_pair, spread, string, wrong_shape
from ._parameters import RoleParameters
from ._text import EncoderHandler

_FILE_URI = re.compile(r"data:[\w.+-]+/[\w.+-]+(;[\w.=-]+)*;base64,[A-Za-z0-9+/=\s]+")


class InputParameters(RoleParameters):
    modality: Literal["text", "image"] | None = None  # Infinity's clients send this.


class VectorParameters(InputParameters):
    synonyms: ClassVar = {
        **InputParameters.synonyms,
        "dimensions": "truncate_dim",
        "normalize_embeddings": "normalize",
    }

    truncate_dim: int | None = Field(None, ge=1)
    normalize: bool = False


class VectorHandler(EncoderHandler[State]):
    default_role: ClassVar[Role | None] = None

    def describe(self) -> dict[str, Any]:
        dimensions = self.facts.truncate_dim or self.facts.dimensions
        return {**super().describe(), "dimensions": dimensions, "prompts": self.facts.prompts}

    def token_options(self, parameters: RoleParameters, request: Request) -> TokenOptions:
        parameters = parameters.cutting_only_if(request.cuts_long_input or self.source.settings.tiffin_auto_truncate)
        return parameters.role_options(self.facts, self.default_role)

    def input_items(self, inputs: list[Any], parameters: InputParameters, request: Request) -> Iterator[Item]:
        require_texts(inputs, request.holds_files or parameters.modality == "image")
        return self.items(inputs, self.token_options(parameters, request))

    def require_dimensions(self, wanted: int | None) -> None:
        if wanted and self.facts.dimensions and wanted > self.facts.dimensions:
            raise BadInput(f"{wanted} dimensions were asked for, but this model has {self.facts.dimensions}")


def read_inputs(request: Request) -> tuple[list[Any], bool, dict[str, Any]]:
    """Returns the inputs, whether there was one and not a list, and the parameters."""
    given, parameters = spread(request, "sentences")
    single = isinstance(given, str | Blob)
    if not single and not isinstance(given, list):
        raise wrong_shape("inputs", given, "a string, a list of strings or an object with sentences")
    inputs: list[Any] = []
    for index, value in enumerate([given] if single else given):
        if is_pair(value) and not request.rows:  # The library embeds a pair as one text.
            inputs.append((value[0], value[1]))
        else:
            inputs.append(value if isinstance(value, TokenIds | Blob) else string(value, f"inputs[{index}]"))
    return inputs, single, {**client_extras(request), **parameters}


def require_texts(inputs: Iterable[Any], are_files: bool = False) -> None:
    for each in inputs:
        if isinstance(each, str) and _FILE_URI.fullmatch(each):
            raise BadInput("an input is a file in a data: URI, and only text can be embedded by this model")
        if are_files or isinstance(each, Blob):
            raise BadInput("an input is a file, and only text can be embedded by this model")
