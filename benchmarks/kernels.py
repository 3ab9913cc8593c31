"""The matrix products of one decode step of SmolLM2-135M, by kernel: python -m benchmarks.kernels"""

import statistics
import time
from collections.abc import Callable
from functools import partial

import torch

from benchmarks.tables import row
from tiffin.engines.generation.native.support import keep_machine_code_in
from tiffin.settings import Settings

Product = Callable[[torch.Tensor], torch.Tensor]

_SHAPES = [(960, 576), (576, 576), (3072, 576), (576, 1536)] * 30 + [(49152, 576)]
_SEQUENCES = (1, 4, 16, 64)
_ROUNDS = 9


def plain(weight: torch.Tensor) -> Product:
    return partial(torch.nn.functional.linear, weight=weight.float())


def onednn(weight: torch.Tensor) -> Product:
    packed = torch.ops.mkldnn._reorder_linear_weight(weight.float())
    return lambda x: torch.ops.mkldnn._linear_pointwise(x, packed, None, "none", [], "")


def fbgemm(weight: torch.Tensor) -> Product:
    packed = torch.ops.quantized.linear_prepack_fp16(weight.float(), None)
    return lambda x: torch.ops.quantized.linear_dynamic_fp16(x, packed)


def torch_step(kernel: Callable[[torch.Tensor], Product]) -> Callable[[int], None]:
    products = [(kernel(torch.randn(shape).bfloat16()), shape[1]) for shape in _SHAPES]

    def step(sequences: int) -> None:
        inputs = {depth: torch.ones(sequences, depth) for _, depth in set(_SHAPES)}
        for product, depth in products:
            product(inputs[depth])

    return step


def native_step() -> Callable[[int], object]:
    """With its norms, attention and activations, which the other rows leave out."""
    keep_machine_code_in(Settings().cache_dir)

    import numpy as np
    import transformers

    from tiffin.engines.generation.blocks import BLOCK_TOKENS
    from tiffin.engines.generation.native.network import NativeNetwork
    from tiffin.engines.generation.paged import Packed

    model = transformers.AutoModelForCausalLM.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct", dtype="bfloat16")
    network = NativeNetwork(model, max(_SEQUENCES), torch.get_num_threads())

    def step(sequences: int) -> object:
        each, ones = np.arange(sequences), np.ones(sequences, np.int64)
        return network.forward(Packed(each + 100, ones - 1, each * BLOCK_TOKENS, ones, each.reshape(-1, 1), each))

    return step


def rate(step: Callable[[int], object], sequences: int) -> float:
    seconds = []
    for _ in range(_ROUNDS):
        started = time.perf_counter()
        step(sequences)
        seconds.append(time.perf_counter() - started)
    return sequences / statistics.median(seconds)


def main() -> None:
    steps = {
        "`F.linear`, float32": torch_step(plain),
        "oneDNN, packed float32": torch_step(onednn),
        "FBGEMM, packed float16": torch_step(fbgemm),
        "Tiffin's whole step": native_step(),
    }
    row("Tokens/s with sequences", *_SEQUENCES, header=True)
    for name, step in steps.items():
        row(name, *(f"{rate(step, sequences):.0f}" for sequences in _SEQUENCES))


if __name__ == "__main__":
    main()
