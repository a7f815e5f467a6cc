"""`python -m workbench COMMAND`. Nothing heavy is imported until a command runs."""

import sys
from importlib import import_module

from workbench.arguments import exit_status
from workbench.errors import InputError, unknown
from workbench.studies import STUDIES

COMMANDS = {
    "zoo": ("commands.zoo", "list the shipped runs"),
    "train": ("commands.train", "train a model on a task"),
    "diagnose": ("commands.diagnose", "measure a model on a task, and name its algorithm"),
    "decompile": ("commands.decompile", "find a short program that gives a transformer's answers"),
    "compare": ("commands.compare", "measure runs side by side, or through their checkpoints"),
    "sweep": ("commands.sweep", "train a grid of tasks, models, recipes and seeds"),
    "report": ("report.__main__", "write the HTML report, as `python -m workbench.report` does"),
    "cache": ("commands.cache", "list or clear the cached activations and report pages"),
} | {
    study.command[0]: (f"{study.name}.command", study.command[1])
    for study in STUDIES.values()
    if study.command
}


def main(arguments: list[str]) -> int | None:
    if not arguments:
        raise InputError(f"give a command: {', '.join(COMMANDS)} (or --help)")
    name, *rest = arguments
    if name in ("-h", "--help"):
        print("usage: python -m workbench COMMAND [--help]\n")
        print(*(f"  {command:<11}{purpose}" for command, (_, purpose) in COMMANDS.items()), sep="\n")
        return 0
    if name not in COMMANDS:
        raise unknown("command", name, COMMANDS)
    status: int | None = import_module(f"workbench.{COMMANDS[name][0]}").main(rest)
    return status


if __name__ == "__main__":
    sys.exit(exit_status(main, sys.argv[1:]))
