"""Serves a Router model, whose queries and documents go through modules of their own."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from tiffin.engines.encoder import Encoded, Encoder, Floats
from tiffin.engines.tokenization.tokens import Role, Text, TokenOptions
from tiffin.errors import BadInput


class RoutedEncoder:
    def __init__(self, encoders: Mapping[str, Encoder], engine: str) -> None:
        """Takes the encoder of each role that has a route. The role "" is for an input that names none."""
        self._encoders, self.engine = encoders, engine
        longest = max(encoders.values(), key=lambda each: each.facts.max_tokens).facts
        levels = {each.facts.batching for each in encoders.values()}
        self.facts = replace(longest, batching=next(each for each in ("none", "equal", "any") if each in levels))

    def of(self, role: Role | None) -> Encoder:
        if (role or "") not in self._encoders:
            choices = " or ".join(each or "left out" for each in self._encoders)
            raise BadInput(f"this model routes its inputs, and input_type must be {choices}")
        return self._encoders[role or ""]

    def encode(self, text: Text, options: TokenOptions) -> Encoded:
        encoder = self.of(options.role)
        encoded = encoder.encode(text, options)
        return encoded._replace(data=(encoder, encoded.data), key=(id(encoder), encoded.key))

    def run(self, batch: Sequence[tuple[Encoder, Any]]) -> list[Floats]:
        return batch[0][0].run([data for _, data in batch])
