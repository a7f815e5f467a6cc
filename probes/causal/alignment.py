"""Distributed alignment search (Geiger et al. 2024): the smallest subspace whose swap moves a variable."""

from dataclasses import dataclass, field

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor, nn

from probes import theme
from probes.causal.alignment_fitting import Fit, Goal, Learner
from probes.causal.interchange import Interchange
from probes.causal.interventions import Editor, paired
from probes.causal.scoring import Scoring, targets_of
from probes.hooks.positions import Positions
from probes.hooks.running import IGNORE, Inputs, evaluating
from probes.result import Result, error_bars
from probes.selection import require_unambiguous
from probes.untrained import untrained_copy

LEAST_PAIRS = 32
_DOES_NOTHING, _SAME = 0.1, 0.95
_COLOURS = {"whole site": theme.INK, "untrained model": theme.ORANGE, "shuffled variable": theme.GREY}


@dataclass(frozen=True, eq=False)
class Subspace(Result):
    """Where a variable can be swapped. If nowhere, `rank` and `accuracy` are 0, and `reason` says why.

    `accuracy` is the share of the answers that should change which become the target, on held-out pairs, and
    `kept` the share of the others that are right. `table` has both for each rank that was learned and for
    each control, with the `validation` score by which the rank was chosen. `is_answer` says that the targets
    are the source's own answers, so that these pairs cannot tell the variable from the answer.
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
        kept = "" if pd.isna(self.kept) else f", and keeps {self.kept:.1%} of the others"
        moved = f"moves {self.accuracy:.1%} of the answers that should change{kept}"
        doubt = "; these pairs cannot tell the variable from the answer itself" * self.is_answer
        return f"Swapping a subspace of rank {self.rank} {moved}{doubt}"

    def plot(self) -> go.Figure:
        table, figure = self.table.sort_values("condition", key=lambda x: x != "learned", kind="stable"), go.Figure()
        x = table["condition"].where(table["condition"] != "learned", "rank " + table["rank"].astype(str))
        colours = table["condition"].map(_COLOURS).fillna(theme.BLUE)
        bars = error_bars(table, "accuracy") | {"color": theme.GREY}
        figure.add_bar(x=x, y=table["accuracy"], error_y=bars, marker_color=colours, name="should change")
        ring = {"symbol": "diamond", "size": 10, "color": "white", "line": {"color": theme.INK, "width": 1.5}}
        figure.add_scatter(x=x, y=table["kept"], mode="markers", marker=ring, name="should stay")
        figure.update_yaxes(tickformat=".0%", range=[0, 1.05])
        return theme.style(figure, self.summary(), "what is swapped", "held-out answers that match the target")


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

    Half the pairs train the directions, a quarter choose the rank, and a quarter give the score. A subspace
    is reported if it surely removes half the error of the same search on an untrained copy and on a shuffled
    variable, and if patching the whole site changes answers too.

    Args:
        targets: the answers on `base` if the variable took the source's value; -100 where none is scored.
        positions: where to swap; all by default.
        rank: by default, the smallest that does as well as any up to 64.
        steps: the most Adam steps, over all ranks.
    """
    if targets is None:
        raise ValueError("targets are needed: the answers on base if the variable took the source's value")
    with torch.inference_mode(False), evaluating(model):
        feeds = paired(model, base, source, mask)
        require_unambiguous(positions, feeds[0])
        editor = Editor(model, site, feeds[0])
        site = editor.only_site()
        marks, width = editor.positions(site, positions, feeds[0]), editor.examples[site][0, 0].numel()
        if rank is not None and (not hasattr(rank, "__index__") or not 1 <= rank <= width):
            raise ValueError(f"rank must be a whole number from 1 to {width}, the site's width, not {rank!r}")

        def lined_up(given: Tensor) -> Tensor:
            scoring = Scoring.of(editor, feeds[0], {}, given, "accuracy", None, batch_size, feeds[1])
            return scoring.targets.reshape(len(marks), -1).cpu()

        targets, pairs = lined_up(targets), Interchange(editor, feeds, marks, batch_size)
        before, after = (
            own if (given := targets_of(side, None)) is None else lined_up(given)
            for side, own in zip((base, source), pairs.answers, strict=True)
        )
        targets = _within_reach(pairs, targets)
        _require_differences(pairs, targets, before)
        goal = Goal.of(targets, before, seed, marks.device)
        learner = Learner(pairs, goal, seed)

        whole = goal.run(pairs, goal.test, lambda gap, _: gap)[0]
        rows = [{"condition": "whole site", "rank": width, **goal.scores(whole)}]
        stirred = float((whole != pairs.answers[0])[goal.test][goal.changes[goal.test]].double().mean())
        live = (targets != IGNORE) & goal.changes.any(0)
        is_answer = bool((targets == after)[live].double().mean() >= _SAME)

        def scored(condition: str, by: Learner, fit: Fit) -> dict[str, float]:
            own = {"condition": condition, "rank": len(fit.directions), **by.test(fit)}
            rows.append(own | {"validation": fit.score, "steps": fit.steps})
            return rows[-1]

        def nothing(reason: str) -> Subspace:
            return Subspace(torch.zeros(0, width), 0, 0.0, float("nan"), _table(rows), is_answer, reason)

        if stirred < _DOES_NOTHING:
            return nothing(f"patching the whole site changes only {stirred:.0%} of the answers that should change")
        fits, chosen = learner.search(rank, steps)
        found = {fit: scored("learned", learner, fit) for fit in fits}[chosen]
        best = f"the best, of rank {found['rank']}, gets {found['score']:.0%}"
        if found["least"] < 0.5:
            return nothing(f"{best} of the answers that should {'change' if found['accuracy'] == found['score'] else 'stay'}")

        def control(condition: str, others: Interchange) -> float:
            by = Learner(others, goal, seed)
            return scored(condition, by, by.fit(len(chosen.directions), chosen.steps))["score"]

        bar = 2 * found["least"] - 1
        if (shuffled := control("shuffled variable", pairs.with_sources(goal.shuffle))) > bar:
            return nothing(f"{best}, and a shuffled variable gets {shuffled:.0%}")
        # On a very small task one copy may be right by luck, so a second has to confirm it.
        for draw in range(2):
            twin = Editor(untrained_copy(model, 2 * seed + draw), site, feeds[0])
            if (untrained := control("untrained model", Interchange(twin, feeds, marks, batch_size))) <= bar:
                return Subspace(
                    chosen.directions, len(chosen.directions), found["accuracy"], found["kept"], _table(rows), is_answer, None
                )  # fmt: skip
        return nothing(f"{best}, and an untrained copy of the model gets {untrained:.0%}")


def _table(rows: list[dict]) -> pd.DataFrame:
    return pd.DataFrame(rows, columns=["condition", "rank", "accuracy", "low", "high", "kept", "validation", "steps"])


def _within_reach(pairs: Interchange, targets: Tensor) -> Tensor:
    """Leave out the pairs with nothing to swap and, in a causal model, the answers that come before the swap."""
    marks = pairs.marks.cpu()
    reached = marks.any(1, keepdim=True)
    earlier = (marks.cumsum(1) == 0) & reached
    if pairs.editor.aligned[pairs.site] and marks.shape == targets.shape and (earlier & (targets != IGNORE)).any():
        rows = next(pairs.pieces(earlier.sum(1).argsort(descending=True, stable=True)[:8]))
        intact, edited = (pairs.logits(rows, lambda gap, _, by=by: by * gap) for by in (0, 1))
        if not ((intact != edited).any(-1).cpu() & earlier[rows.cpu()] & (targets[rows.cpu()] != IGNORE)).any():
            reached = reached & ~earlier
    return targets.where(reached, IGNORE)


def _require_differences(pairs: Interchange, targets: Tensor, before: Tensor) -> None:
    scored = targets != IGNORE
    ours, theirs = (answers[scored] for answers in pairs.answers)
    # An untrained model may give one answer to everything, which is no fault of the pairs.
    if ours.equal(theirs) and (len(ours.unique()) > 1 or pairs.own.equal(pairs.donated)):
        raise ValueError("the model gives the same answers on base and source; choose pairs on which they differ")
    if (n := int(((targets != before) & scored).any(1).sum())) < LEAST_PAIRS:
        raise ValueError(
            f"the targets differ from the answers on base in only {n} pairs, and {LEAST_PAIRS} are needed; "
            "give more pairs whose answer should change"
        )
