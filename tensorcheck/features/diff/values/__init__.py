"""Pairs tensors by their contents. Sketches propose a pair and its layout, and the full comparison decides."""
