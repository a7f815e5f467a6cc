"""Test whether a transformer runs a program: by its answers, its heads, its variables and swaps of them."""

from workbench.rasp.diagnosis.hypothesis import Hypothesis, check, diagnose, measure

__all__ = ["Hypothesis", "check", "diagnose", "measure"]


def examine(subject):  # type: ignore  # noqa
    return diagnose(subject.model, subject.task)
