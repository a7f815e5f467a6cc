"""Hooked models, and the builder that sets their weights by hand."""
