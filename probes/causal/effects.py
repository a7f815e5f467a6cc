"""Score a model's behaviour under an edit, beside the intact model and any controls."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor
from torch.nn import functional

from probes import intervals, theme
from probes.causal.interventions import Change, Editor
from probes.hooks.running import IGNORE, Feed, as_tensor, batches, device_of, with_progress
from probes.precision import widened
from probes.result import Result, error_bars

# "accuracy", "loss", or a function from a batch's logits and targets to one number per sequence.
Metric = str | Callable[[Tensor, Tensor], Tensor]
# From a batch's rows to the changes that one condition makes there.
Condition = Callable[[slice], Mapping[str, Change]]


def metric_name(metric: Metric) -> str:
    if callable(metric):
        return getattr(metric, "__name__", "metric").replace("_", " ").replace("<lambda>", "metric")
    if metric not in ("accuracy", "loss"):
        raise ValueError(f"metric must be 'accuracy', 'loss' or a function, not {metric!r}")
    return metric


def measure(metric: Metric, logits: Tensor, targets: Tensor) -> Float[Tensor, "2 batch"]:
    """Each sequence's total score, and the number of outputs that it is a total over."""
    if callable(metric):
        scores = metric(logits, targets)
        if not isinstance(scores, Tensor) or scores.shape != (len(logits),):
            raise ValueError(f"the metric must return one number per sequence, of shape [{len(logits)}]")
        return widened(torch.stack([scores, torch.ones_like(scores)]))
    if targets.shape != logits.shape[:-1] or targets.is_floating_point():
        wanted = ", ".join(["batch", *map(str, logits.shape[1:-1])])
        raise ValueError(
            f"targets must be integers of shape [{wanted}], like the logits without their classes"
        )
    scored = targets != IGNORE
    if metric == "accuracy":
        # The second term lets a NaN through, which argmax would hide.
        scores = (logits.argmax(-1) == targets) + logits.amax(-1) * 0
    else:
        flat = widened(logits.flatten(0, -2))
        scores = functional.cross_entropy(flat, targets.flatten().long(), reduction="none").view_as(targets)
    scores = widened(scores).where(scored, 0)
    return torch.stack([x.reshape(len(logits), -1).sum(1) for x in (scores, scored.to(scores))])


def estimate(metric: Metric, measured: Float[Tensor, "2 batch"]) -> intervals.Estimate:
    totals, sizes = measured.cpu().double().numpy()
    if measured.isnan().any():
        raise ValueError("the model's output or the metric holds NaN")
    if not sizes.any():
        raise ValueError("there is nothing to score: every target is -100")
    return (intervals.proportion if metric == "accuracy" else intervals.ratio)(totals, sizes)


def checked_targets(targets: Tensor, metric: Metric, editor: Editor, feed: Feed) -> Tensor:
    targets = as_tensor(targets, "targets")
    if targets.shape[:1] != (len(feed),):
        raise ValueError(f"targets has shape {list(targets.shape)}, but there are {len(feed)} sequences")
    if not callable(metric):
        n_classes = editor.run(feed[:1], {}).shape[-1]
        if ((targets >= n_classes) | ((targets < 0) & (targets != IGNORE))).any():
            raise ValueError(f"targets must be classes from 0 to {n_classes - 1}, or -100")
    return targets.to(device_of(editor.model))


def own_answers(editor: Editor, feed: Feed, batch_size: int | None) -> Int[Tensor, "batch ..."]:
    """The intact model's predictions, as targets."""
    parts = [editor.run(feed[rows], {}).argmax(-1) for rows in batches(editor.model, feed, batch_size)]
    answers = torch.cat(parts)
    if feed.mask is None or feed.mask.shape != answers.shape:
        return answers
    return answers.where(feed.mask.to(answers.device), IGNORE)


@dataclass(frozen=True, eq=False)
class Effect(Result):
    """The model's score when intact, under an edit, and under the edit's controls.

    `table` has a row per condition: its score, the 95% interval from low to high, and `edit_size`, the
    root mean square of the change. `effect[condition]` is the score. `predictions` holds the classes that
    the model gave in each condition; for a control that was drawn several times, the first draw's.
    """

    edit: str
    metric: str
    table: pd.DataFrame
    predictions: Mapping[str, Tensor] = field(repr=False)

    def __getitem__(self, condition: str) -> float:
        return float(self.table.set_index("condition").score[condition])

    def summary(self) -> str:
        def shown(condition: str) -> str:
            return f"{self[condition]:.1%}" if self.metric == "accuracy" else f"{self[condition]:.3g}"

        edits = [name for name in self.table.condition if name not in ("intact", "random")]
        strongest = max(edits, key=lambda name: abs(self[name] - self["intact"]))
        which = f" (most for {strongest})" if len(edits) > 1 else ""
        control = f"; a random edit gives {shown('random')}" if "random" in self.predictions else ""
        return f"{self.edit} takes {self.metric} from {shown('intact')} to {shown(strongest)}{which}{control}"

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
        return theme.style(figure, theme.text(self.summary()), "condition", theme.text(self.metric))


def compare(
    editor: Editor,
    feed: Feed,
    conditions: Mapping[str, Sequence[Condition]],
    targets: Tensor | None,
    metric: Metric,
    batch_size: int | None,
    edit: str,
) -> Effect:
    """Run the intact model and each condition. A condition's several draws are averaged."""
    name = metric_name(metric)
    targets = own_answers(editor, feed, batch_size) if targets is None else targets
    targets = checked_targets(targets, metric, editor, feed)
    everything: dict[str, Sequence[Condition]] = {"intact": [lambda rows: {}], **conditions}
    scores: dict[str, list[Tensor]] = {condition: [] for condition in everything}
    answers: dict[str, list[Tensor]] = {condition: [] for condition in everything}
    meters = {condition: _Meter() for condition in everything}
    for rows in with_progress(batches(editor.model, feed, batch_size), edit):
        for condition, draws in everything.items():
            measured: list[Tensor] = []
            for draw in draws:
                changes = {site: meters[condition].watch(change) for site, change in draw(rows).items()}
                logits = editor.run(feed[rows], changes)
                if not measured:
                    answers[condition].append(logits.argmax(-1))
                measured.append(measure(metric, logits, targets[rows]))
            scores[condition].append(torch.stack(measured).mean(0))
    table = pd.DataFrame(
        [(c, *estimate(metric, torch.cat(scores[c], 1)), meters[c].root_mean_square) for c in everything],
        columns=["condition", "score", "low", "high", "edit_size"],
    )
    return Effect(edit, name, table, {condition: torch.cat(parts) for condition, parts in answers.items()})


class _Meter:
    """Measures how large some changes are."""

    def __init__(self) -> None:
        self.squares: Tensor | float = 0.0
        self.count = 0

    def watch(self, change: Change) -> Change:
        def measured(activation: Tensor, at: slice) -> Tensor:
            edited = change(activation, at)
            self.squares = self.squares + (edited - activation).float().nan_to_num_(0).square_().sum()
            self.count += activation.numel()
            return edited

        return measured

    @property
    def root_mean_square(self) -> float:
        return (float(self.squares) / max(self.count, 1)) ** 0.5
