"""This folder goes on the PYTHONPATH of a traced program, so that each of its Pythons loads the tracer."""
