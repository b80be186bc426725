"""Runs a plan: pieces of a batch, pieces of a layer, and the one retry."""
