"""Receives and checks a request's body."""
