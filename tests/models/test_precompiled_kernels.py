"""An image's kernels are compiled on any x86 builder, and a start takes the best that its CPU can run."""

import json
import platform
import shutil
import subprocess
import sys

import pytest

from benchmarks.servers import ROOT
from tiffin.engines.cpu.precompiled import CPU_TYPES, best_type

HASWELL = {"avx", "avx2", "bmi", "bmi2", "cx16", "f16c", "fma", "lzcnt", "movbe", "popcnt", "sse4.2"}
SKYLAKE_SERVER = HASWELL | {"avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl"}

_START = """
import json
from types import SimpleNamespace
from tiffin.engines.cpu.support import prepare_kernels

prepare_kernels(SimpleNamespace(settings=SimpleNamespace(cache_dir=None)))
from tiffin.engines.cpu.kernels.machine import run
print(json.dumps([len(run.stats.cache_hits), len(run.stats.cache_misses)]))
"""


@pytest.mark.parametrize(
    ("features", "name"),
    [
        ({"avx", "f16c", "popcnt"}, None),  # Ivy Bridge
        (HASWELL, "avx2"),
        (HASWELL | {"avxvnni"}, "avx2-vnni"),  # Alder Lake
        (SKYLAKE_SERVER, "avx512"),
        (SKYLAKE_SERVER | {"avx512vnni"}, "avx512-vnni"),  # Cascade Lake and Zen 4
        (SKYLAKE_SERVER | {"avx512vnni", "avxvnni"}, "avx512-vnni"),  # Sapphire Rapids and Zen 5
    ],
)
def test_a_cpu_gets_its_type(features, name):
    assert best_type(features) == name


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="the kernels are precompiled only for x86")
def test_a_start_compiles_nothing(tmp_path):
    shutil.copytree(ROOT / "tiffin", tmp_path / "tiffin")
    subprocess.run([sys.executable, "-m", "tiffin.engines.cpu.precompiled"], cwd=tmp_path, check=True)
    assert {path.parts[-3] for path in tmp_path.glob("precompiled-kernels/*/*/*.nbc")} == CPU_TYPES.keys()
    assert json.loads(subprocess.check_output([sys.executable, "-c", _START], cwd=tmp_path)) == [1, 0]
