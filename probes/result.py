"""The base of what instruments return: numbers that display well, kept apart from their figure."""

import dataclasses
import html
from abc import ABC, abstractmethod
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from torch import Tensor

from probes import exporting

_MAX_ROWS, _MAX_CHARACTERS = 24, 200


class Result(ABC):
    """Subclass this as a frozen dataclass of tidy DataFrames, tensors and numbers, and give it `plot`.

    Jupyter shows `summary()`, then each field; a field declared with `repr=False` is left out.
    """

    @abstractmethod
    def plot(self) -> go.Figure:
        """Draw the result."""

    def summary(self) -> str:
        """The result in one plain sentence."""
        return type(self).__name__

    def export(self, path: str | Path, width: float = exporting.COLUMN_INCHES, **options: Any) -> None:
        """Write the figure as PDF, SVG, PNG or HTML, and its numbers as CSV under the same name.

        `width` is in inches; the default fits one column of a two-column paper. `options` go to `plot`.
        """
        exporting.export(self.plot(**options), self._numbers(**options), Path(path).expanduser(), width)

    def _numbers(self, **options: Any) -> pd.DataFrame | None:
        """The table behind `plot(**options)`. None stands for the points that are drawn."""
        table = getattr(self, "table", None)
        return table if isinstance(table, pd.DataFrame) else None

    def _shown_fields(self) -> dict[str, object]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {field.name: getattr(self, field.name) for field in fields if field.repr}

    def __str__(self) -> str:
        lines = [self.summary()]
        for name, value in self._shown_fields().items():
            if isinstance(value, pd.DataFrame):
                lines.append(value.to_string(max_rows=_MAX_ROWS, float_format=_brief))
            else:
                lines.append(f"{name}: {_brief(value)}")
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        rows, tables = [], []
        for name, value in self._shown_fields().items():
            if isinstance(value, pd.DataFrame):
                table = value.to_html(max_rows=_MAX_ROWS, float_format=_brief, border=0)
                tables.append(f"<p><code>.{name}</code></p>{table}")
            else:
                rows.append(f"<tr><td><code>.{name}</code></td><td>{html.escape(_brief(value))}</td></tr>")
        heading = f"<p><strong>{html.escape(self.summary())}</strong></p>"
        return f"<div>{heading}<table>{''.join(rows)}</table>{''.join(tables)}</div>"


def error_bars(table: pd.DataFrame, column: str = "score") -> dict[str, object]:
    """Plotly's error bars for a column whose interval runs from `low` to `high`."""
    return {"array": table.high - table[column], "arrayminus": table[column] - table.low, "thickness": 1.2}


def _brief(value: object) -> str:
    if isinstance(value, Tensor):
        return f"tensor of shape {list(value.shape)}"
    if isinstance(value, Result):
        return value.summary()
    if isinstance(value, float):
        return f"{value:.4g}"
    if isinstance(value, Mapping):
        shown = ", ".join(f"{key}: {_brief(item)}" for key, item in value.items())
    elif isinstance(value, list | tuple):
        shown = ", ".join(_brief(item) for item in value)
    else:
        return str(value)
    return shown if len(shown) <= _MAX_CHARACTERS else shown[:_MAX_CHARACTERS] + "…"
