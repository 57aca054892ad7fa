"""One folder a format. `table` lists them, and `discover` finds the files that a path stands for."""
