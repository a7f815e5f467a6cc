"""`python -m workbench.counting`: record an audit of a sweep's models, or a run's development."""

import shlex
import sys
from pathlib import Path

from workbench.arguments import Parser, exit_status
from workbench.errors import InputError


def main(arguments: list[str]) -> None:
    parser = Parser(prog="python -m workbench.counting", description="Record a result that the report reads.")
    parser.add_argument("what", choices=["audit", "development"])
    parser.add_argument(
        "folder", type=Path, help="audit: a sweep's folder; development: a run with checkpoints"
    )
    parser.add_argument("--out", type=Path, required=True, help="the folder to write")
    parser.add_device()
    given = parser.parse_args(arguments)

    import pandas as pd
    from tqdm.auto import tqdm

    from workbench.counting.audit import audit_run
    from workbench.counting.checkpoints import development
    from workbench.counting.recorded import Recorded
    from workbench.counting.task import Counting
    from workbench.threads import free_threads
    from workbench.training.record import Record
    from workbench.training.runs import load_run
    from workbench.training.sweeps.results import read_sweep

    Recorded.require_room(given.out)
    if given.what == "development":
        run = load_run(given.folder, Counting, given.device)
        trained_by, table = run.record.command, free_threads()(development)(run).table
    else:
        trained_by = read_sweep(given.folder).command
        folders = [config.parent for config in sorted(given.folder.glob("runs/*/config.json"))]
        folders = [folder for folder in folders if Record.read(folder).accuracy is not None]
        if not folders:
            raise InputError(f"{given.folder} holds no finished run")
        runs = (load_run(folder, Counting, given.device) for folder in tqdm(folders, unit="model"))
        table = pd.concat(map(free_threads()(audit_run), runs), ignore_index=True)
    command = shlex.join(["python", "-m", "workbench.counting", *arguments])
    Recorded(table, command, trained_by).write(given.out)
    print(f"{given.out}: {len(table)} rows")


if __name__ == "__main__":
    sys.exit(exit_status(main, sys.argv[1:]))
