"""Runs models in torch, as the reference libraries load them."""
