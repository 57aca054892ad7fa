"""The tracer's back end for NumPy, SciPy, pandas and Python's own numbers.

Compiled code and `np.errstate` raise no flag that could be listened to. So the user's modules are rewritten as they are
loaded, and each operator, call and subscript in them shows its result to the tracer. Libraries are left as they are.
"""
