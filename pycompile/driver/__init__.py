"""Wires the stages into backends, and checks their results against eager."""
