"""Readers of the files in which people keep automata. Each gives a `Sketch`."""
