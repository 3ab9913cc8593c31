"""Runs Whisper on batches of windows."""
