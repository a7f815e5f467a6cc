"""`python -m workbench.report [STUDY ...] [--run RUN [--task FILE.py:TASK]] [--out DIR] [--device DEVICE]`"""

import sys
from contextlib import redirect_stdout
from pathlib import Path

from workbench.arguments import Parser, exit_status
from workbench.errors import InputError, unknown
from workbench.studies import STUDIES
from workbench.user_code import reported


def main(arguments: list[str]) -> int:
    parser = Parser(prog="python -m workbench.report", description="Analyse runs and write an HTML report.")
    parser.add_argument(
        "studies", nargs="*", metavar="STUDY", help=f"any of {', '.join(STUDIES)}; default: all"
    )
    parser.add_argument("--run", help="report on this run folder or shipped run")
    parser.add_argument("--task", metavar="FILE.py:TASK", help="the run's task, if it is your own")
    parser.add_argument(
        "--out",
        type=Path,
        default=Path("report"),
        metavar="DIR",
        help="the report to add to; default: report",
    )
    parser.add_argument("--fresh", action="store_true", help="compute every page, even if it is cached")
    parser.add_device()
    given = parser.parse_intermixed_args(arguments)
    if given.task and not given.run:
        raise InputError("--task names the task of a run: pass --run RUN as well")
    names = list(dict.fromkeys(name.lower() for name in given.studies or ([] if given.run else STUDIES)))
    for name in names:
        if name not in STUDIES:
            raise unknown("study", name, STUDIES)
    from workbench.devices import default_device
    from workbench.report.build import build_report
    from workbench.report.bundle import STANDALONE

    with default_device(given.device), reported(), redirect_stdout(sys.stderr):
        failed = build_report(names, given.run, given.out, given.fresh, given.task)
    print(given.out / "index.html")
    if given.run:
        print(f"to send as one file: {given.out / STANDALONE}", file=sys.stderr)
    return int(bool(failed))


if __name__ == "__main__":
    sys.exit(exit_status(main, sys.argv[1:]))
