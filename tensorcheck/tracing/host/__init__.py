"""Trails of values in the host's memory: NumPy's and pandas' arrays, Python's floats, and JAX's results.

Scientists' arrays hold gaps, masks and faults side by side. So here each value has its own trail, and not each array.
"""
