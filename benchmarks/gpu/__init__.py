"""Checks the answers on a GPU, and times the server against its targets."""
