"""`accum mace`: MACE's own training, with each batch run in pieces. docs/mace.md has the flags."""
