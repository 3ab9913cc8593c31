"""The engines, which load models and run their forward passes."""
