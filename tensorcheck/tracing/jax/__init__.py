"""The tracer's back end for JAX. Compiled code stays compiled, and only its results are screened.

A call that returns a NaN or Inf is run again, equation by equation, to find where that was born.
"""
