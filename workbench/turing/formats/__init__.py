"""Readers of Turing machines, one per file format."""
