"""A run folder's `config.json`. Reading it imports neither torch nor anything that the file names."""

import math
from pathlib import Path
from typing import Any

from workbench.errors import InputError
from workbench.files import Damaged, read_versioned, write_json
from workbench.settings import Settings

FORMAT_VERSION = 2
CONFIG = "config.json"
_CHANGED = {
    "the initial weights": "it started from another model, or other initial weights",
    "the task's sample": "the task's code drew other sequences or targets then",
}


class Record(Settings):
    """What a run is, and how it was made."""

    format_version: int = FORMAT_VERSION
    task_kind: str
    task: dict[str, Any]
    model: dict[str, Any]
    recipe: dict[str, Any] | None = None
    seed: int | None = None
    command: str | None = None
    hardware: str | None = None
    accuracy: float | None = None
    """On 2,000 fresh sequences. None until training has finished."""
    note: str = ""
    """For example, that the run was picked from several."""
    initial_weights: str | None = None
    """A checksum of the model that training started from, if that was given as an object."""
    task_sample: str | None = None
    """A checksum of some sequences of a user's task, whose code can change while its settings do not."""
    continued_from: int = 0
    """The step at which the run had last finished, if it was then trained for longer."""
    diverged_at: int | None = None
    stopped_at: int | None = None
    """The step at which the run ended, if it held the recipe's `stop_at` by then."""

    @staticmethod
    def read(folder: Path) -> "Record":
        remedy = "restore it from a copy, or delete the folder and train again"
        content = read_versioned(folder / CONFIG, "a run folder", FORMAT_VERSION, remedy)
        try:
            return Record(**content)
        except InputError as error:
            raise Damaged(f"{folder / CONFIG} is damaged ({error}): {remedy}") from None

    def write(self, folder: Path) -> None:
        write_json(folder / CONFIG, self.model_dump(mode="json"))

    def difference(self, found: "Record") -> str | None:
        """In words, the first thing that keeps this run from taking up where `found` stopped."""
        ours, theirs = self.identity(), found.identity()
        free: tuple[str, ...] = ()
        if found.diverged_at is not None:
            free = ("recipe ", "the seed")
        elif self.is_longer(found):
            free = ("recipe steps", "recipe time_cap", "recipe stop_at")
        # Version 1 kept no sample.
        free += ("the task's sample",) * (found.task_sample is None)
        for name in ours:
            if ours[name] != theirs.get(name, ours[name]) and not name.startswith(free):
                return _CHANGED.get(name, f"{name} is {theirs[name]!r:.40} there")
        return None

    def is_longer(self, other: "Record") -> bool:
        """Whether this allows more steps, time or accuracy than `other`, and less of none."""
        ours, theirs = (
            [(record.recipe or {}).get(name) or math.inf for name in ("steps", "time_cap", "stop_at")]
            for record in (self, other)
        )
        if other.stopped_at is not None and ours[2] > theirs[2]:
            return ours[0] > other.stopped_at
        return ours != theirs and all(a >= b for a, b in zip(ours, theirs, strict=True))

    def identity(self) -> dict[str, Any]:
        """All that decides the weights, by name. A graph only changes how steps are launched."""
        groups = {"task": self.task, "model": self.model, "recipe": self.recipe or {}}
        nested = {
            f"{group} {name}": value for group, values in groups.items() for name, value in values.items()
        }
        nested.pop("recipe cuda_graph", None)
        if self.model.get("positions") != "learned":
            nested.pop("model n_ctx", None)
        checksums = dict(zip(_CHANGED, (self.initial_weights, self.task_sample), strict=True))
        return {"the task": self.task_kind, "the seed": self.seed, **nested, **checksums}
