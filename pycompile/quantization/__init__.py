"""Layers with integer weights, written in plain torch. The compiler knows their arithmetic, and not their classes."""
