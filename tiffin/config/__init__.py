"""Reads the settings, and the files that they name."""
