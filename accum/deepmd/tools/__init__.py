"""The commands `verify` and `plot`."""
