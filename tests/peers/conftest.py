"""These tests need the `peers` extra, and import it outright: nothing here is ever skipped."""

import os

os.environ["KERAS_BACKEND"] = "jax"
