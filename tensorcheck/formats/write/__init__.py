"""Writes tensor files. `writer` has the interface, and `staging` makes each write whole or absent."""
