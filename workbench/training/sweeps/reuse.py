"""Finding the runs that a sweep's folder already holds, by their settings and whatever their names."""

import json
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from workbench.files import Damaged
from workbench.training.planning import plan as with_recipe
from workbench.training.record import Record
from workbench.training.runs import describe, task_kind, with_defaults
from workbench.training.sweeps.plan import Plan


def reusing(plan: Plan, root: Path) -> Plan:
    """The plan, with each run that `root` holds under another name going by that name.

    A name spells out the axes of the grid and the case, so it changes when the file gains an axis.
    """
    planned = {cell.run_name(seed) for cell in plan.cells for seed in cell.seeds}
    tasks = {task_kind(type(cell.task)): cell.task for cell in plan.cells}
    spare: dict[str, str] = {}
    # Of two runs with the same settings, one that has finished comes later, and is kept.
    for name, record in sorted(_records(root, planned), key=lambda found: found[1].accuracy is not None):
        if record.task_kind in tasks:
            spare[_key(with_defaults(record, tasks[record.task_kind]))] = name
    cells = []
    for cell in plan.cells:
        new = [seed for seed in cell.seeds if spare and not (root / cell.run_name(seed)).exists()]
        if new and cell.recipe.stop_at and "stop_at" not in cell.given_recipe:
            # A sweep that was begun on fixed schedules goes on with them.
            fixed = with_recipe(cell.task, cell.config, cell.given_recipe | {"stop_at": None})[1]
            earlier = describe(cell.task, cell.config, fixed)
            if any(_key(earlier.replace(seed=seed)) in spare for seed in new):
                cell = replace(cell, recipe=fixed)
        wanted = describe(cell.task, cell.config, cell.recipe) if new else None
        keys = {seed: _key(wanted.replace(seed=seed)) for seed in new if wanted}
        cells.append(
            replace(cell, names={seed: spare.pop(key) for seed, key in keys.items() if key in spare})
        )
    return replace(plan, cells=tuple(cells))


def _records(root: Path, planned: set[str]) -> list[tuple[str, Record]]:
    records = []
    for folder in sorted(root.glob("[!.]*/")):
        if folder.name not in planned:
            with suppress(Damaged):
                records.append((folder.name, Record.read(folder)))
    return records


def _key(record: Record) -> str:
    return json.dumps(record.identity(), sort_keys=True)
