"""Builds the OpenAPI document that /docs shows."""
