"""Activation patching: copy activations from a run on one input into a run on another."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from probes import intervals, theme
from probes.causal import resuming
from probes.causal.interventions import Editor, Units, overwrite, paired, require_same_decoders
from probes.causal.scoring import Metric, Score, SweepScoring, metric_name, quantity
from probes.causal.stepping import Steps
from probes.hooks.positions import Positions
from probes.hooks.running import (
    Feed,
    Inputs,
    batches,
    default_batch_size,
    evaluating,
    with_progress,
)
from probes.result import Result, error_bars

_STEPS = {"position": "patched position", "prefix": "end of the patched prefix", "head": "head", "layer": ""}
_DIFFERENCE = "logit difference"


def patch(
    model: nn.Module,
    base: Inputs,
    source: Inputs,
    sites: str | Iterable[str],
    *,
    positions: Positions = None,
    heads: Units = None,
    neurons: Units = None,
    mask: Tensor | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """The logits on `base` when the sites hold their values on `source`.

    `positions`, `heads` and `neurons` choose a part of each site, as in `ablate`.
    """
    feed, donor = paired(model, base, source, mask)
    with evaluating(model):
        editor = Editor(model, sites, feed)
        if not all(editor.aligned.values()):
            require_same_decoders(feed, donor)
        regions = {site: editor.region(site, positions, heads, feed, neurons) for site in editor.sites}
        for rows in batches(model, feed, batch_size):
            changes = {
                site: overwrite(regions[site][rows], x) for site, x in editor.record(donor[rows]).items()
            }
            part = editor.run(feed[rows], changes)
            if rows.start == 0:
                logits = part.new_empty(len(feed), *part.shape[1:])
            logits[rows] = part
    return logits


@dataclass(frozen=True, eq=False)
class Patching(Result):
    """A sweep of patches. Recovery is 0 where the metric stays at the base run's, and 1 at the source's.

    `table` has a row per patch: site, the position, prefix end or head, the mean metric as `score`,
    and `recovery` with its 95% interval. The tensors hold the metric for each of `pairs`, the rows of the
    inputs that have something to score. `against` is "targets", or "source" for the model's answers there.
    A step's means are over the pairs that have its position, which `present` marks.
    """

    by: str
    metric: str
    table: pd.DataFrame
    sites: tuple[str, ...] = field(repr=False)
    patched: Float[Tensor, "site step batch"] = field(repr=False)
    base: Float[Tensor, " batch"] = field(repr=False)
    source: Float[Tensor, " batch"] = field(repr=False)
    pairs: Int[Tensor, " batch"] | None = field(default=None, repr=False)
    against: str = "targets"
    over: str = field(default="", repr=False)
    present: Bool[Tensor, "step batch"] | None = field(default=None, repr=False)

    @property
    def scores(self) -> Float[Tensor, "site step"]:
        return _mean(self.patched, self.present)

    @property
    def recovery(self) -> Float[Tensor, "site step"]:
        return _mean(self.patched - self.base, self.present) / _mean(self.source - self.base, self.present)

    def summary(self) -> str:
        what = f"{quantity(self.metric, self.against)} {self.over}".strip()
        if self.metric == _DIFFERENCE:
            what = f"{_DIFFERENCE} between the intact model's two answers {self.over}".strip()
        if self.table.recovery.isna().all():
            return f"Base and source have the same mean {what}, so there is nothing to recover"
        if self.by == "prefix":
            ends = self.table[self.table.recovery >= 0.9].groupby("site", sort=False).prefix.first()
            enough = ends.map(lambda end: end + 1 if str(end).isdecimal() else f"up to position {end}")
            lengths = ", ".join(str(enough.get(site, "none")) for site in self.sites)
            return f"The shortest prefix that recovers 90% of the {what}, site by site: {lengths}"
        best = self.table.loc[self.table.recovery.idxmax()]
        at = "" if self.by == "layer" else f" at {self.by} {best[self.by]}"
        return f"Patching {best.site}{at} recovers the most: {best.recovery:.0%} of the {what}"

    def plot(self) -> go.Figure:
        sites, title = [theme.text(site) for site in self.sites], theme.text(self.summary())
        if self.by == "layer":
            recovery = self.table.recovery
            figure = go.Figure(go.Bar(x=sites, y=recovery, error_y=error_bars(self.table, "recovery")))
            return theme.style(theme.reference_line(figure, 1, "source"), title, "site", "recovery")
        heatmap = go.Heatmap(
            z=self.recovery.numpy().round(4),
            x=[theme.text(x) if isinstance(x, str) else x for x in self.table[self.by].unique()],
            y=sites,
            colorscale=theme.DIVERGING,
            zmin=-1,
            zmax=1,
            colorbar_title="recovery",
        )
        figure = go.Figure(heatmap).update_xaxes(dtick=1 if self.patched.shape[1] <= 20 else None)
        return theme.style(figure, title, _STEPS[self.by], "site", height=220 + 32 * len(sites))


def patch_sweep(
    model: nn.Module,
    base: Inputs,
    source: Inputs,
    sites: str | Iterable[str] = "*blocks.*.hook_resid_pre",
    *,
    by: str = "position",
    positions: Positions | Sequence[str] = None,
    output: Positions = -1,
    metric: Metric | None = None,
    targets: Tensor | None = None,
    mask: Tensor | None = None,
    batch_size: int | None = None,
) -> Patching:
    """Patch one thing at a time from `source` into `base`, and see how far the answer moves.

    Args:
        by: at each site, patch each "position", each "prefix" (positions 0 to t), each "head", or the
            whole "layer".
        positions: the positions or prefix ends to try; with a mask, negative ones count from each
            sequence's last real token. Booleans, or the name of a boolean latent, step through each
            sequence's first mark, its second, and so on. A list of names patches all of one name at each
            step. For heads and layers, where to patch.
        output: the output positions to score, in the forms of `ablate`'s `positions`. None scores all.
        metric: by default the logit of the model's answer on `source` minus that of its answer on `base`.
            Otherwise "accuracy", "loss", or `metric(logits, targets)` giving one number per sequence,
            where `logits` has lost its position axis if `output` is an int.
        targets: for the metric, one entry per sequence or per output. By default those that `source`
            brings, or else the model's answers on it. Pairs with only -100 to score are left out.
        mask: true at the real tokens of both inputs. Each base must end where its source does.
    """
    if by not in _STEPS:
        raise ValueError(f"by must be one of {', '.join(_STEPS)}, not {by!r}")
    if metric is None and targets is not None:
        raise ValueError("targets need a metric, such as 'accuracy' or 'loss'")
    name = _DIFFERENCE if metric is None else metric_name(metric)
    feed, donor = paired(model, base, source, mask)
    output = int(output) if getattr(output, "ndim", None) == 0 else output  # type: ignore[arg-type]
    with evaluating(model):
        editor = Editor(model, sites, feed)
        steps = Steps.of(editor, feed, by, positions)
        scoring = SweepScoring(editor, (feed, donor), metric, targets, source, output)
        if metric is None and all(scoring.same_answers(rows) for rows in batches(model, feed, batch_size)):
            raise ValueError(
                "the model gives the same answers on base and source, so there is nothing to recover"
            )
        names = list(editor.sites)
        plain = by == "position" and steps.are_columns and donor.mask is None
        skipping = plain and resuming.can_skip_positions(model, feed, names)
        columns: Any = steps.labels
        parts = []
        for rows in with_progress(batches(model, feed, batch_size), "patching"):
            part, pick = feed[rows], functools.partial(scoring.pick, rows)
            rewinder = resuming.PatchReplayer(model, part, names, columns, batch_size) if skipping else None
            values, theirs = editor.observe(donor[rows])
            theirs = pick(theirs)
            ours = pick(rewinder.logits if rewinder else editor.run(part, {}))
            score = scoring.scorer(rows, ours, theirs)
            if rewinder:
                patched = _by_rewinding(rewinder, values, output if isinstance(output, int) else None, score)
            else:
                own = {site: (real[rows], marks[:, rows]) for site, (real, marks) in steps.regions.items()}
                patched = _by_hooks(editor, part, values, own, pick, score, batch_size)
            parts.append((patched, score(ours), score(theirs)))
    patched, before, after = (
        torch.cat(tensors, -1).cpu()[..., scoring.pairs] for tensors in zip(*parts, strict=True)
    )
    if patched.isnan().any():
        raise ValueError("the model's output or the metric holds NaN")
    present = steps.present[:, scoring.pairs]
    table = _tabulate(names, by, steps.labels, patched, before, after, present)
    facts = scoring.pairs, scoring.against, scoring.over, present
    return Patching(by, name, table, tuple(names), patched, before, after, *facts)


def _by_hooks(
    editor: Editor,
    feed: Feed,
    values: dict[str, Tensor],
    regions: dict[str, tuple[Tensor, Tensor]],
    pick: Callable[[Tensor], Tensor],
    score: Score,
    batch_size: int | None,
) -> Float[Tensor, "site step batch"]:
    """Run several patches of a small batch side by side, from the patched block where the model allows."""
    model, size = editor.model, len(feed)
    entries = resuming.block_inputs(model, feed, list(values)) if resuming.can_resume(model, feed) else {}
    together = max(1, (batch_size or default_batch_size(model, feed.length)) // size)
    scores = []
    for site, (real, steps) in regions.items():
        for group in steps.split(together):
            copies = torch.arange(size, device=feed.main.device).repeat(len(group))
            tiled, call = feed[copies], None
            if site in entries:
                start = resuming.block_of(site)
                call = functools.partial(model, entries[site][copies], tiled.mask, start_at_layer=start)
            change = overwrite((real & group).flatten(0, 1), values[site][copies])
            scores += [score(pick(logits)) for logits in editor.run(tiled, {site: change}, call).split(size)]
    return torch.stack(scores).view(len(regions), -1, size)


def _by_rewinding(
    rewinder: resuming.PatchReplayer, values: dict[str, Tensor], output: int | None, score: Score
) -> Float[Tensor, "site step batch"]:
    """In a causal model, a patch changes only the later layers at the later positions."""
    last_only = output in (-1, rewinder.logits.shape[1] - 1)
    scores: dict[str, list[Tensor]] = {site: [] for site in values}
    with closing(rewinder.rerun(values, last_only)) as reruns:
        for site, later in reruns:
            if last_only:
                logits = later[:, -1]
            else:
                logits = torch.cat([rewinder.logits[:, : -later.shape[1]], later], 1)
                logits = logits if output is None else logits[:, output]
            scores[site].append(score(logits))
    return torch.stack([torch.stack(own) for own in scores.values()])


def _mean(values: Tensor, present: Tensor | None) -> Tensor:
    return values.mean(-1) if present is None else (values * present).sum(-1) / present.sum(-1)


def _tabulate(
    sites: list[str],
    by: str,
    steps: Sequence[Any],
    patched: Tensor,
    base: Tensor,
    source: Tensor,
    present: Tensor,
) -> pd.DataFrame:
    moved, gaps = (
        (x * present).expand_as(patched).flatten(0, 1).double().numpy()
        for x in (patched - base, source - base)
    )
    nothing = intervals.Estimate(np.nan, np.nan, np.nan)
    recovery = [
        intervals.ratio(row, gap) if gap.sum() else nothing for row, gap in zip(moved, gaps, strict=True)
    ]
    table = pd.DataFrame(itertools.product(sites, steps), columns=["site", by])
    table["score"] = _mean(patched, present).flatten().numpy()
    table[["recovery", "low", "high"]] = np.array(recovery)
    return table.drop(columns="layer", errors="ignore")
