"""Handlers that run a repository's own serving code."""
