"""Runs passes at real models' shapes with no card, and compiles each kernel that they launch instead of running it.

It needs a process in which Triton's interpreter is off. It prints each kernel's name, target and shared memory.
"""

import json
import sys

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource, make_backend
from triton.runtime.jit import JITFunction, create_function_from_signature

from tiffin.engines.architectures.spec import Norm
from tiffin.engines.cuda.kernels import attention, rows, sampling
from tiffin.engines.cuda.kernels.attention import BatchLayout, Heads, Scoring, attend
from tiffin.engines.cuda.kernels.kv_write import Positioning, write_kv

CAPABILITIES = (80, 89, 90)


def compile_instead(kernel, *arguments, grid, warmup, **named):
    """Triton's own binder finds the types, constants and alignments, as it does at a launch."""
    for capability in CAPABILITIES:
        target = GPUTarget("cuda", capability, 32)
        backend = make_backend(target)
        bound = create_function_from_signature(kernel.signature, kernel.params, backend)(*arguments, **named)
        options, signature, constants, attributes = kernel._pack_args(backend, named, *bound)
        built = triton.compile(ASTSource(kernel, signature, constants, attributes), target, options.__dict__)
        print(json.dumps([kernel.__name__, capability, built.metadata.shared]), flush=True)


def decoder(dtype, heads, hidden, vocabulary=0, head_norms=False, **scoring):
    x, numbers = torch.zeros(64, hidden, dtype=dtype), torch.zeros(4096, dtype=torch.int32)
    widths = [count * heads.size for count in (heads.queries, heads.kv, heads.kv)]
    qkv, cache = x.new_zeros(64, sum(widths)).split(widths, 1), x.new_zeros(2, 16, widths[1])
    norms = [x.new_zeros(heads.size) if head_norms else None] * 2
    queries = write_kv(qkv, cache, numbers, numbers, heads, Positioning(torch.zeros(8, heads.size), *norms))
    for spans, decodes in ((1, True), (256, True), (4, False)):
        layout = BatchLayout(numbers[: 5 * spans], numbers, numbers, decodes)
        attend(queries, *cache, heads, layout, Scoring(0.1, None, 0, **scoring))
    if vocabulary:
        rows.normalize(x, x, x[0], None, Norm("", "rms", 1e-6), keeps_sum=True)
        rows.activate(x.new_zeros(2, 7 * hidden), "silu", gated=True)
        sampling.draw(numbers, torch.zeros(1, vocabulary), numbers, numbers, 1)


def encoder(dtype, heads, activation, pooling, bias=None):
    x, numbers = torch.zeros(64, heads.queries * heads.size, dtype=dtype), torch.zeros(20, dtype=torch.int32)
    qkv = x.repeat(1, 3).chunk(3, 1)
    attend(*qkv, heads, BatchLayout(numbers, numbers, None, False), Scoring(0.1, None, None, distance_bias=bias))
    rows.normalize(x, x, x[0], x[0], Norm("", "layer", 1e-6), keeps_sum=False)
    rows.activate(x.repeat(1, 4), activation, gated=False)
    rows.pool(x, numbers, pooling)


def common():
    decoder(torch.bfloat16, Heads(16, 8, 128), 1024, 151936, head_norms=True)  # Qwen3-0.6B
    encoder(torch.float16, Heads(12, 12, 64), "gelu", "mean")  # BERT-base


def others():
    decoder(torch.float16, Heads(32, 8, 128), 4096, 50257)
    for dtype in (torch.bfloat16, torch.float32):
        decoder(dtype, Heads(8, 4, 256), 2304, soft_cap=50.0)  # Gemma 2
        decoder(dtype, Heads(64, 8, 64), 2880, sinks=torch.zeros(64, dtype=dtype))  # gpt-oss
        decoder(dtype, Heads(32, 1, 256), 1024)  # These two are the largest tiles that are accepted.
        decoder(dtype, Heads(64, 1, 128), 1024)
    decoder(torch.float32, Heads(32, 8, 128), 4096)
    encoder(torch.float16, Heads(12, 12, 64), "quick_gelu", "sum")  # CLIP, and a sparse model's pooling
    x = torch.zeros(64, 768, dtype=torch.float16)
    rows.normalize(x, None, x[0].float(), None, Norm("", "scale", 0), keeps_sum=True)  # DINOv2
    numbers = torch.zeros(20, dtype=torch.int32)
    attend(
        x, x, x, Heads(3, 3, 256), BatchLayout(numbers, numbers, numbers, False, numbers), Scoring(0.1, 511, 0)
    )  # Gemma 3's images
    decoder(torch.bfloat16, Heads(32, 32, 80), 2560)
    encoder(torch.float32, Heads(12, 12, 64), "tanh_gelu", "max", torch.zeros(12, 257))  # MPNet
    encoder(torch.float16, Heads(12, 12, 32), "relu", "max", torch.zeros(12, 257))


if __name__ == "__main__":
    JITFunction.run = compile_instead
    attention._processors = lambda _: 132
    globals()[sys.argv[1]]()
