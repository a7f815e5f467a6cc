"""Test whether a transformer runs a program: by its answers, its heads, its variables and swaps of them."""

from workbench.rasp.diagnosis.hypothesis import Hypothesis, check, diagnose, examine, measure

__all__ = ["Hypothesis", "check", "diagnose", "examine", "measure"]
