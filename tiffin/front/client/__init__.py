"""The way from the front to the model service."""
