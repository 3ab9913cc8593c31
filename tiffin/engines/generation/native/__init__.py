"""A whole step of a language model as machine code for the CPU at hand, compiled by numba."""
