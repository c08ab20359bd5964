"""The commands of `python -m pycompile`."""
