"""A run folder's `config.json`. Reading it imports neither torch nor anything that the file names."""

from pathlib import Path
from typing import Any

from workbench.errors import InputError
from workbench.files import read_versioned, write_json
from workbench.settings import Settings

FORMAT_VERSION = 1
CONFIG = "config.json"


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

    @staticmethod
    def read(folder: Path) -> "Record":
        content = read_versioned(folder / CONFIG, "a run folder", FORMAT_VERSION)
        try:
            return Record(**content)
        except InputError as error:
            raise InputError(f"{folder / CONFIG} is damaged: {error}") from None

    def write(self, folder: Path) -> None:
        write_json(folder / CONFIG, self.model_dump(mode="json"))

    def difference(self, other: "Record") -> str | None:
        """The first setting that makes `other` a different run, in words."""
        ours, theirs = self._settings(), other._settings()
        differing = [name for name in ours if ours[name] != theirs.get(name, ours[name])]
        return f"{differing[0]} is {theirs[differing[0]]!r:.40} there" if differing else None

    def _settings(self) -> dict[str, Any]:
        groups = {"task": self.task, "model": self.model, "recipe": self.recipe or {}}
        nested = {
            f"{group} {name}": value for group, values in groups.items() for name, value in values.items()
        }
        return {"the task": self.task_kind, "the seed": self.seed, **nested}
