"""`python -m workbench compare RUN... [--checkpoints] [--task FILE.py:TASK] [--out FIGURE]`"""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

from workbench.arguments import Parser
from workbench.errors import InputError
from workbench.user_code import load_object, reported


def main(arguments: list[str]) -> None:
    parser = Parser(
        prog="python -m workbench compare",
        description="Measure runs of one task side by side, and match their heads.",
    )
    parser.add_argument("runs", nargs="+", metavar="RUN", help="run folders, shipped runs or sweep folders")
    parser.add_argument(
        "--checkpoints", action="store_true", help="measure every checkpoint, and find onsets"
    )
    parser.add_argument("--task", metavar="FILE.py:TASK", help="needed unless the runs name a built-in task")
    parser.add_argument("--measure", metavar="FILE.py:FUNCTION", help="a function of (model, task) to apply")
    parser.add_argument(
        "--out", type=Path, metavar="FIGURE", help="a PDF, SVG, PNG or HTML file, with its CSV"
    )
    parser.add_device()
    given = parser.parse_args(arguments)
    from probes.exporting import FORMATS
    from workbench.comparing import compare
    from workbench.devices import default_device

    if given.out and given.out.suffix.lower() not in FORMATS:
        raise InputError(f"--out names a figure, and must end with one of {', '.join(FORMATS)}")
    with reported(), redirect_stdout(sys.stderr), default_device(given.device):
        measure: Any = given.measure and load_object(given.measure)
        found = compare(given.runs, measure, given.checkpoints, task=given.task, device=given.device)
    tables = [table for table in (found.table, found.onsets, found.heads) if len(table)]
    print(
        f"{found.summary()}.",
        *(x.to_string(index=False, float_format="{:.3g}".format) for x in tables),
        sep="\n\n",
    )
    if given.out:
        try:
            found.export(given.out, width=5.5)
        except ValueError as error:
            raise InputError(str(error)) from None
