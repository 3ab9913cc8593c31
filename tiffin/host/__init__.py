"""The model service's side."""
