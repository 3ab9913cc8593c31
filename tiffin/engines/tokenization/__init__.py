"""Turns text into the token ids that a model expects."""
