"""The activation store: its keys, its files and their memory maps."""
