"""A training run, the same for every trainer."""
