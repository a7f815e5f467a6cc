"""The chapter's checks on more seeds. `python -m workbench.binding` records them."""

from collections.abc import Iterable
from dataclasses import replace
from statistics import median

import pandas as pd

from workbench.findings import Check, Finding, Section
from workbench.shipped import DATA

FOLDER = DATA / "binding" / "seeds"


def with_other_seeds(section: Section, others: pd.DataFrame) -> Section:
    """Each check becomes the median of its own value and those in `others`, which `values` made."""

    def pooled(claim: str, checks: tuple[Check, ...]) -> tuple[Check, ...]:
        rows = others[others.claim == claim]
        each = [(check.value, *rows.value[rows.quantity == check.quantity]) for check in checks]
        return tuple(
            replace(check, value=median(seeds), seeds=seeds) if len(seeds) > 1 else check
            for check, seeds in zip(checks, each, strict=True)
        )

    items = tuple(
        replace(item, checks=pooled(item.claim, item.checks), premises=pooled(item.claim, item.premises))
        if isinstance(item, Finding)
        else item
        for item in section.items
    )
    return replace(section, items=items)


def values(sections: Iterable[Section], seed: int) -> pd.DataFrame:
    findings = [item for section in sections for item in section.items if isinstance(item, Finding)]
    rows = [(seed, f.claim, check.quantity, check.value) for f in findings for check in f.checks + f.premises]
    return pd.DataFrame(rows, columns=["seed", "claim", "quantity", "value"])
