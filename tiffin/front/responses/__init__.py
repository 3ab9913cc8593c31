"""Writes results as JSON or as server-sent events."""
