"""Transformers on an NVIDIA GPU, with cuBLAS and our own Triton kernels. docs/accelerators.md has the outline."""
