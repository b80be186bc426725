"""Reads and checks a training input."""
