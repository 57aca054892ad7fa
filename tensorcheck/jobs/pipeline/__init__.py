"""Checks, clips and casts as steps of one streaming pipeline. `job` runs it, and `steps` has what it can do."""
