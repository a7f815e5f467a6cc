"""`python -m workbench diagnose MODEL [--task FILE.py:TASK] [--details] [--json] [--html PAGE]`"""

import argparse
import json
import sys
from contextlib import redirect_stdout
from pathlib import Path

from workbench.arguments import Parser
from workbench.commands.opening import add_model_arguments, open_model
from workbench.errors import InputError
from workbench.studies import diagnose
from workbench.user_code import reported


def main(arguments: list[str]) -> None:
    parser = Parser(
        prog="python -m workbench diagnose",
        description="Measure a model on a task, and name its algorithm where one of the studies can.",
    )
    add_model_arguments(parser)
    parser.add_argument("--details", action="store_true", help="print all the evidence, and not one screen")
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    parser.add_argument("--html", type=Path, metavar="PAGE", help="also write one page that opens offline")
    parser.add_argument("--seed", type=int, default=0, help="fixes the sequences that are drawn")
    parser.add_argument("--effort", type=float, default=1.0, help="scales their number; default: 1")
    given = parser.parse_args(arguments)
    if given.html and given.html.is_dir():
        raise InputError(f"{given.html} is a folder; name a file, such as {given.html / 'page.html'}")
    # Standard output holds the diagnosis alone, whatever a user's code prints.
    with reported(), redirect_stdout(sys.stderr):
        text = _diagnosed(given)
    print(text)


def _diagnosed(given: argparse.Namespace) -> str:
    model, task, caveat = open_model(given)
    if caveat:
        print(f"notice: {caveat}")
    from workbench.devices import default_device
    from workbench.threads import free_threads

    with default_device(given.device), free_threads():
        diagnosis = diagnose(model, task, given.seed, given.effort)
        if given.html:
            diagnosis.write_html(given.html, f"{Path(given.model).name} on {type(task).__name__}")
            print(f"wrote {given.html}")
        if given.json:
            return json.dumps(diagnosis.to_json(), indent=2, allow_nan=False)
        return diagnosis.details() if given.details else str(diagnosis)
