"""Splits a chat model's text into its reasoning, its answer and its tool calls, as the text arrives."""
