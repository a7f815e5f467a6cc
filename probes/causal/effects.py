"""Score a model's behaviour under an edit, beside the intact model and any controls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor

from probes import intervals, theme
from probes.causal.interventions import Change, Editor
from probes.causal.scoring import Metric, Scoring, metric_name, quantity
from probes.causal.unpadding import PaddedAxes
from probes.hooks.running import Feed, batches, with_progress
from probes.result import Result, error_bars

# From a batch's rows to the changes that one condition makes there.
Condition = Callable[[slice], Mapping[str, Change]]


def _estimate(metric: Metric, measured: Float[Tensor, "2 batch"]) -> intervals.Estimate:
    totals, sizes = measured.double().numpy()
    if measured.isnan().any():
        raise ValueError("the model's output or the metric holds NaN")
    return (intervals.proportion if metric == "accuracy" else intervals.ratio)(totals, sizes)


@dataclass(frozen=True, eq=False)
class Effect(Result):
    """The model's score when intact, under an edit, and under the edit's controls.

    `table` has a row per condition: its score, the 95% interval from low to high, and `edit_size`, the
    root mean square of the change. If only some positions are scored, `elsewhere` is the score on the rest.
    `effect[condition]` is the score. `predictions` holds the classes that the model gave in each condition,
    and -100 at padding; for a control that was drawn several times, the first draw's.
    `against` says whose answers count as right: the "targets", or the model's on the inputs ("intact") or
    on the "source". `over` says which positions are scored.
    """

    edit: str
    metric: str
    table: pd.DataFrame
    predictions: Mapping[str, Tensor] = field(repr=False)
    against: str = "targets"
    over: str = field(default="", repr=False)

    def __getitem__(self, condition: str) -> float:
        return float(self.table.set_index("condition").score[condition])

    def summary(self) -> str:
        def shown(condition: str, column: str = "score") -> str:
            value = self.table.set_index("condition")[column][condition]
            return f"{value:.1%}" if self.metric == "accuracy" else f"{value:.3g}"

        edits = [name for name in self.table.condition if name not in ("intact", "random")]
        strongest = max(edits, key=lambda name: abs(self[name] - self["intact"]))
        which = f" (most for {strongest})" if len(edits) > 1 else ""
        control = f"; a random edit gives {shown('random')}" if "random" in self.predictions else ""
        what = f"{quantity(self.metric, self.against)} {self.over}".strip()
        text = f"{self.edit} takes {what} from {shown('intact')} to {shown(strongest)}{which}{control}"
        if "elsewhere" in self.table:
            text += f"; elsewhere, from {shown('intact', 'elsewhere')} to {shown(strongest, 'elsewhere')}"
        return text

    def plot(self) -> go.Figure:
        table = self.table
        colours = [
            {"intact": theme.BLUE, "random": theme.GREY}.get(c, theme.VERMILION) for c in table.condition
        ]
        points = go.Scatter(
            x=table.condition.map(theme.text),
            y=table.score,
            mode="markers",
            marker={"color": colours, "size": 12 if len(table) <= 30 else 7},
            error_y=error_bars(table) | {"color": theme.GREY},
        )
        figure = go.Figure(points).update_xaxes(type="category", range=[-0.5, len(table) - 0.5])
        theme.reference_line(figure, self["intact"], "intact")
        axis = theme.text(quantity(self.metric, self.against))
        return theme.style(figure, theme.text(self.summary()), "condition", axis)


def compare(
    editor: Editor,
    feed: Feed,
    conditions: Mapping[str, Sequence[Condition]],
    scoring: Scoring,
    batch_size: int | None,
    edit: str,
) -> Effect:
    """Run the intact model and each condition. A condition's several draws are averaged."""
    everything: dict[str, Sequence[Condition]] = {"intact": [lambda rows: {}], **conditions}
    scores: dict[str, list[Tensor]] = {condition: [] for condition in everything}
    answers: dict[str, list[Tensor]] = {condition: [] for condition in everything}
    meters = {condition: _Meter() for condition in everything}
    layouts = {site: PaddedAxes.of(editor, site, feed) for site in editor.sites}
    for rows in with_progress(batches(editor.model, feed, batch_size), edit):
        for condition, draws in everything.items():
            measured: list[Tensor] = []
            for draw in draws:
                changes = {
                    site: meters[condition].watch(change, layouts[site].real(rows))
                    for site, change in draw(rows).items()
                }
                logits = editor.run(feed[rows], changes)
                if not measured:
                    answers[condition].append(scoring.predictions(logits, rows))
                measured.append(scoring.measure(logits, rows))
            scores[condition].append(torch.stack(measured).mean(0))
    means = torch.stack([torch.cat(scores[c], -1) for c in everything]).cpu()
    found = {c: [_estimate(scoring.metric, x) for x in own] for c, own in zip(everything, means, strict=True)}
    table = pd.DataFrame(
        [(c, *found[c][0], meters[c].root_mean_square) for c in everything],
        columns=["condition", "score", "low", "high", "edit_size"],
    )
    if scoring.elsewhere is not None:
        table["elsewhere"] = [found[c][1].value for c in everything]
    predictions = {condition: torch.cat(parts) for condition, parts in answers.items()}
    return Effect(edit, metric_name(scoring.metric), table, predictions, scoring.against, scoring.over)


class _Meter:
    """Measures how large some changes are, padding aside."""

    def __init__(self) -> None:
        self.squares: Tensor | float = 0.0
        self.count: Tensor | int = 0

    def watch(self, change: Change, real: Tensor) -> Change:
        def measured(activation: Tensor, at: slice) -> Tensor:
            edited = change(activation, at)
            self.squares = self.squares + (edited - activation).float().nan_to_num_(0).square_().sum()
            own = real[:, at]
            self.count = self.count + own.sum() * (activation.numel() // own.numel())
            return edited

        return measured

    @property
    def root_mean_square(self) -> float:
        return float(self.squares / torch.as_tensor(self.count).clamp(min=1)) ** 0.5
