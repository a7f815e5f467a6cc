"""`python -m workbench diagnose MODEL [--task FILE.py:TASK] [--details] [--json] [--html PAGE]`"""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.arguments import Parser
from workbench.commands.opening import add_model_arguments, print_result
from workbench.errors import InputError
from workbench.studies import diagnose

if TYPE_CHECKING:
    from torch import nn

    from workbench.task import Task


def main(arguments: list[str]) -> None:
    parser = Parser(
        prog="python -m workbench diagnose",
        description="Measure a model on a task, and name its algorithm where one of the studies can.",
    )
    add_model_arguments(parser)
    parser.add_argument("--details", action="store_true", help="print all the evidence, and not one screen")
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    parser.add_argument("--html", type=Path, metavar="PAGE", help="also write one page that opens offline")
    given = parser.parse_args(arguments)
    if given.html and given.html.is_dir():
        raise InputError(f"{given.html} is a folder; name a file, such as {given.html / 'page.html'}")
    print_result(given, _diagnosed)


def _diagnosed(given: argparse.Namespace, model: "nn.Module", task: "Task") -> str:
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
