"""Handlers for those of torch's functions that cannot simply be recorded."""
