"""Runs a tower's layers with the native engine."""

import torch

from tiffin.engines.architectures.spec import Spec
from tiffin.engines.cpu.bidirectional import BidirectionalPass, Sequences
from tiffin.engines.cpu.shared_weights import share
from tiffin.engines.cpu.stack import Stack
from tiffin.engines.tensors import ModelTensors


class NativeTower:
    def __init__(self, spec: Spec, tensors: ModelTensors, threads: int, quantized: bool, first_only: bool) -> None:
        self.precision = "int8" if quantized else "float32"
        self._pass = BidirectionalPass(Stack(spec, tensors, threads, quantized, first_only))
        self._tensors, self._threads = tensors, threads

    def run(self, states: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        stack, (count, tokens, width) = self._pass.stack, states.shape
        out = torch.empty(count, 1 if stack.wanted_only else tokens, width)
        for group in Sequences([tokens] * count).groups():
            own = lengths[group]
            x, sequences = stack.rows(len(own) * tokens), Sequences([tokens] * len(own), [(0, each) for each in own])
            x[:, :width] = states[group].detach().flatten(0, 1).float().numpy()
            out[group] = torch.from_numpy(self._pass.run(x, sequences, sequences.starts)).unflatten(0, (len(own), -1))
        return out.to(states.dtype)

    def take_weights(self) -> None:
        for name, matrix in self._pass.stack.matrices.items():
            share(self._tensors.find(name), matrix, self._threads)
