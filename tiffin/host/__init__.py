"""Runs in a model worker, where it starts the runners and passes requests to them."""
