"""Puts the native engine under an encoder-decoder model of transformers, whose `generate` still sets the rules."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput

from tiffin.engines import probes
from tiffin.engines.native import codes
from tiffin.engines.native.blueprints import Blueprint, of_seq2seq
from tiffin.engines.native.decoding import Decoding, Embed, Memorizer, Memory
from tiffin.engines.native.design import Unsupported
from tiffin.engines.native.encoding import Encoding, Sequences
from tiffin.engines.native.lending import lend
from tiffin.engines.native.matrices import Array, floats, pack
from tiffin.engines.native.program import Linear
from tiffin.engines.native.stack import Stack


class NativeSeq2Seq:
    def __init__(self, model: Any, threads: int, quantized: bool) -> None:
        """Nothing fails after the check, and before it the model is as it was."""
        encoder, decoder = model.get_encoder(), model.get_decoder()
        reading, writing = of_seq2seq(model, encoder), of_seq2seq(model, decoder)
        self._encoding = Encoding(Stack(reading.design, reading.tensors, threads, quantized, narrows=False))
        self._stack = Stack(writing.design, writing.tensors, threads, quantized, narrows=False)
        self._memorizer = Memorizer(self._stack, writing.tensors, threads, quantized)
        self._listener = _Listener(encoder, threads) if model.config.model_type == "whisper" else None
        self._embed_source = None if self._listener else _embedder(encoder)
        self._embed = _embedder(decoder)
        self._last: tuple[torch.Tensor, Memory] | None = None
        self._check(model, 0.25 if quantized else 1e-3)
        _lend_all(reading, self._encoding.stack.matrices, threads)
        _lend_all(writing, self._stack.matrices | self._memorizer.matrices, threads)
        encoder.forward = self._encode

    def decoding(self, states: torch.Tensor, mask: torch.Tensor | None, rows_each: int) -> Decoding:
        """The encoder's states and their mask have a row for each of the decoder's."""
        if not self._last or self._last[0] is not states:
            self._last = None
            own = zip(states[::rows_each].numpy(), _lengths(states, mask)[::rows_each], strict=True)
            self._last = states, self._memorizer.memorize([each[:length] for each, length in own])
        return Decoding(self._stack, self._embed, self._last[1], rows_each)

    @contextmanager
    def searching(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # its idle threads would spin against ours
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            self._last = None

    def _encode(self, input_ids: Any = None, attention_mask: Any = None, input_features: Any = None, **_: Any) -> Any:
        given = input_features if input_ids is None else input_ids
        if self._listener:
            embedded = [self._listener.embed(each) for each in given.numpy()]
        else:
            assert self._embed_source
            rows = zip(given.numpy(), _lengths(given, attention_mask), strict=True)
            embedded = [self._embed_source(ids[:length], np.arange(length)) for ids, length in rows]
        stack, lengths = self._encoding.stack, [len(each) for each in embedded]
        states = np.zeros((len(given), lengths[0] if self._listener else given.shape[1], stack.width), np.float32)
        for group in Sequences(lengths).groups():
            x, sequences = stack.rows(sum(lengths[group])), Sequences(lengths[group])
            np.concatenate(embedded[group], out=x[:, : stack.width])
            encoded = np.split(self._encoding.run(x, sequences), sequences.starts[1:])
            for target, own in zip(states[group], encoded, strict=True):
                target[: len(own)] = own
        return BaseModelOutput(last_hidden_state=torch.from_numpy(states))

    @torch.no_grad()
    def _check(self, model: Any, tolerance: float) -> None:
        config, chance = model.config, torch.Generator().manual_seed(0)
        source, target = torch.randint(3, min(config.vocab_size, self._stack.width, 1000), (2, 1, 18), generator=chance)
        if self._listener:
            source = torch.rand(1, config.num_mel_bins, 2 * config.max_source_positions, generator=chance)
        wanted = model(source, decoder_input_ids=target).logits[0, -1].numpy()
        with self.searching():
            decoding = self.decoding(self._encode(source)[0], None, 1)
            decoding.read(target[:, :-1].numpy())
            got = decoding.read(target[:, -1:].numpy())
        if not probes.logits_agree(got, wanted, tolerance):
            raise Unsupported("the native engine's logits differ from the model's own")


class _Listener:
    """Whisper's two convolutions, as products of three frames side by side."""

    def __init__(self, encoder: Any, threads: int) -> None:
        parts = ([(each.weight.transpose(1, 2).flatten(1), each.bias)] for each in (encoder.conv1, encoder.conv2))
        self._layers = [Linear(pack(each), threads, codes.GELU) for each in parts]
        self._positions = floats(encoder.embed_positions.weight)

    def embed(self, features: Array) -> Array:
        x = np.ascontiguousarray(features.T)
        for stride, layer in enumerate(self._layers, 1):
            frames = np.lib.stride_tricks.sliding_window_view(np.pad(x, ((1, 1), (0, 0))), 3, axis=0)[::stride]
            x = layer(frames.transpose(0, 2, 1).reshape(len(frames), -1))
        return x + self._positions


def _embedder(side: Any) -> Embed:
    words, learned = floats(side.embed_tokens.weight), getattr(side, "embed_positions", None)
    if learned is None:
        return lambda ids, _: words[ids]
    scale = np.float32(getattr(side.embed_tokens, "embed_scale", None) or getattr(side, "embed_scale", 1))
    scale = np.float32(1) if side.config.model_type == "whisper" else scale  # which has one, and never uses it
    places = floats(learned.weight)[getattr(learned, "offset", 0) :]
    return lambda ids, positions: words[ids] * scale + places[positions]


def _lengths(rows: torch.Tensor, mask: torch.Tensor | None) -> list[int]:
    """Padding is on the right."""
    return [rows.shape[1]] * len(rows) if mask is None else mask.sum(1).tolist()


def _lend_all(blueprint: Blueprint, matrices: dict[str, Any], threads: int) -> None:
    for name, matrix in matrices.items():
        outside = f"{name}.bias" in blueprint.others  # the model adds it itself
        lend(blueprint.modules[name], replace(matrix, bias=0 * matrix.bias) if outside else matrix, threads)
