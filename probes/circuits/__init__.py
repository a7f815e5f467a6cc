"""Circuits: the edges between a transformer's parts, path patching, the search, and head roles."""
