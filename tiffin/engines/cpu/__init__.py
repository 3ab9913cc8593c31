"""The native engine, which runs transformers on a CPU with kernels that numba compiles. See docs/architecture.md."""
