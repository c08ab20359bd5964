"""`export`: a model as a shared library that needs neither Python nor torch."""
