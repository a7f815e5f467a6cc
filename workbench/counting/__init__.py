"""Contextual counting."""

from workbench.counting.task import Counting

__all__ = ["Counting"]
