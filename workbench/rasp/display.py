"""Selectors and programs on an example, for notebooks and figures."""

import html
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from plotly.subplots import make_subplots

from probes import theme
from probes.result import Result
from workbench.errors import InputError
from workbench.rasp.graph import Condition
from workbench.rasp.interpreter import Evaluation
from workbench.rasp.layout import Layout
from workbench.rasp.values import shown

_CELL = "padding:2px 7px;text-align:center;border:1px solid #8884"


class Selection(list[list[bool]]):
    """A selector's matrix on one sequence: a row per query, and a column per key."""

    def __init__(self, rows: Iterable[list[bool]], sequence: Sequence[Any]) -> None:
        super().__init__(rows)
        self.labels = [shown(token) for token in sequence]

    def __repr__(self) -> str:
        marks = [["■" if chosen else "·" for chosen in row] for row in self]
        return str(pd.DataFrame(marks, self.labels, self.labels).to_string()) if self else "[]"

    def _repr_html_(self) -> str:
        def cell(chosen: bool) -> str:
            return f'<td style="{_CELL};background:{theme.BLUE if chosen else "none"}"></td>'

        rows = [_row(label, "".join(map(cell, row))) for label, row in zip(self.labels, self, strict=True)]
        return _table([_row("query \\ key", _cells(self.labels, "th")), *rows])


def selection(selector: Condition, sequence: Iterable[Any], causal: bool) -> Selection:
    evaluation = Evaluation(sequence, causal)
    return Selection(evaluation.matrix(selector), evaluation.sequence)


@dataclass(frozen=True, eq=False, repr=False)
class Flow(Result):
    """A program on one example. `table` has a row per variable (layer -1 is the embedding), with its values.

    `heads[layer, head]` is a selector's source text and its matrix.
    """

    name: str
    table: pd.DataFrame
    heads: dict[tuple[int, int], tuple[str, Selection]]

    def summary(self) -> str:
        values = self.table.set_index("variable")["values"]
        given, answer = (" ".join(map(shown, values[name])) for name in ("tokens", self.name))
        return f"{self.name} turns {given} into {answer}"

    def __repr__(self) -> str:
        return str(self)

    def __str__(self) -> str:
        lines = [self.summary()]
        for layer, rows in self.table.groupby("layer"):
            lines.append(f"\n{_stage(layer)}")
            lines += [f"head {number}: {text}\n{matrix!r}" for number, text, matrix in self._heads_of(layer)]
            cells = [list(map(shown, values)) for values in rows["values"]]
            lines.append(pd.DataFrame(cells, list(rows.variable)).to_string(header=False))
        return "\n".join(lines)

    def _repr_html_(self) -> str:
        parts = [f"<p><strong>{html.escape(self.summary())}</strong></p>"]
        for layer, rows in self.table.groupby("layer"):
            heads = "".join(
                f"<div>head {number}: <code>{html.escape(text)}</code>{matrix._repr_html_()}</div>"
                for number, text, matrix in self._heads_of(layer)
            )
            variables = [
                _row(
                    name,
                    _cells(map(shown, values))
                    + f'<td style="text-align:left;padding-left:12px"><code>{html.escape(text)}</code></td>',
                )
                for name, text, values in zip(rows.variable, rows.definition, rows["values"], strict=True)
            ]
            parts.append(f"<p><strong>{_stage(layer)}</strong></p>")
            parts.append(
                f'<div style="display:flex;flex-wrap:wrap;gap:24px">{heads}</div>{_table(variables)}'
            )
        return f"<div>{''.join(parts)}</div>"

    def _heads_of(self, layer: int) -> list[tuple[int, str, Selection]]:
        return [(number, *head) for (own, number), head in self.heads.items() if own == layer]

    def plot(self) -> go.Figure:
        """Each head's selector, above the variables in the order in which they are computed."""
        columns, n_rows = max(1, len(self.heads)), len(self.table)
        figure = make_subplots(
            rows=2,
            cols=columns,
            specs=[[{}] * columns, [{"colspan": columns}, *[None] * (columns - 1)]],
            subplot_titles=[f"layer {layer}, head {number}" for layer, number in self.heads],
            row_heights=[170, 26 * n_rows],
            vertical_spacing=80 / (250 + 26 * n_rows),
        )
        for column, (_, matrix) in enumerate(self.heads.values(), 1):
            draw_matrix(figure, matrix, matrix.labels, matrix.labels, 1, column)
        figure.update_yaxes(title_text="query", row=1, col=1)
        cells = [[theme.text(shown(value)) for value in values] for values in self.table["values"]]
        labels = [theme.text(f"{row.variable} ({_stage(row.layer)})") for row in self.table.itertuples()]
        bands = [[layer % 2] * len(cells[0]) for layer in self.table.layer]
        shades = [[0, "#E3EFF7"], [1, "#F4F4F4"]]
        variables = go.Heatmap(
            z=bands, y=labels, text=cells, texttemplate="%{text}", zmin=0, zmax=1, hoverinfo="skip"
        )
        figure.add_trace(variables.update(colorscale=shades, showscale=False, xgap=2, ygap=2), row=2, col=1)
        figure.update_yaxes(autorange="reversed", showgrid=False, row=2, col=1)
        figure.update_xaxes(title_text="position", dtick=1, row=2, col=1).update_annotations(font_size=13)
        return theme.style(figure, theme.text(self.summary()), height=380 + 26 * n_rows)


def draw_matrix(
    figure: go.Figure,
    weights: Sequence[Sequence[float]],
    queries: Sequence[str],
    keys: Sequence[str],
    row: int,
    column: int,
) -> None:
    """Put a query × key matrix of weights from 0 to 1 into a subplot."""
    z = [[float(weight) for weight in line] for line in weights]
    figure.add_trace(go.Heatmap(z=z, zmin=0, zmax=1, showscale=False, xgap=1, ygap=1), row=row, col=column)
    for update, labels in ((figure.update_xaxes, keys), (figure.update_yaxes, queries)):
        ticks = {"tickvals": list(range(len(labels))), "ticktext": [theme.text(label) for label in labels]}
        update(
            **ticks, ticks="", tickangle=0, tickfont_size=11, showgrid=False, mirror=True, row=row, col=column
        )
    figure.update_xaxes(title_text="key", row=row, col=column)
    figure.update_yaxes(autorange="reversed", row=row, col=column)


def flow(layout: Layout, sequence: Iterable[Any], causal: bool) -> Flow:
    evaluation, program = Evaluation(sequence, causal), layout.program
    if not evaluation.sequence:
        raise InputError("cannot show a program's flow on an empty sequence")
    rows = [
        (layout.stage[op] - 1, layout.names[op], layout.definition(op), evaluation.values(op))
        for op in sorted(layout.variables, key=layout.stage.__getitem__)
    ]
    selectors = {(head.layer, head.number): head.ops[0].selector for head in layout.heads}
    heads = {
        place: (layout.spell_selector(selector), Selection(evaluation.matrix(selector), evaluation.sequence))
        for place, selector in selectors.items()
    }
    return Flow(
        layout.names[program],
        pd.DataFrame(rows, columns=["layer", "variable", "definition", "values"]),
        heads,
    )


def _stage(layer: int) -> str:
    return "embedding" if layer < 0 else f"layer {layer}"


def _cells(texts: Iterable[str], tag: str = "td") -> str:
    return "".join(f'<{tag} style="{_CELL}">{html.escape(text)}</{tag}>' for text in texts)


def _row(label: str, cells: str) -> str:
    return f'<tr style="background:none">{_cells([label], "th")}{cells}</tr>'


def _table(rows: Iterable[str]) -> str:
    # The classes keep MathJax from reading a token such as $ as the start of a formula.
    style = "border-collapse:collapse;margin:6px 0"
    return f'<table class="tex2jax_ignore mathjax_ignore" style="{style}">{"".join(rows)}</table>'
