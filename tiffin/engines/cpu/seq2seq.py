"""An encoder-decoder model on the native engine. This imports no torch."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tiffin.engines.architectures.spec import Spec
from tiffin.engines.cpu.beams import Beams, CrossAttentionCache, CrossAttentionProjector
from tiffin.engines.cpu.bidirectional import BidirectionalPass, Sequences
from tiffin.engines.cpu.embedders import SoundEmbedder, TokenEmbedder
from tiffin.engines.cpu.matrices import Array
from tiffin.engines.cpu.stack import Stack


class Seq2SeqNetwork:
    def __init__(self, specs: Sequence[Spec], tensors: Mapping[str, Any], threads: int, bits: int) -> None:
        encoder, decoder = specs
        self._encoding = BidirectionalPass(Stack(encoder, tensors, threads, bits, wanted_only=False))
        self.decoder = Stack(decoder, tensors, threads, bits, False, [range(len(decoder.layers))])
        self.projector = CrossAttentionProjector(self.decoder, tensors, threads, bits)
        self.matrices = self._encoding.stack.matrices | self.decoder.matrices | self.projector.matrices
        self.takes_audio = bool(encoder.embeddings.convolutions)
        self._source_embedder = (
            SoundEmbedder(encoder.embeddings, tensors, threads)
            if self.takes_audio
            else TokenEmbedder(encoder.embeddings, tensors)
        )
        self._embedder = TokenEmbedder(decoder.embeddings, tensors)

    def encode(self, sources: Sequence[Array]) -> list[Array]:
        """Takes spectrograms, or token ids without padding, and returns the encoder's states for each."""
        embedder, stack = self._source_embedder, self._encoding.stack
        if isinstance(embedder, SoundEmbedder):
            embedded = [embedder.embed(each) for each in sources]
        else:
            embedded = [embedder.embed(ids, np.arange(len(ids)), np.array([len(ids)])) for ids in sources]
        lengths, states = [len(each) for each in embedded], []
        for group in Sequences(lengths).groups():
            x, sequences = stack.rows(sum(lengths[group])), Sequences(lengths[group])
            np.concatenate(embedded[group], out=x[:, : stack.width])
            # The next run may reuse the result's memory.
            states += np.split(self._encoding.run(x, sequences).copy(), sequences.starts[1:])
        return states

    def beams(self, cross: CrossAttentionCache, rows_each: int = 1) -> Beams:
        return Beams(self.decoder, self._embedder, cross, rows_each)
