"""Which layers, heads and MLPs matter: the accuracy with each one mean-ablated."""

import math
from dataclasses import dataclass
from typing import Self

import pandas as pd
import plotly.graph_objects as go
import torch
from torch import Tensor

import probes
from probes import intervals, theme
from probes.hooks.running import Feed, evaluating, forward, logits_of
from probes.hooks.sites import beside_pattern
from probes.result import error_bars
from workbench.diagnosis.gathering import Evidence, Items, Results
from workbench.diagnosis.wording import listed, percent
from workbench.errors import Unsupported
from workbench.findings import Figure
from workbench.models.fitting import longest_first
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch

MATTERS = 0.02
_STREAM, _MOST_DRAWN, _MOST_NAMED, _ROWS = 103, 40, 5, 32
_COLOURS = {"layer": theme.INK, "head": theme.BLUE, "MLP": theme.VERMILION}


@dataclass(frozen=True, eq=False)
class Components(Evidence):
    """A component `matters` if ablating it costs two points of accuracy, and more than chance would."""

    name, title, order = "components", "Which parts matter", 30

    table: pd.DataFrame
    intact: float
    guess: float

    @classmethod
    def missing(cls, subject: Subject) -> str | None:
        if any(layer.parts or layer.heads for layer in subject.anatomy.layers):
            return None
        return "no residual block, attention layer or recurrent state was found in the model"

    @classmethod
    def gather(cls, results: Results) -> Self:
        subject = results.subject
        model, layers = subject.anatomy.model, subject.anatomy.layers
        cost = subject.width * sum(layer.n_heads + 3 * len(layer.parts) for layer in layers)
        # Sequences of one length stand together, for a model that must run them without their padding.
        drawn = longest_first(subject.sample(subject.rows(0.6, cost, least=48, most=1024), _STREAM))
        batch = for_the_layers(subject, drawn)
        answers: dict[tuple[str, str, str], Tensor] = {}
        for layer in layers:
            groups = {(layer.name, "layer"): [site for sites in layer.parts.values() for site in sites]}
            if len(layer.parts) > 1:
                groups |= {(layer.name + part, part): list(sites) for part, sites in layer.parts.items()}
            for (name, kind), sites in groups.items():
                if sites:
                    effect = probes.ablate(model, batch, sites)
                    answers[name.replace(kind, f" {kind}"), kind, layer.name] = effect.predictions["edited"]
            for pattern, heads in layer.heads.items():
                effect = probes.ablate_heads(model, batch, sites=beside_pattern(pattern, "z"))
                for head, condition in zip(heads, effect.table["condition"][1:], strict=True):
                    answers[f"{layer.name}H{head}", "head", layer.name] = effect.predictions[condition]

        def hits(given: Tensor) -> Tensor:
            return (
                ((given.cpu() == batch.targets) & (batch.targets != UNSCORED)).reshape(len(batch), -1).sum(1)
            )

        intact = hits(effect.predictions["intact"]).numpy()
        sizes, rows = (batch.targets != UNSCORED).reshape(len(batch), -1).sum(1).numpy(), []
        for component, given in answers.items():
            right = hits(given).numpy()
            drop = intervals.ratio(intact - right, sizes)
            matters = drop.value >= MATTERS and drop.low > 0
            rows.append((*component, *intervals.proportion(right, sizes), drop.value, matters))
        columns = ["component", "kind", "layer", "accuracy", "low", "high", "drop", "matters"]
        return cls(pd.DataFrame(rows, columns=columns), intact.sum() / sizes.sum(), results["accuracy"].guess)

    def _finest(self) -> pd.DataFrame:
        """Heads and MLPs; a whole layer stands for itself where it has neither."""
        divided = self.table.groupby("layer")["kind"].transform("size") > 1
        has_heads = self.table["layer"].isin(self.table["layer"][self.table["kind"] == "head"])
        whole = ((self.table["kind"] == "layer") & divided) | (
            (self.table["kind"] == "attention") & has_heads
        )
        return self.table[~whole]

    def summary(self) -> str:
        finest, layers = self._finest(), self.table[self.table["kind"] == "layer"]
        needed, sentences = finest[finest["matters"]].sort_values("accuracy"), []
        if len(needed):
            falls = [f"{percent(row.accuracy)} without {row.component}" for row in needed.itertuples()]
            start = f"Ablating one part at a time, accuracy falls from {percent(self.intact)} to"
            sentences.append(f"{start} {listed(falls[:_MOST_NAMED])}.")
        if len(needed) > _MOST_NAMED:
            sentences.append(f"It falls less for {len(needed) - _MOST_NAMED} more of {len(finest)} parts.")
        apart = layers["layer"].map(finest.groupby("layer")["drop"].sum()).astype(float)
        sentences += [
            f"The parts of {row.layer} back each other up: "
            f"without them all, accuracy is {percent(row.accuracy)}."
            for row in layers[layers["matters"] & (layers["drop"] > 2 * apart + MATTERS)][:2].itertuples()
        ]
        return (
            " ".join(sentences) or "Ablating any one layer, head or MLP costs under two points of accuracy."
        )

    def plot(self) -> go.Figure:
        table = self.table.nsmallest(_MOST_DRAWN, "accuracy").sort_index()
        figure = go.Figure()
        for kind, rows in table.groupby("kind", sort=False):
            colour = _COLOURS.get(kind, theme.SKY)
            figure.add_scatter(
                x=rows["component"], y=rows["accuracy"], name={"layer": "whole layer"}.get(kind, kind),
                mode="markers", marker={"color": colour, "size": 10}, error_y=error_bars(rows, "accuracy"),
            )  # fmt: skip
        order = {"categoryorder": "array", "categoryarray": table["component"]}
        figure.update_xaxes(type="category", range=[-0.5, len(table) - 0.1], **order)
        theme.reference_line(theme.reference_line(figure, self.intact, "intact"), self.guess, "best guess")
        figure.update_yaxes(tickformat=".0%", range=[-0.03, 1.08])
        worst = self._finest().nsmallest(1, "accuracy").iloc[0]
        title = f"Without {worst['component']}, accuracy falls to {percent(worst['accuracy'])}"
        return theme.style(
            figure, title if worst["matters"] else "No single part is needed", "ablated", "accuracy"
        )

    def items(self) -> Items:
        caption = (
            "Each point is the accuracy when one part's output is replaced by its mean at that position. "
            "L0H1 is head 1 of layer 0. A low point is a part that the model needs. A part that has a "
            "backup, or whose output is the same on every input, looks unneeded."
        )
        shown = f" The {_MOST_DRAWN} lowest are drawn." * (len(self.table) > _MOST_DRAWN)
        return (Figure("ablations", self.plot(), self.table, caption + shown),)


def for_the_layers(subject: Subject, batch: Batch) -> Batch:
    """The inputs of `anatomy.model`, with targets in the shape of its logits."""
    inside, model = subject.inside(batch), subject.anatomy.model
    with evaluating(model):
        own = logits_of(forward(model, Feed.of(inside[:8]))).cpu()
    expected, counted = subject.logits(batch[:8]).argmax(-1), batch.targets != UNSCORED
    given, targets = own.argmax(-1).reshape(len(own), -1), inside.targets
    if given.shape[1] == 1 and counted.sum(1).max() == 1:
        # A classifier's one answer, wherever the task puts its target.
        given, targets = given.expand_as(expected), targets.amax(1)
    elif given.shape[1] == targets.shape[1]:
        given = given[:, -expected.shape[1] :]
    if given.shape != expected.shape or (given != expected)[counted[:8]].any():
        targets = _where_they_are_read(subject, batch)
    return Batch(inside.tokens, targets.view(-1, *own.shape[1:-1]), mask=inside.mask)


def _where_they_are_read(subject: Subject, batch: Batch) -> Tensor:
    """For a task whose `forward` picks some positions' logits: its targets, moved to those positions."""
    model, inside, parts = subject.anatomy.model, subject.inside(batch), []
    for rows in torch.arange(len(batch)).split(_ROWS):
        with evaluating(model):
            own = logits_of(forward(model, Feed.beside(model, inside[rows]))).cpu().float()
        picked, wanted = subject.logits(batch[rows]).float(), batch.targets[rows]
        if own.ndim != 3 or own.shape[2] != picked.shape[2]:
            break
        distance, places = torch.cdist(picked, own, p=math.inf).min(2)
        # An answer that is not scored goes to a spare column.
        places = places.where(wanted != UNSCORED, own.shape[1])
        moved = wanted.new_full((len(rows), own.shape[1] + 1), UNSCORED).scatter(1, places, wanted)
        if (distance[wanted != UNSCORED] > 1e-3).any() or not moved.gather(1, places).equal(wanted):
            break
        parts.append(moved[:, :-1])
    else:
        return torch.cat(parts)
    raise Unsupported("the task's own `forward` changes the logits; move that step into the model")
