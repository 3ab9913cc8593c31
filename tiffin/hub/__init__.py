"""Finding, downloading and reading a model's folder."""
