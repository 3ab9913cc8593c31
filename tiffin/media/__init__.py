"""Decodes and encodes images and sound. Only the runner decodes them."""
