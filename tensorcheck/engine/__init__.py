"""Cuts tensors into blocks, maps work over them, and merges the results in order."""
