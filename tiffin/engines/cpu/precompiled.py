"""Compiles the kernels for the common x86 CPUs while an image is built, and loads the best of them at a start.

An image's build runs `python -m tiffin.engines.cpu.precompiled`. The builder's own CPU does not matter.
"""

import os
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from pathlib import Path

FOLDER = Path(__file__).parents[3] / "precompiled-kernels"  # Only an image has this folder.

_AVX2 = ("avx", "avx2", "bmi", "bmi2", "f16c", "fma", "lzcnt", "movbe")
_AVX512 = (*_AVX2, "avx512f", "avx512bw", "avx512cd", "avx512dq", "avx512vl")
# Each type has LLVM's name for its level, and its features. The fastest comes first.
CPU_TYPES = {
    "avx512-vnni": ("x86-64-v4", (*_AVX512, "avx512vnni")),
    "avx512": ("x86-64-v4", _AVX512),
    "avx2-vnni": ("x86-64-v3", (*_AVX2, "avxvnni")),
    "avx2": ("x86-64-v3", _AVX2),
}


def best_type(features: set[str]) -> str | None:
    return next((name for name, (_, needed) in CPU_TYPES.items() if features.issuperset(needed)), None)


@contextmanager
def precompiled_kernels() -> Iterator[bool]:
    """Points numba at the image's code for this CPU, if there is any. The kernels must be loaded inside the block."""
    from llvmlite.binding import get_host_cpu_features

    is_chosen = "NUMBA_CPU_NAME" in os.environ or "NUMBA_CPU_FEATURES" in os.environ
    name = FOLDER.is_dir() and not is_chosen and best_type({x for x, has in get_host_cpu_features().items() if has})
    if not name:
        yield False
        return
    # numba reads only from a folder that it can write, and a container's root may be read-only.
    with tempfile.TemporaryDirectory(prefix="tiffin-") as scratch:
        _compile_for(name, shutil.copytree(FOLDER / name, Path(scratch, name), copy_function=shutil.copyfile))
        yield True


def _compile_for(name: str, cache: Path) -> None:
    import numba

    level, features = CPU_TYPES[name]
    numba.config.CPU_NAME, numba.config.CPU_FEATURES = level, ",".join(f"+{each}" for each in features)
    numba.config.CACHE_DIR = str(cache)


def _precompile(name: str) -> None:
    """Compiles without running, since the builder may lack the instructions."""
    _compile_for(name, FOLDER / name)
    import numba

    from tiffin.engines.cpu.kernels import codes, machine

    tables = (numba.from_dtype(codes.OPERATION)[::1], numba.from_dtype(codes.OPERAND)[::1], numba.int32[:, ::1])
    machine.run.compile((*tables, numba.int64, numba.int64))  # type: ignore[attr-defined]


if __name__ == "__main__":
    if sys.argv[1:]:
        _precompile(sys.argv[1])
    else:  # numba can target only one CPU in a process.
        commands = [[sys.executable, "-m", "tiffin.engines.cpu.precompiled", name] for name in CPU_TYPES]
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            list(pool.map(subprocess.check_call, commands))
