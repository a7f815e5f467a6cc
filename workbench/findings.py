"""What studies produce and the report renders."""

import math
import operator
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal

import pandas as pd
import plotly.graph_objects as go

Verdict = Literal["reproduced", "partly", "not reproduced", "not tested at this scale"]
_RELATIONS = {"≥": operator.ge, "≤": operator.le, ">": operator.gt, "<": operator.lt}


@dataclass(frozen=True)
class Check:
    """A measurement and the bar it must clear, such as `Check("Best accuracy", 0.97, "≥", 0.9)`."""

    quantity: str
    value: float
    relation: Literal["≥", "≤", ">", "<"]
    threshold: float
    format: str = ".1%"
    out_of: int | None = None
    """For a count, the number of cases."""
    seeds: tuple[float, ...] = ()
    """For a median, the value on each seed."""

    @property
    def passed(self) -> bool:
        return bool(_RELATIONS[self.relation](self.value, self.threshold))

    @property
    def measured(self) -> str:
        shown = "no value" if math.isnan(self.value) else f"{self.value:{self.format}}"
        return shown if self.out_of is None else f"{shown} of {self.out_of:,}"

    @property
    def rule(self) -> str:
        return f"{self.relation} {self.threshold:{self.format}}"


def all_of(quantity: str, good: Collection[bool]) -> Check:
    """The check that every case is good. With no cases, it fails."""
    return Check(quantity, sum(good), "≥", max(len(good), 1), ",d", len(good))


@dataclass(frozen=True)
class Finding:
    """A claim and its test: reproduced if every check passes, partly if some do, otherwise not.

    Every check tests the claim, and can fail. What the test only relies on is a premise.
    """

    claim: str
    checks: tuple[Check, ...]
    published: str | None = None
    """The published figure, if there is one."""
    ours: bool = False
    """The claim is this project's own, and not the paper's."""
    premises: tuple[Check, ...] = ()
    """Such as a control. They earn no credit, and if one fails the claim is not reproduced."""
    scale: tuple[Check, ...] = ()
    """What the experiment's size must allow, such as a model that learned. A failure decides nothing."""

    def __post_init__(self) -> None:
        if not self.checks:
            raise ValueError(f"the finding {self.claim!r} has no check to compute a verdict from")

    @property
    def measured(self) -> str:
        return "; ".join(f"{check.quantity}: {check.measured}" for check in self.checks)

    @property
    def tested(self) -> bool:
        return all(premise.passed for premise in (*self.premises, *self.scale))

    @property
    def verdict(self) -> Verdict:
        if not all(check.passed for check in self.scale):
            return "not tested at this scale"
        passed = [self.tested and check.passed for check in self.checks]
        return "reproduced" if all(passed) else "partly" if any(passed) else "not reproduced"


@dataclass(frozen=True)
class Figure:
    """A plot and the numbers behind it, which the bundle holds as `STUDY-NAME.csv`."""

    name: str
    plot: go.Figure
    data: pd.DataFrame
    caption: str
    recorded_by: str | None = None
    """The command that recorded the numbers. None means that they were computed for this report."""


@dataclass(frozen=True)
class Table:
    """A small table, shown as it is: format its cells first."""

    name: str
    data: pd.DataFrame
    caption: str
    recorded_by: str | None = None


@dataclass(frozen=True)
class Listing:
    """Preformatted text, such as a formula or a program."""

    text: str


@dataclass(frozen=True)
class Section:
    """Items in reading order. A string is a paragraph of plain text, in which `backticks` mark code."""

    title: str
    items: tuple[str | Finding | Figure | Table | Listing, ...]


@dataclass(frozen=True)
class Chapter:
    """One page of the report. `summary` says what was found, and also stands on the front page."""

    study: str
    title: str
    summary: str
    sections: tuple[Section, ...]
    source: str = ""
    """The work that the chapter tests: authors, title and where it appeared."""
    question: str = ""
    """What the summary answers."""

    @property
    def findings(self) -> list[Finding]:
        return [item for section in self.sections for item in section.items if isinstance(item, Finding)]
