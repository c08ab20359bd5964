"""Handlers for Python's builtins and standard library."""
