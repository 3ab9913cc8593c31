"""Batches the calls of models that their library's own code runs. Nothing here shapes an export."""
