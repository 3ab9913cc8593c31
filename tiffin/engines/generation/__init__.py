"""Generates text with a causal language model, for many callers at once."""
