"""Batches: their order, how they are read, and how they are cut."""
