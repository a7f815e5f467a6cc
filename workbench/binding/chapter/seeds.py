"""The chapter's checks on more seeds. `python -m workbench.binding.chapter.seeds SWEEP OUT` records them."""

import shlex
import sys
from collections.abc import Iterable
from dataclasses import replace
from pathlib import Path
from statistics import median

import pandas as pd

from workbench.findings import Check, Finding, Section
from workbench.recorded import Recorded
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


def record(folder: str, out: str) -> None:
    from workbench.binding.chapter import seeded_sections
    from workbench.binding.task import Binding
    from workbench.training.runs import load_run
    from workbench.training.sweeps.results import RUNS, read_sweep

    Recorded.require_room(Path(out))
    sweep, tables = read_sweep(folder), []
    for seed, rows in sweep.table.groupby("seed"):
        names = rows.operation.where(rows.case == "gru", "transformer")
        runs = {
            name: load_run(Path(folder, RUNS, run), Binding)
            for name, run in zip(names, rows.run, strict=True)
        }
        tables.append(values(seeded_sections(runs), seed))
    command = shlex.join(["python", "-m", "workbench.binding.chapter.seeds", folder, out])
    Recorded(pd.concat(tables), command, sweep.command).write(Path(out))


if __name__ == "__main__":
    record(*sys.argv[1:])
