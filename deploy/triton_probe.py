"""Runs inside the CUDA image for deploy/check.py. It needs no GPU, and fails unless Triton can compile there."""

import tempfile
from pathlib import Path

import triton
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia import driver
from triton.compiler import ASTSource
from triton.runtime.build import _build


@triton.jit
def _double(x: tl.tensor) -> None:
    places = x + tl.arange(0, 128)
    tl.store(places, 2 * tl.load(places))


if __name__ == "__main__":
    binary = triton.compile(ASTSource(_double, {"x": "*fp16"}), GPUTarget("cuda", 90, 32)).asm["cubin"]
    # Triton also compiles its bridge to the driver, which takes a C compiler and Python's headers.
    with tempfile.TemporaryDirectory() as folder:
        source = str(Path(driver.__file__).with_name("driver.c"))
        bridge = Path(_build("cuda_utils", source, folder, [], driver.include_dirs, [], [])).stat().st_size
    print(f"Triton {triton.__version__} made a kernel of {len(binary)} bytes for sm_90, and a bridge of {bridge} bytes")
