"""Arithmetic on blocks of values. Nothing here knows about files."""
