"""Runs the services under BentoML. No other package touches BentoML's or uvicorn's internals."""
