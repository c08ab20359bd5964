"""Passes over loop nests, shared by all targets."""
