"""Automata: their algebra, transformers that simulate them exactly, and the shortcuts that training finds."""

import lazy_loader

# The public names are in `__init__.pyi`. They load on first use, so that help does not wait for torch.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
