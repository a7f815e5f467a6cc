"""The kinds of general evidence. To add one, put a file here that defines a subclass of `Evidence`."""
