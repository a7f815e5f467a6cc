"""`python -m workbench train TASK`, with a flag for every setting of the task, the model and the recipe."""

import argparse
import json
import sys
from collections.abc import Container
from typing import Any

from workbench.arguments import Parser, command_line
from workbench.commands.flags import SAVED, Flags, of_task
from workbench.errors import InputError, unknown
from workbench.studies import TASK_KINDS, task_type
from workbench.user_code import load_task, reported

PROGRAM = "python -m workbench train"
_DESCRIPTION = (
    "Without --steps, the run ends once it has learned. "
    "The same command again resumes the run, and with more --steps trains it for longer. "
    "The default model and recipe depend on the task's settings, and RUN/config.json lists what was used."
)
_SET_ELSEWHERE = ("kind", "device", "d_vocab", "d_vocab_out", "n_prompts")


@reported()
def main(arguments: list[str]) -> None:
    if arguments and arguments[0].startswith("-"):
        # The other commands name a task with --task, so this one takes that too.
        early = Parser(add_help=False)
        early.add_argument("--task")
        found, rest = early.parse_known_args(arguments)
        arguments = [found.task, *rest] if found.task else arguments
    if not arguments or arguments[0].startswith("-"):
        first = Parser(prog=PROGRAM, description=f"Train a model. `{PROGRAM} TASK --help` lists the flags.")
        first.add_argument("task", help=f"{', '.join(TASK_KINDS)}, or FILE.py:TASK for one of your own")
        first.parse_args(arguments[:1])
    known, own = json.loads(SAVED.read_text("utf-8")), None
    if ":" in arguments[0] or arguments[0].endswith(".py"):
        own = load_task(arguments[0])
        task_flags = of_task(own) if isinstance(own, type) else of_task(type(own), with_argument=False)
    elif (task_flags := known["tasks"].get(arguments[0])) is None:
        raise unknown("task", arguments[0], TASK_KINDS)

    parser = Parser(prog=f"{PROGRAM} {arguments[0]}", description=_DESCRIPTION)
    parser.add_argument("--out", required=True, metavar="RUN", help="the run folder")
    parser.add_argument("--seed", type=int, default=0, help="fixes the first weights and the data")
    parser.add_argument("--model", choices=known["architectures"], dest="model.kind", help="the architecture")
    parser.add_device()
    taken = {"out", "seed", "model", "device", "help", *known["recipe"]}
    flags = _add_flags(parser, "task", task_flags, prefixed=taken)
    # A setting that the task has too, such as `causal`, is the task's to pass on.
    flags += _add_flags(parser, "model", known["model"], (*_SET_ELSEWHERE, *task_flags))
    flags += _add_flags(parser, "recipe", known["recipe"])
    given, extra = parser.parse_known_args(arguments[1:])
    if extra and extra[0].startswith("--"):
        raise unknown("flag", extra[0].partition("=")[0], [*flags, "--out", "--seed", "--model", "--device"])
    if extra:
        raise InputError(f"unexpected argument {extra[0]!r}")

    def settings(group: str) -> dict[str, Any]:
        chosen = {name: value for name, value in vars(given).items() if value is not None}
        return {
            name.partition(".")[2]: value for name, value in chosen.items() if name.startswith(f"{group}.")
        }

    from workbench.devices import default_device, keep_freed_memory
    from workbench.training.loop import train
    from workbench.training.runs import with_settings

    named = task_type(arguments[0]) if own is None else own
    task, command = with_settings(named, settings("task")), command_line("train", *arguments)
    keep_freed_memory()
    try:
        with default_device(given.device):
            run = train(
                task, settings("model"), settings("recipe"),
                seed=given.seed, out=given.out, device=given.device, command=command,
            )  # fmt: skip
    except KeyboardInterrupt:
        print(f"to resume: {command}", file=sys.stderr)
        raise
    print(f"{given.out}: accuracy {run.record.accuracy:.2%} on fresh sequences of length {task.length}")


def _add_flags(
    parser: Parser, group: str, settings: Flags, skip: Container[str] = (), prefixed: Container[str] = ()
) -> list[str]:
    """A flag for each setting. One whose name is taken, such as a task's `seed`, is `--task-seed`."""
    section, flags = parser.add_argument_group(group), []
    for name, facts in settings.items():
        options: dict[str, Any] = {"help": facts["help"].replace("%", "%%")}
        if "positional" in facts:
            optional = None if facts["positional"] == "required" else "?"
            section.add_argument(f"{group}.{name}", metavar=name.upper(), nargs=optional, **options)
        elif name not in skip:
            if "switch" in facts:
                options["action"] = argparse.BooleanOptionalAction
            else:
                options |= {"type": _value, "metavar": "|".join(facts.get("choices", "X"))}
            word = facts.get("word", name)
            flags.append("--" + (f"{group}_{word}" if word in prefixed else word).replace("_", "-"))
            section.add_argument(flags[-1], dest=f"{group}.{name}", **options)
    return flags


def _value(text: str) -> Any:
    """Lists and tables are typed as JSON. The settings themselves convert any other text."""
    return json.loads(text) if text.startswith(("[", "{")) else text
