"""The Triton kernels, each with the function that launches it.

Whatever differs between steps is an argument that Triton does not specialize on. So the start compiles and checks
every variant, and no request waits for the compiler.
"""
