"""--guard: the program runs unobserved, with one check a step. A step that goes bad is replayed under the tracer."""
