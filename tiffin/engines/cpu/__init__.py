"""Transformers on a CPU, with kernels of our own that numba compiles for it. docs/architecture.md has the outline."""
