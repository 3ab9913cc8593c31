"""The Triton engine, which runs transformers on an NVIDIA GPU with cuBLAS and our kernels. See docs/accelerators.md."""
