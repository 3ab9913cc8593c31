"""Describes each family of models once, as data that every back end reads. Nothing here imports torch."""
