"""Distributed alignment search (Geiger et al. 2024): the smallest subspace whose swap moves a variable."""

import copy
import math
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor, nn

from probes import theme
from probes.causal.alignment_fitting import DirectionSearch, FittedDirections
from probes.causal.interchange import Goal, Interchange
from probes.causal.interventions import Editor, paired
from probes.causal.scoring import Scoring, targets_of
from probes.hooks.positions import Positions
from probes.hooks.running import IGNORE, Inputs, evaluating
from probes.result import Result, error_bars
from probes.untrained import untrained_copy

LEAST_PAIRS = 32
_DOES_NOTHING, _SAME = 0.1, 0.95
_COLOURS = {"whole site": theme.SKY, "untrained model": theme.ORANGE, "shuffled variable": theme.LIGHT_GREY}
_COLUMNS = ["condition", "rank", "accuracy", "low", "high", "kept", "validation", "steps"]


@dataclass(frozen=True, eq=False)
class Subspace(Result):
    """Where a variable can be swapped. If nowhere, `rank` and `accuracy` are 0, and `reason` says why.

    On held-out pairs, `accuracy` is the share of the answers that should change which become the target, and
    `kept` the share of the others that are right. `table` has both for each rank and each control.
    `is_answer` says that the targets are the source's own answers, so the variable may be just the answer.
    """

    directions: Float[Tensor, "rank features"]
    rank: int
    accuracy: float
    kept: float
    table: pd.DataFrame
    is_answer: bool = field(repr=False)
    reason: str | None = field(repr=False)

    def summary(self) -> str:
        if self.reason:
            return f"No subspace was found: {self.reason}"
        kept = "" if math.isnan(self.kept) else f", and keeps {self.kept:.1%} of the others"
        moved = f"moves {self.accuracy:.1%} of the answers that should change{kept}"
        doubt = "; these pairs cannot tell the variable from the answer" * self.is_answer
        return f"Swapping a subspace of rank {self.rank} {moved}{doubt}"

    def plot(self) -> go.Figure:
        table, figure = self.table.drop_duplicates(["condition", "rank"], keep="last"), go.Figure()
        x = table["condition"].where(table["condition"] != "learned", "rank " + table["rank"].astype(str))
        colours = table["condition"].map(_COLOURS).fillna(theme.BLUE)
        bars = error_bars(table, "accuracy") | {"color": theme.GREY}
        figure.add_bar(x=x, y=table["accuracy"], error_y=bars, marker_color=colours, showlegend=False)
        ring = {"symbol": "diamond", "size": 10, "color": "white", "line": {"color": theme.INK, "width": 1.5}}
        figure.add_scatter(x=x, y=table["kept"], mode="markers", marker=ring, name="other answers<br>kept")
        figure.update_layout(showlegend=True, yaxis={"tickformat": ".0%", "range": [0, 1.05]})
        return theme.style(figure, self.summary(), "swap", "answers moved to the target")


def find_subspace(
    model: nn.Module,
    base: Inputs,
    source: Inputs,
    site: str,
    targets: Tensor,
    positions: Positions = None,
    rank: int | None = None,
    *,
    mask: Tensor | None = None,
    steps: int = 1500,
    seed: int = 0,
    batch_size: int | None = None,
) -> Subspace:
    """Learn the directions of a site which, taken from `source`, make the model answer `targets` on `base`.

    `targets` are the answers if the variable took the source's value, with -100 where none is scored. `rank`
    is by default the smallest that does as well as any up to 64, and `steps` limits Adam's over all ranks.
    A subspace is reported if it surely moves half the answers, with half the errors of the same search on a
    shuffled variable and on an untrained copy, and if patching the whole site changes answers too.
    """
    if targets is None:
        raise ValueError("targets are needed: the answers on base if the variable took the source's value")
    with torch.inference_mode(False), evaluating(model):
        # Weights that were made in inference mode cannot take part in a backward pass, and their copies can.
        model = copy.deepcopy(model) if any(w.is_inference() for w in model.parameters()) else model
        feeds = paired(model, base, source, mask)
        editor = Editor(model, site, feeds[0])
        site = editor.only_site()
        marks, width = editor.positions(site, positions, feeds[0]), editor.examples[site][0, 0].numel()
        if rank is not None and not (hasattr(rank, "__index__") and 1 <= rank <= width):
            raise ValueError(f"rank must be a whole number from 1 to {width}, the site's width, not {rank!r}")

        def lined_up(given: Tensor) -> Tensor:
            scoring = Scoring.of(editor, feeds[0], {}, given, "accuracy", None, batch_size, feeds[1])
            return scoring.targets.reshape(len(marks), -1).cpu()

        def untrained(draw: int) -> Interchange:
            twin = Editor(untrained_copy(model, 2 * seed + draw), site, feeds[0])
            return Interchange(twin, feeds, marks, batch_size)

        targets, pairs = lined_up(targets), Interchange(editor, feeds, marks, batch_size)
        before, after = (
            own if (given := targets_of(side, None)) is None else lined_up(given)
            for side, own in zip((base, source), pairs.answers, strict=True)
        )
        targets, rows = targets.where(pairs.reach(targets != IGNORE), IGNORE), list[dict[str, Any]]()
        _require_differences(pairs, targets, before)
        goal = Goal(targets, before, seed, marks.device)
        found = _search(DirectionSearch(pairs, goal, seed), untrained, rank, steps, rows)
    is_answer = bool((targets == after)[(targets != IGNORE) & goal.changes.any(0)].double().mean() >= _SAME)
    table = pd.DataFrame(rows, columns=_COLUMNS)
    if isinstance(found, str):
        return Subspace(torch.zeros(0, width), 0, 0.0, math.nan, table, is_answer, found)
    scores = found["rank"], found["accuracy"], found["kept"]
    return Subspace(found["directions"], *scores, table, is_answer, None)


def _search(
    learner: DirectionSearch,
    untrained: Callable[[int], Interchange],
    rank: int | None,
    steps: int,
    rows: list[dict],
) -> dict[str, Any] | str:
    """Add what is measured to `rows`. The chosen row if it passes every control, or else why it does not."""
    pairs, goal = learner.pairs, learner.goal

    def scored(condition: str, on: Interchange, fit: FittedDirections) -> dict[str, Any]:
        own = {"condition": condition, "rank": len(fit.directions), "validation": fit.score}
        rows.append(vars(fit) | own | goal.scores(on, goal.test, fit.directions))
        return rows[-1]

    def control(condition: str, on: Interchange) -> float:
        fit = DirectionSearch(on, goal, learner.seed).fit(found["rank"], chosen.steps)
        return scored(condition, on, fit)["score"]

    rows.append(goal.scores(pairs, goal.test, None) | {"condition": "whole site", "rank": pairs.width})
    if (stirred := rows[0]["stirred"]) < _DOES_NOTHING:
        return f"patching the whole site changes only {stirred:.0%} of the answers that should change"
    fits, chosen = learner.search(rank, steps)
    found = {fit: scored("learned", pairs, fit) for fit in fits}[chosen]
    best, bar = f"the best, of rank {found['rank']}, gets {found['score']:.0%}", 2 * found["score"] - 1
    if found["least"] < 0.5:
        kind = "change" if found["accuracy"] == found["score"] else "stay"
        return f"{best} of the answers that should {kind}" + ", and the steps ran out" * learner.cut_short
    if (shuffled := control("shuffled variable", pairs.shuffled(goal.shuffle))) > bar:
        return f"{best}, and a shuffled variable gets {shuffled:.0%}"
    # On a very small task one copy may be right by luck, so a second has to confirm it.
    if all(control("untrained model", untrained(draw)) > bar for draw in range(2)):
        return f"{best}, and an untrained copy of the model gets {rows[-1]['score']:.0%}"
    return found


def _require_differences(pairs: Interchange, targets: Tensor, before: Tensor) -> None:
    ours, theirs = (answers[targets != IGNORE] for answers in pairs.answers)
    # An untrained model may give one answer to everything, which is no fault of the pairs.
    if ours.equal(theirs) and (len(ours.unique()) > 1 or pairs.own.equal(pairs.donated)):
        raise ValueError("the model gives the same answers on base and source; choose pairs that differ")
    if (n := int(((targets != before) & (targets != IGNORE)).any(1).sum())) < LEAST_PAIRS:
        raise ValueError(
            f"the targets differ from the answers on base in only {n} pairs, and {LEAST_PAIRS} are needed; "
            "give more pairs whose answer should change"
        )
