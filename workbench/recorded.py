"""Results that take too long to compute for a report: a table, and the commands that made it."""

from dataclasses import dataclass
from pathlib import Path

import pandas as pd

from workbench.errors import InputError
from workbench.files import csv_text, read_csv, read_versioned, require_own_folder, write_file, write_json

FORMAT_VERSION = 1
MANIFEST, TABLE = "recorded.json", "table.csv"
_WHAT = "a recorded result"


@dataclass(frozen=True, eq=False)
class Recorded:
    table: pd.DataFrame
    command: str
    trained_by: str | None

    @staticmethod
    def require_room(folder: Path) -> None:
        require_own_folder(folder, MANIFEST, _WHAT)

    def write(self, folder: Path) -> None:
        self.require_room(folder)
        folder.mkdir(parents=True, exist_ok=True)
        facts = {"format_version": FORMAT_VERSION, "command": self.command, "trained_by": self.trained_by}
        write_json(folder / MANIFEST, facts)
        write_file(folder / TABLE, csv_text(self.table))

    @staticmethod
    def read(folder: Path) -> "Recorded":
        facts = read_versioned(folder / MANIFEST, _WHAT, FORMAT_VERSION)
        try:
            # Only an empty cell is missing: `none` is a position code.
            table = read_csv(folder / TABLE, [], keep_default_na=False, na_values=[""])
            return Recorded(table, facts["command"], facts["trained_by"])
        except (KeyError, ValueError) as error:
            raise InputError(f"the result in {folder} is damaged: {error!r}") from None
