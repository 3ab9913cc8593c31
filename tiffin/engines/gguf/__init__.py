"""Serves language models from llama.cpp's GGUF files."""
