"""Reading a sweep file into cells, each checked before anything trains."""

import hashlib
import io
import itertools
import json
import math
import re
import tomllib
from collections.abc import Callable, Iterator
from contextlib import chdir
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Annotated, Any

from pydantic import Field

from workbench.errors import InputError
from workbench.input_files import read_input
from workbench.models.base import ModelConfig
from workbench.settings import Settings
from workbench.shipped import DATA
from workbench.task import Task
from workbench.training.planning import is_built_in, plan
from workbench.training.recipe import Recipe
from workbench.training.runs import describe, task_kind, with_settings

MAX_BYTES, MAX_CELLS, MAX_SEEDS = 1_000_000, 10_000, 1_000
GROUPS = ("task", "model", "recipe")
Seeds = Annotated[list[Annotated[int, Field(ge=0, lt=2**32)]], Field(min_length=1, max_length=MAX_SEEDS)]
Choices = dict[tuple[str, str], Any]
FindTask = Callable[[Any], Task | type[Task]]


class Case(Settings):
    name: str = ""
    seeds: Seeds | None = None
    task: dict[str, Any] = Field(default_factory=dict)
    model: dict[str, Any] = Field(default_factory=dict)
    recipe: dict[str, Any] = Field(default_factory=dict)
    shifts: dict[str, dict[str, Any]] = Field(default_factory=dict)


class SweepFile(Case):
    cases: list[Case] = Field(default_factory=list)


@dataclass(frozen=True)
class Cell:
    """One point of the grid, with the seeds to train there."""

    case: str
    choices: Choices
    task: Task
    config: ModelConfig
    recipe: Recipe
    shifts: dict[str, dict[str, Any]]
    seeds: tuple[int, ...]
    label: str
    names: dict[int, str] = field(default_factory=dict)
    """By seed, the runs that exist already under another name."""
    given_recipe: dict[str, Any] = field(default_factory=dict)

    def run_name(self, seed: int) -> str:
        return self.names.get(seed, f"{self.label}-seed{seed}")

    def setting(self, group: str, name: str) -> Any:
        """A setting as the file gave it, or else as the defaults filled it in."""
        owner = {"task": self.task, "model": self.config, "recipe": self.recipe}[group]
        value = self.choices.get((group, name), getattr(owner, name, None))
        return value if isinstance(value, str | int | float | None) else json.dumps(value, default=str)


@dataclass(frozen=True)
class Plan:
    text: str
    cells: tuple[Cell, ...]

    def columns(self) -> dict[str, tuple[str, str]]:
        """The settings that differ between cells, by their column in the table."""
        keys = dict.fromkeys(key for cell in self.cells for key in cell.choices)
        varied = [key for key in keys if len({cell.setting(*key) for cell in self.cells}) > 1]
        return {group if name == "kind" else name: (group, name) for group, name in varied}


def read_plan(
    file: str | Path, task_type: Callable[[str], type[Task]], own: Task | type[Task] | None = None
) -> Plan:
    """Read a sweep file, or the shipped one of that name. `own` is a user's task, for every cell."""
    shipped = DATA / "sweeps" / f"{Path(file).name}.toml"
    path = shipped if not Path(file).is_file() and shipped.is_file() else Path(file)
    if not path.is_file():
        raise InputError(f"there is no sweep file at {file}")
    find = partial(_built_in_task, task_type) if own is None else partial(_own_task, own)
    return read_input(path, MAX_BYTES, lambda content: _plan(content, path.parent, find))


def _built_in_task(task_type: Callable[[str], type[Task]], kind: Any) -> type[Task]:
    hint = "for a task of your own, pass --task FILE.py:TASK, or in Python task=..."
    if kind is None:
        raise InputError(f'[task] needs a kind, such as kind = "counting"; {hint}')
    try:
        return task_type(str(kind))
    except InputError as error:
        raise InputError(f"{error} ({hint})") from None


def _own_task(own: Task | type[Task], kind: Any) -> Task | type[Task]:
    own_type = own if isinstance(own, type) else type(own)
    if not issubclass(own_type, Task):
        raise InputError('task= takes a Task, its class or "FILE.py:TASK"')
    if kind is not None and str(kind).lower() not in [task_kind(base).lower() for base in own_type.__mro__]:
        raise InputError(f"[task] has kind = {kind!r}, and the task given is {own_type.__name__}: remove one")
    return own


def _plan(content: bytes, folder: Path, find_task: FindTask) -> Plan:
    text = io.TextIOWrapper(io.BytesIO(content), "utf-8-sig").read()
    try:
        tables = tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise InputError(f"not valid TOML: {error}") from None
    grid = list(_grid(SweepFile(**tables)))
    # A file that the sweep names, such as an automaton, is found beside the sweep file.
    with chdir(folder):
        cells = [_cell(case, choices, find_task) for case, choices in grid]
    return Plan(text, tuple({cell.label: cell for cell in cells}.values()))


def _grid(file: SweepFile) -> Iterator[tuple[Case, Choices]]:
    size = 0
    for case in file.cases or [Case()]:
        merged = {group: getattr(file, group) | getattr(case, group) for group in (*GROUPS, "shifts")}
        case = case.replace(**merged, seeds=case.seeds or file.seeds or [0])
        axes = {
            (group, name): value if isinstance(value, list) else [value]
            for group in GROUPS
            for name, value in merged[group].items()
        }
        if empty := [name for (_, name), values in axes.items() if not values]:
            raise InputError(f"{empty[0]} = [] leaves nothing to run")
        size += math.prod(map(len, axes.values()))
        if size > MAX_CELLS:
            raise InputError(f"the grid has more than {MAX_CELLS:,} cells")
        for values in itertools.product(*axes.values()):
            yield case, dict(zip(axes, values, strict=True))


def _cell(case: Case, choices: Choices, find_task: FindTask) -> Cell:
    given = {group: {name: value for (g, name), value in choices.items() if g == group} for group in GROUPS}
    named = find_task(given["task"].pop("kind", None))
    try:
        task = with_settings(named, given["task"])
    except InputError as error:
        hint = "; a list is an axis of the grid, so write [[...]]" * str(error).endswith("valid tuple")
        raise InputError(f"{error}{hint}") from None
    config, recipe = plan(task, given["model"], given["recipe"])
    for changes in case.shifts.values():
        task.vary(**changes)
    # Defaults stay out of the hash, so that a setting added later does not rename finished runs.
    identity = [part.model_dump(mode="json", exclude_unset=True) for part in (task, config, recipe)]
    if not is_built_in(task):
        # Its defaults and its code can change, which makes it another task.
        identity.append(describe(task, config).model_dump(include={"task_kind", "task", "task_sample"}))
    digest = hashlib.sha256(json.dumps([case.name, identity], sort_keys=True).encode()).hexdigest()[:8]
    axes = [value for (group, name), value in choices.items() if isinstance(getattr(case, group)[name], list)]
    axes = [value for value in axes if not isinstance(value, list)]
    words = re.sub(r"[^a-z0-9]+", "-", " ".join(map(str, [case.name, *axes])).lower()).strip("-")[:60]
    seeds = tuple(dict.fromkeys(case.seeds or ()))
    label = f"{words or task_kind(type(task)).lower()}-{digest}"
    return Cell(case.name, choices, task, config, recipe, case.shifts, seeds, label, {}, given["recipe"])
