"""The code that numba compiles, and the form of the programs that it runs."""
