"""Batches: what they hold, and how they are cut."""
