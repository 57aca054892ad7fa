"""Follows every tensor through a run's checkpoints."""
