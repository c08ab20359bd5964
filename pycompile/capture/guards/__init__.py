"""Guards: where values come from, what is checked of them, and which numbers are symbolic."""
