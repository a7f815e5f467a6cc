"""The flags of `train`. The classes that define them import torch, so `--help` reads a copy in flags.json.

`python -m workbench.commands.flags` writes that file again, and a test checks it.
"""

import json
from collections.abc import Iterable
from pathlib import Path
from typing import TYPE_CHECKING, Any, get_args

from workbench.studies import TASK_KINDS, task_type

if TYPE_CHECKING:
    from workbench.settings import Settings
    from workbench.task import Task

SAVED = Path(__file__).with_suffix(".json")
Flags = dict[str, dict[str, Any]]
"""By setting: its `help`, and where they apply its `word`, `choices`, `switch` and `positional`."""


def of_settings(owners: "Iterable[type[Settings]]") -> Flags:
    flags = {}
    for owner in owners:
        for name, field in owner.model_fields.items():
            choices = [choice for choice in get_args(field.annotation) if isinstance(choice, str)]
            facts = {
                "word": field.serialization_alias,
                "choices": choices,
                "switch": field.annotation is bool,
            }
            flags[name] = {"help": field.description or ""} | {key: x for key, x in facts.items() if x}
    return flags


def of_task(task: "type[Task]", with_argument: bool = True) -> Flags:
    flags = of_settings([task])
    for name, field in task.model_fields.items():
        if not field.is_required() and not field.default_factory and field.default not in (None, ()):
            flags[name]["help"] += f" Default: {field.default}."
        if with_argument and name == task.argument:
            flags[name]["positional"] = "required" if field.is_required() else "optional"
    return flags


def built_in() -> dict[str, Any]:
    from workbench.models.kinds import CONFIGS
    from workbench.training.recipe import Recipe

    return {
        "tasks": {kind: of_task(task_type(kind)) for kind in TASK_KINDS},
        "architectures": list(CONFIGS),
        "model": of_settings(CONFIGS.values()),
        "recipe": of_settings([Recipe]),
    }


if __name__ == "__main__":
    SAVED.write_text(json.dumps(built_in(), indent=1, ensure_ascii=False) + "\n", "utf-8")
