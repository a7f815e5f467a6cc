"""`python -m workbench decompile MODEL [--task FILE.py:TASK] [--out DIR]`"""

import argparse
from pathlib import Path
from typing import TYPE_CHECKING

from workbench.arguments import Parser
from workbench.commands.opening import add_model_arguments, print_result

if TYPE_CHECKING:
    from torch import nn

    from workbench.task import Task


def main(arguments: list[str]) -> None:
    parser = Parser(
        prog="python -m workbench decompile",
        description="Find a short program that gives a transformer's answers, and check it.",
    )
    add_model_arguments(parser)
    parser.add_argument("--out", type=Path, metavar="DIR", help="also write program.py and its tables there")
    parser.add_argument(
        "--agreement", type=float, default=0.99, help="the share of sequences to match; default: 0.99"
    )
    given = parser.parse_args(arguments)
    print_result(given, _decompiled)


def _decompiled(given: argparse.Namespace, model: "nn.Module", task: "Task") -> str:
    from workbench.decompiler.passes import decompile
    from workbench.decompiler.saving import require_room

    if given.out:
        require_room(given.out.expanduser())
    program = decompile(model, task, given.agreement, given.seed, effort=given.effort, progress=True)
    if given.out:
        program.save(given.out)
        print(f"wrote {given.out / 'program.py'}")
    if program.doubt:
        return str(program)
    checked = program.verify(model, task, given.seed, given.effort / 4)
    return f"{program}\n\n{program.shown_ladder().to_string()}\n\n{checked.summary()}"
