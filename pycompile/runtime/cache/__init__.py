"""The cache on disk, and bundles of it."""
