"""Runs a tower's layers with the native engine."""

from dataclasses import replace

import numpy as np
import torch

from tiffin.engines.architectures.spec import Spec
from tiffin.engines.cpu.bidirectional import BidirectionalPass, Sequences
from tiffin.engines.cpu.shared_weights import share
from tiffin.engines.cpu.stack import Stack
from tiffin.engines.tensors import ModelTensors


class NativeTower:
    def __init__(self, spec: Spec, tensors: ModelTensors, threads: int, bits: int, first_only: bool) -> None:
        self.precision = f"int{bits}" if bits else "float32"
        self._tensors, self._threads = tensors, threads
        self._stacks = [
            Stack(replace(spec, layers=(layer,)), tensors, threads, bits, first_only and layer is spec.layers[-1])
            for layer in spec.layers
        ]
        for stack in self._stacks:
            stack.program.scratch = self._stacks[0].program.scratch
        self._pass = BidirectionalPass(self._stacks[0])

    def run(self, layer: int, states: torch.Tensor, lengths: list[int]) -> torch.Tensor:
        self._pass.stack = stack = self._stacks[layer]
        count, tokens, width = states.shape
        x, firsts = stack.rows(count * tokens), []
        x.reshape(count, tokens, -1)[..., :width] = states.detach().float().numpy()
        for group in Sequences([tokens] * count).groups():
            sequences = Sequences([tokens] * len(own := lengths[group]), [(0, each) for each in own])
            firsts.append(self._pass.run(x[group.start * tokens : group.stop * tokens], sequences, sequences.starts))
        out = np.concatenate(firsts) if stack.wanted_only else x[:, :width]
        return torch.from_numpy(out).unflatten(0, (count, -1)).to(states.dtype)

    def take_weights(self) -> None:
        for stack in self._stacks:
            for name, matrix in stack.matrices.items():
                share(self._tensors.find(name), matrix, self._threads)
