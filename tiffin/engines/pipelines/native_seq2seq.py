"""Puts the native engine under an encoder-decoder model of transformers, whose `generate` still sets the rules."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from transformers.modeling_outputs import BaseModelOutput

from tiffin.engines import probes
from tiffin.engines.architectures.spec import Dense, Unsupported
from tiffin.engines.cpu.beams import Beams, CrossAttentionCache
from tiffin.engines.cpu.seq2seq import Seq2SeqNetwork
from tiffin.engines.cpu.shared_weights import share
from tiffin.engines.tensors import ModelTensors


class NativeSeq2Seq:
    def __init__(self, model: Any, network: Seq2SeqNetwork, threads: int, bits: int) -> None:
        """Checks the engine and then takes the model over. If this raises, the model is unchanged."""
        self.network, tensors = network, ModelTensors(model)
        self._last: tuple[torch.Tensor, CrossAttentionCache] | None = None
        self._check(model, probes.QUANTIZED_TOLERANCES.get(bits, 1e-3))
        # The model adds such a bias itself, so its module must not.
        head = network.decoder.spec.head
        outside = {step.name for step in head.steps if isinstance(step, Dense) and step.outside_bias}
        for name, matrix in network.matrices.items():
            share(tensors.find(name), replace(matrix, bias=0 * matrix.bias) if name in outside else matrix, threads)
        model.get_encoder().forward = self._encode

    def beams(self, states: torch.Tensor, mask: torch.Tensor | None, rows_each: int) -> Beams:
        """Starts decoding. The encoder's states and their mask have a row for each row of the decoder."""
        if not self._last or self._last[0] is not states:
            self._last = None
            own = zip(states[::rows_each].numpy(), _lengths(states, mask)[::rows_each], strict=True)
            self._last = states, self.network.projector.project([each[:length] for each, length in own])
        return self.network.beams(self._last[1], rows_each)

    @contextmanager
    def searching(self) -> Iterator[None]:
        threads = torch.get_num_threads()
        torch.set_num_threads(1)  # Idle threads of torch would spin and take cores from ours.
        try:
            yield
        finally:
            torch.set_num_threads(threads)
            self._last = None

    def _encode(self, input_ids: Any = None, attention_mask: Any = None, input_features: Any = None, **_: Any) -> Any:
        given, takes_audio = input_features if input_ids is None else input_ids, self.network.takes_audio
        rows = zip(given.numpy(), _lengths(given, attention_mask), strict=True)
        encoded = self.network.encode(given.numpy() if takes_audio else [ids[:length] for ids, length in rows])
        length = len(encoded[0]) if takes_audio else given.shape[1]
        states = np.zeros((len(given), length, encoded[0].shape[1]), np.float32)
        for target, own in zip(states, encoded, strict=True):
            target[: len(own)] = own
        return BaseModelOutput(last_hidden_state=torch.from_numpy(states))

    @torch.no_grad()
    def _check(self, model: Any, tolerance: float) -> None:
        config, rng = model.config, torch.Generator().manual_seed(0)
        source, target = torch.randint(
            3, min(config.vocab_size, self.network.decoder.width, 1000), (2, 1, 18), generator=rng
        )
        if self.network.takes_audio:
            source = torch.rand(1, config.num_mel_bins, 2 * config.max_source_positions, generator=rng)
        wanted = model(source, decoder_input_ids=target).logits[0, -1].numpy()
        with self.searching():
            beams = self.beams(self._encode(source)[0], None, 1)
            beams.decode(target[:, :-1].numpy())
            got = beams.decode(target[:, -1:].numpy())
        if not probes.logits_agree(got, wanted, tolerance):
            raise Unsupported("the native engine's logits differ from the model's own")


def _lengths(rows: torch.Tensor, mask: torch.Tensor | None) -> list[int]:
    """Returns each row's length without its padding, which is on the right."""
    return [rows.shape[1]] * len(rows) if mask is None else mask.sum(1).tolist()
