"""A gradient checker that needs no tuning. docs/numerics.md describes its method."""
