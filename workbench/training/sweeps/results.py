"""A sweep's tables, on disk and in memory."""

import tomllib
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pandas as pd
import plotly.graph_objects as go

from probes import Result, theme
from workbench.errors import InputError, unknown
from workbench.files import DISARMED, Damaged, csv_text, read_csv, read_versioned, write_file, write_json
from workbench.shipped import DATA

FORMAT_VERSION = 1
MANIFEST, RESULTS, SUMMARY, RUNS = "sweep.json", "results.csv", "summary.csv", "runs"
REBUILD = "run the sweep again into the same folder, which rebuilds it from the runs"


@dataclass(frozen=True, eq=False)
class Sweep(Result):
    """`table` has a row per run. `settings` names its columns that tell the cells of the grid apart."""

    table: pd.DataFrame
    settings: tuple[str, ...] = field(repr=False)
    command: str | None
    file: str = field(repr=False)
    """The text of the sweep file."""

    @property
    def hardware(self) -> str:
        """What the runs were trained on."""
        return ", ".join(sorted(self.table["hardware"].dropna().unique())) if "hardware" in self.table else ""

    @property
    def length(self) -> int:
        """The length that the file gives its task, where it gives one."""
        return int(tomllib.loads(self.file)["task"]["length"])

    @property
    def cells(self) -> pd.DataFrame:
        """A row per cell: its seeds, how many finished, and the median and best of each accuracy."""
        scores = [column for column in self.table if column.startswith(("accuracy", "sequence_accuracy"))]
        table = self.table.astype(dict.fromkeys(scores, float)).assign(
            done=self.table["status"] == "finished"
        )
        columns = {"seeds": ("seed", "size"), "finished": ("done", "sum")}
        for score in scores:
            columns |= {f"median_{score}": (score, "median"), f"best_{score}": (score, "max")}
        return table.groupby(list(self.settings), dropna=False, sort=False).agg(**columns).reset_index()

    @property
    def best(self) -> pd.Series:
        """The row of the most accurate run. Its folder is `runs/RUN` in the sweep's."""
        finished = self.table[self.table["status"] == "finished"]
        if finished.empty:
            raise InputError("no run of this sweep has finished")
        return finished.loc[finished["accuracy"].idxmax()]

    def summary(self) -> str:
        counts = ", ".join(
            f"{count} {status}" for status, count in self.table["status"].value_counts().items()
        )
        return f"{len(self.table)} runs: {counts}."

    def __str__(self) -> str:
        cells = self.cells.filter([*self._labels(), "seeds", "finished", "median_accuracy", "best_accuracy"])
        if "mechanism" in self.table:
            found = self.table.groupby(list(self.settings), dropna=False, sort=False)["mechanism"]
            cells["mechanisms"] = [", ".join(names.dropna().unique()) for _, names in found]
        errors = self.table.dropna(subset="error")[["run", "error"]].values if "error" in self.table else []
        lines = [cells.to_string(index=False, float_format="{:.4g}".format), self.summary()]
        shifted = self.table[self.table["status"] == "finished"].filter(regex="^accuracy_")
        lines += [
            f"{column} is empty for {count} runs, which lack that shift, or learned positions for it"
            for column, count in shifted.isna().sum().items()
            if count
        ]
        return "\n".join(lines + [f"{run}: {error}" for run, error in errors[:10]])

    def plot(self) -> go.Figure:
        """Every seed's accuracy, cell by cell."""
        labels = self._labels()
        cells = [", ".join(map(theme.text, row)) or "all" for row in self.table[labels].values]
        accuracy = self.table.get("accuracy")
        figure = go.Figure(go.Box(x=accuracy, y=cells, orientation="h", boxpoints="all", pointpos=0))
        figure.update_xaxes(tickformat=".0%").update_yaxes(type="category", autorange="reversed")
        return theme.style(
            figure, self.summary(), "accuracy", ", ".join(labels), height=180 + 28 * len(set(cells))
        )

    def write(self, folder: Path) -> None:
        write_file(folder / RESULTS, csv_text(self.table))
        write_file(folder / SUMMARY, csv_text(self.cells))
        facts = {"command": self.command, "settings": self.settings, "file": self.file}
        write_json(folder / MANIFEST, {"format_version": FORMAT_VERSION, **facts})

    def _labels(self) -> list[str]:
        return [name for name in self.settings if self.table[name].nunique(dropna=False) > 1]


def read_sweep(name: str | Path) -> Sweep:
    """Open a sweep's folder, or the recorded sweep of that name."""
    recorded = {path.parent.name: path.parent for path in sorted(DATA.glob(f"sweeps/*/{MANIFEST}"))}
    if not Path(name).is_dir() and name not in recorded:
        raise unknown("sweep", str(name), recorded)
    folder = Path(name) if Path(name).is_dir() else recorded[str(name)]
    manifest = read_versioned(folder / MANIFEST, "a sweep folder", FORMAT_VERSION, REBUILD)
    try:
        settings, command, file = tuple(manifest["settings"]), manifest["command"], manifest["file"]
        table = _read_table(folder, settings)
    except KeyError as error:
        raise Damaged(f"{folder / MANIFEST} is damaged (it has no {error}): {REBUILD}") from None
    except Damaged as error:
        raise Damaged(f"{error}: {REBUILD}") from None
    if (folder / RUNS).is_dir():
        gone = table["run"].map(lambda run: not (folder / RUNS / run).is_dir())
        table.loc[(table["status"] == "finished") & gone, "status"] = "deleted"
    return Sweep(table, settings, command, file)


def _read_table(folder: Path, settings: tuple[str, ...]) -> pd.DataFrame:
    # Only an empty cell is missing: `none` and `NA` are settings.
    options = {"keep_default_na": False, "na_values": [""], "dtype": {"run": str, "case": str}}
    table, runs = read_csv(folder / RESULTS, ["run", *settings, "seed", "status"], **options), 1
    with suppress(Damaged):
        runs = read_csv(folder / SUMMARY, ["seeds"])["seeds"].sum()
    if len(table) < runs:
        raise Damaged(f"{folder / RESULTS} is truncated (it has {len(table)} of {runs} rows)")
    return table.fillna({"case": ""}).replace(DISARMED, "", regex=True)
