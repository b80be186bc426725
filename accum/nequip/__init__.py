"""What `accum.lightning.Accumulate` knows of NequIP. docs/nequip.md has the details."""
