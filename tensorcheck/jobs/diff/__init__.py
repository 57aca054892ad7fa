"""Compares two files or folders."""
