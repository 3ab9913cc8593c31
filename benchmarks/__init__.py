"""Compares Tiffin with its peers. `python -m benchmarks --help` lists the options."""
