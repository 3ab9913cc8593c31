"""The native engine's operations agree with torch's, also when they are compiled for other CPUs."""

import os
import subprocess
import sys

import gguf
import numpy as np
import psutil
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn import functional

from benchmarks.servers import ROOT
from tiffin.config.settings import Settings
from tiffin.engines.architectures.spec import MLP, Attention, Embeddings, Layer, Norm, Spec, activation
from tiffin.engines.cpu.kernels import codes
from tiffin.engines.cpu.kernels.features import FEATURES
from tiffin.engines.cpu.support import keep_machine_code_in

keep_machine_code_in(Settings().cache_dir)

from tiffin.engines.cpu.bidirectional import BidirectionalPass, Sequences  # noqa: E402
from tiffin.engines.cpu.matrices import in_small_pages, pack  # noqa: E402
from tiffin.engines.cpu.ops import ACTIVATIONS  # noqa: E402
from tiffin.engines.cpu.program import Linear  # noqa: E402
from tiffin.engines.cpu.stack import Stack  # noqa: E402
from tiffin.engines.gguf.quants import PACKED  # noqa: E402
from tiffin.engines.gguf.tensors import StoredRows  # noqa: E402


@pytest.fixture(autouse=True, scope="module")
def helpers_for_any_work():
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("tiffin.engines.cpu.program._LONE_WORK", 0)
        yield


STORAGE = {torch.float32: codes.FLOAT32, torch.bfloat16: codes.BFLOAT16, torch.float16: codes.FLOAT16}
sizes = st.tuples(st.integers(1, 150), st.sampled_from([5, 64, 100, 1700]), st.integers(3, 100))


def dequantized(values, group):
    padded = functional.pad(values, (0, -values.shape[1] % group)).unflatten(1, (-1, group))
    top = padded.abs().amax(-1, keepdim=True)
    return ((padded * (127 / top)).round() * top / 127).flatten(1)[:, : values.shape[1]]


def on_levels(rows, depth, group):
    """Makes inputs that quantizing leaves as they are. Many pairs of levels add up to the most that they may."""
    first = torch.randint(-127, 128, (rows, -(-depth // group), group // 2))
    pairs = torch.stack([first, (first.sign() * 127 - first) * torch.randint(-1, 2, first.shape)], -1)
    pairs[:, :, 0] = torch.tensor([127, 0])
    return (pairs.flatten(2) * torch.rand(rows, first.shape[1], 1) / 50).flatten(1)[:, :depth]


@given(sizes, st.sampled_from([*STORAGE, torch.int8]), st.integers(1, 5))
def test_a_product_is_right_and_each_row_is_the_same_alone(sizes, dtype, threads):
    (rows, depth, columns), quantized = sizes, dtype == torch.int8
    torch.manual_seed(rows)
    x, weight, bias = torch.randn(rows, depth), torch.randn(columns, depth), torch.randn(columns)
    weight = dequantized(weight, depth) if quantized else weight.to(dtype).float()
    x = on_levels(rows, depth, codes.GROUP) if quantized else x
    matrix = pack([(weight, bias)], 8 * quantized)
    assert matrix.storage == STORAGE.get(dtype, codes.INT8)
    got = Linear(matrix, threads)(x.numpy())
    np.testing.assert_allclose(got, (x.double() @ weight.double().T + bias).numpy(), atol=1e-3)
    assert (Linear(matrix, 1)(x[-1:].numpy()) == got[-1]).all()
    np.testing.assert_allclose(matrix.look_up(np.arange(columns)), weight.numpy(), atol=1e-6)


@given(
    st.integers(1, 14),
    st.sampled_from([256, 768]),
    st.integers(3, 70),
    st.sampled_from(list(PACKED)),
    st.integers(1, 3),
)
def test_a_product_of_ggml_blocks_is_that_of_the_gguf_packages_weights(rows, depth, columns, kind, threads):
    rng, (weights, size) = np.random.default_rng(rows), gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[kind]]
    blocks = rng.integers(0, 256, (columns * depth // weights, size), np.uint8)
    blocks[::3] = 255 * (blocks[::3] > 20)  # The highest levels would overflow a sum of 16 bits first.
    # The scales are powers of two, so that their products with a K type's small scales are exact in float16.
    halves = {"Q6_K": [104], "Q4_0": [0], "Q5_0": [0], "Q8_0": [0]}.get(kind, [0, 1])
    blocks.view(np.float16)[:, halves] = rng.choice([-(2**-12), 2**-13, 2**-14], (len(blocks), len(halves)))
    weight = gguf.dequantize(data := blocks.reshape(columns, -1), gguf.GGMLQuantizationType[kind])
    torch.manual_seed(rows)
    x, bias = on_levels(rows, depth, codes.BLOCK).numpy(), rng.normal(size=columns)
    x[0] = np.resize([64 / 127, 63 / 127], depth)
    matrix = pack([(StoredRows(kind, data, depth), bias)])
    got = Linear(matrix, threads)(x)
    np.testing.assert_allclose(got, x @ weight.T + bias, atol=1e-3)
    assert (Linear(matrix, 1)(x[-1:]) == got[-1]).all()
    np.testing.assert_allclose(matrix.look_up(np.arange(columns)[None]), weight[None], atol=1e-7)


@pytest.mark.parametrize("sign", [1, -1])
def test_equal_inputs_times_the_largest_weights_do_not_overflow(sign):
    got = Linear(pack([(np.ones((4, 128), np.float32), None)], 8), 1)(np.full((1, 128), sign, np.float32))
    np.testing.assert_allclose(got, 128 * sign, rtol=0.01)


def test_a_first_token_takes_little_of_a_large_cache():
    before, cache = psutil.Process().memory_info().rss, in_small_pages((300, 1 << 20))
    cache[:, :1024] = 1
    assert psutil.Process().memory_info().rss - before < 30e6 and not cache[:, 1024].any()


def test_four_bits_lose_less_than_ggmls_q4_1():
    weight, kind = np.random.default_rng(0).normal(size=(40, 96)).astype(np.float32), gguf.GGMLQuantizationType.Q4_1
    ours, theirs = pack([(weight, None)], 4).look_up(np.arange(40)), gguf.dequantize(gguf.quantize(weight, kind), kind)
    assert np.linalg.norm(ours - weight) < np.linalg.norm(theirs - weight)


@pytest.mark.parametrize("bits", [0, 4, 8])
def test_a_nan_stays_in_its_own_row(bits):
    x = np.ones((3, 32), np.float32)
    x[1, 0] = np.nan
    got = Linear(pack([(np.ones((4, 32), np.float32), None)], bits), 2)(x)
    np.testing.assert_allclose(got, [[32] * 4, [np.nan] * 4, [32] * 4], rtol=0.01)


@pytest.mark.parametrize("name", ["gelu", "gelu_new", "gelu_pytorch_tanh", "relu", "silu", "swish"])
def test_activations(name):
    from transformers.activations import ACT2FN

    x = torch.cat([torch.linspace(-12, 12, 4001), torch.tensor([-1e4, 1e4, 0])])[:, None]
    got = Linear(pack([(torch.ones(1, 1), None)]), 1, ACTIVATIONS[activation(name)])(x.numpy())
    np.testing.assert_allclose(got, ACT2FN[name](x.double()).numpy(), atol=1e-6, rtol=1e-6)


@settings(max_examples=40)
@given(st.lists(st.integers(1, 200), min_size=1, max_size=5), st.sampled_from([16, 48, 64]), st.integers(1, 4))
def test_a_layer_gives_each_sequence_what_torch_gives_it_alone(lengths, head_size, threads):
    torch.manual_seed(0)
    hidden = 2 * head_size
    layer = torch.nn.TransformerEncoderLayer(hidden, 2, 40, 0, batch_first=True).eval()
    tensors = {**layer.state_dict(), "qkv.weight": layer.self_attn.in_proj_weight}
    attention = Attention(("qkv",), "self_attn.out_proj", 2, 2, head_size, head_size**-0.5)
    first, second = (Norm(name, "layer", 1e-5) for name in ("norm1", "norm2"))
    spec = Spec(hidden, Embeddings(None), (Layer(attention, first, MLP("linear1", "linear2", "relu"), second, False),))
    encoding = BidirectionalPass(Stack(spec, tensors, threads, False, wanted_only=False))

    def run(inputs):
        x = encoding.stack.rows(sum(map(len, inputs)))
        x[:, :hidden] = torch.cat(inputs).numpy()
        return encoding.run(x, Sequences(list(map(len, inputs))))

    run([torch.full((1100, hidden), torch.nan)])  # These NaNs stay behind in the cache.
    inputs = [3 * torch.randn(length, hidden) for length in lengths]
    with torch.no_grad():
        np.testing.assert_allclose(got := run(inputs), torch.cat([layer(x[None])[0] for x in inputs]), atol=1e-4)
    assert (run(inputs[-1:]) == got[-lengths[-1] :]).all()


AVX = "+64bit,+sse2,+sse3,+ssse3,+sse4.1,+sse4.2,+avx,+fma,+f16c"


@pytest.mark.parametrize(
    "features",
    [
        pytest.param("+avx2", marks=pytest.mark.slow),
        pytest.param("+avx2,+avxvnni", marks=pytest.mark.slow),
        pytest.param("+avx2,+avx512f,+avx512bw,+avx512vl", marks=pytest.mark.slow),
        pytest.param("+avx", marks=pytest.mark.slow, id="the portable code that Arm gets"),
    ],
)
def test_the_code_for_other_cpus(features):
    if not {*f"{AVX},{features}".replace("+", "").split(",")} <= FEATURES:
        pytest.skip("this CPU cannot run it")
    env = {**os.environ, "NUMBA_CPU_NAME": "x86-64", "NUMBA_CPU_FEATURES": f"{AVX},{features}"}
    command = [sys.executable, "-m", "pytest", "-q", __file__, "-k", "not other_cpus and not activations"]
    done = subprocess.run(command, cwd=ROOT, env=env, text=True, capture_output=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
