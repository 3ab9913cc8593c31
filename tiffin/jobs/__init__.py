"""Offline batches: the `tiffin batch` command, and OpenAI's /v1/batches."""
