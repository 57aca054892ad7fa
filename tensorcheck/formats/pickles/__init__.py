"""Pickles, read with inert stand-ins: nothing that a file names is ever imported or called."""
