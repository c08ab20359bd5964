"""Decodes and encodes bytecode. Only this package knows how the versions of Python differ."""
