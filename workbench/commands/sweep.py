"""`python -m workbench sweep FILE.toml --out DIR [--task FILE.py:TASK]`"""

from pathlib import Path

from workbench.arguments import Parser, command_line
from workbench.studies import sweep
from workbench.user_code import reported


def main(arguments: list[str]) -> int:
    parser = Parser(
        prog="python -m workbench sweep", description="The same command again skips finished runs."
    )
    parser.add_argument("file", help="a sweep file, or the name of a shipped one")
    parser.add_argument("--out", required=True, metavar="DIR", help="folder for the runs and the tables")
    parser.add_argument("--task", metavar="FILE.py:TASK", help="a task of your own, set by the file's [task]")
    parser.add_argument("--scheduler", metavar="ADDRESS", help="run on this Dask scheduler's workers")
    parser.add_argument("--workers", type=int, help="runs at once; by default one per core, or six per GPU")
    parser.add_argument("--no-diagnosis", action="store_false", dest="diagnosis", help="record accuracy only")
    parser.add_device()
    given = parser.parse_args(arguments)
    with reported():
        result = sweep(**vars(given), command=command_line("sweep", *arguments))
    print(result)
    if (result.table["status"] == "finished").any():
        best = result.best.dropna()
        folder, mechanism = Path(given.out, "runs", best["run"]), best.get("mechanism", "not diagnosed")
        print(f"Best: {folder} ({best['accuracy']:.2%}, {mechanism})")
    return int((result.table["status"] == "failed").any())
