"""Runs passes: the pieces of a batch, the pieces of a layer, and again if memory runs out."""
