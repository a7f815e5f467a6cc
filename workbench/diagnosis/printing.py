"""A diagnosis on one screen."""

import re
import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import accumulate

from workbench.diagnosis.wording import LINE

_NEXT = (
    'Next: .write_html("page.html") draws the evidence, and .details() prints all of it. From the shell, '
    "add --html page.html or --details."
)


@dataclass(frozen=True)
class Brief:
    """An item with a line break in it, such as a formula, is shown as it is."""

    answer: str
    evidence: Sequence[str]
    failures: Sequence[str] = ()

    def blocks(self) -> list[str]:
        headed = {"Evidence": self.evidence, "Where it fails": self.failures}
        lists = ["\n".join([title, *map(bullet, items)]) for title, items in headed.items() if items]
        return [textwrap.fill(self.answer, LINE), *lists]

    def __str__(self) -> str:
        return "\n\n".join([*self.blocks(), textwrap.fill(_NEXT, LINE)])


def bullet(item: str) -> str:
    if "\n" in item:
        return textwrap.indent(item, "  ")
    return textwrap.fill(item, LINE, initial_indent="- ", subsequent_indent="  ")


def opening(text: str, lines: int = 2) -> str:
    """The first sentence, and as many more as fit."""
    starts = list(accumulate(re.split(r"(?<=\.)(?= [A-Zw])", text)))
    return [starts[0], *(start for start in starts if bullet(start).count("\n") < lines)][-1]
