"""Finds, downloads and reads a model's folder."""
