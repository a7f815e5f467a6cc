"""`python -m workbench.binding SWEEP OUT`: record the chapter's checks on a sweep's seeds."""

import shlex
import sys
from pathlib import Path

import pandas as pd

from workbench.arguments import Parser, exit_status
from workbench.binding.chapter import seeded_sections, seeds
from workbench.binding.task import Binding
from workbench.recorded import Recorded
from workbench.training.runs import load_run
from workbench.training.sweeps.results import RUNS, read_sweep


def main(arguments: list[str]) -> None:
    parser = Parser(prog="python -m workbench.binding", description="Record a result that the report reads.")
    parser.add_argument("sweep", type=Path, help="the folder that data/sweeps/binding.toml was run into")
    parser.add_argument("out", type=Path, help="the folder to write")
    given = parser.parse_args(arguments)
    Recorded.require_room(given.out)
    sweep, tables = read_sweep(given.sweep), []
    for seed, rows in sweep.table.groupby("seed"):
        names = rows.operation.where(rows.case == "gru", "transformer")
        runs = (load_run(given.sweep / RUNS / run, Binding) for run in rows.run)
        tables.append(seeds.values(seeded_sections(dict(zip(names, runs, strict=True))), seed))
    command = shlex.join(["python", "-m", "workbench.binding", *arguments])
    Recorded(pd.concat(tables), command, sweep.command).write(given.out)


if __name__ == "__main__":
    sys.exit(exit_status(main, sys.argv[1:]))
