"""Grids of runs: planned from a file, trained locally or on a cluster, and tabulated."""
