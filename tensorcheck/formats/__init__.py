"""One module per file format. `table` lists them, and `discover` finds the files that a path stands for."""
