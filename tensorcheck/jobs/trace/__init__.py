"""Follows the NaN and Inf of a running program, from the events of core/trails.py."""
