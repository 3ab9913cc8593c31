"""The CPU's features, and the tile shapes that suit them. NUMBA_CPU_FEATURES can stand in for another CPU's."""

import platform

from numba.core.codegen import get_host_cpu_features
from numba.core.config import CPU_FEATURES

_LISTED = get_host_cpu_features() if CPU_FEATURES is None else CPU_FEATURES
FEATURES = {name[1:] for name in _LISTED.split(",") if name.startswith("+")}
IS_ARM = platform.machine() in ("aarch64", "arm64")

LANES = 16  # A vector has this many lanes on every CPU, so that sums run in the same order on all.
# A product's tile fills the registers: AVX-512 has 32 that hold a vector each, and AVX2 has 16 that hold half of one.
PANEL_VECTORS = 2 if "avx512f" in FEATURES else 1
PANEL_COLUMNS = PANEL_VECTORS * LANES
TILE_ROWS = 8 if "avx512f" in FEATURES else 6
INT8_TILE_ROWS = 6 if "avx512f" in FEATURES else 5
STRIP_COLUMNS = 16 if "avx512bw" in FEATURES else 8
STRIP_ROWS = 6 if "avx512bw" in FEATURES else 4
HAS_VNNI = bool(FEATURES & {"avx512vnni", "avxvnni"})
# x86 multiplies signed bytes by unsigned ones, so there the weights are stored with this added.
INT8_OFFSET = 128 if "avx2" in FEATURES else 0
