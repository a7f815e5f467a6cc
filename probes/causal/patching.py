"""Activation patching: copy activations from a run on one input into a run on another."""

import functools
import itertools
from collections.abc import Callable, Iterable, Sequence
from contextlib import closing
from dataclasses import dataclass, field

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from probes import intervals, theme
from probes.causal import resuming
from probes.causal.interventions import Editor, overwrite, paired, require_same_decoders
from probes.causal.scoring import Metric, Score, SweepScoring, metric_name, quantity
from probes.hooks.positions import Positions
from probes.hooks.running import (
    Feed,
    Inputs,
    as_tensor,
    batches,
    default_batch_size,
    evaluating,
    with_progress,
)
from probes.result import Result, error_bars
from probes.selection import require_unambiguous

_STEPS = {"position": "patched position", "prefix": "end of the patched prefix", "head": "head", "layer": ""}
_DIFFERENCE = "logit difference"


def patch(
    model: nn.Module,
    base: Inputs,
    source: Inputs,
    sites: str | Iterable[str],
    *,
    positions: Positions = None,
    heads: int | Sequence[int] | None = None,
    mask: Tensor | None = None,
    batch_size: int | None = None,
) -> Tensor:
    """The logits on `base` when the sites, at these positions and heads, hold their values on `source`.

    `positions` are indices, a slice, or booleans `[batch, pos]`; all by default.
    """
    feed, donor = paired(model, base, source, mask)
    require_unambiguous(positions, feed)
    with evaluating(model):
        editor = Editor(model, sites, feed)
        if not all(editor.aligned.values()):
            require_same_decoders(feed, donor)
        regions = {site: editor.region(site, positions, heads, feed) for site in editor.sites}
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

    @property
    def scores(self) -> Float[Tensor, "site step"]:
        return self.patched.mean(-1)

    @property
    def recovery(self) -> Float[Tensor, "site step"]:
        return (self.scores - self.base.mean()) / (self.source - self.base).mean()

    def summary(self) -> str:
        what = f"{quantity(self.metric, self.against)} {self.over}".strip()
        if self.metric == _DIFFERENCE:
            what = f"{_DIFFERENCE} between the intact model's two answers {self.over}".strip()
        if self.table.recovery.isna().all():
            return f"Base and source have the same mean {what}, so there is nothing to recover"
        if self.by == "prefix":
            ends = self.table[self.table.recovery >= 0.9].groupby("site", sort=False).prefix.first()
            enough = ends.map(lambda end: end + 1 if end >= 0 else f"up to position {end}")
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
            x=self.table[self.by].unique(),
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
    positions: Sequence[int] | None = None,
    output: int | None = -1,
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
            sequence's last real token. For heads and layers, where to patch.
        output: the output position to score; with a mask, negative ones count from the last real token.
            None scores all.
        metric: by default the logit of the model's answer on `source` minus that of its answer on `base`.
            Otherwise "accuracy", "loss", or `metric(logits, targets)` giving one number per sequence,
            where `logits` has lost its position axis unless `output` is None.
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
    with evaluating(model):
        editor = Editor(model, sites, feed)
        steps, regions = _plan(editor, feed, by, positions)
        scoring = SweepScoring(editor, (feed, donor), metric, targets, source, output)
        if metric is None and all(scoring.same_answers(rows) for rows in batches(model, feed, batch_size)):
            raise ValueError(
                "the model gives the same answers on base and source, so there is nothing to recover"
            )
        names = list(editor.sites)
        skipping = by == "position" and donor.mask is None and resuming.can_skip_positions(model, feed, names)
        parts = []
        for rows in with_progress(batches(model, feed, batch_size), "patching"):
            part, pick = feed[rows], functools.partial(scoring.pick, rows)
            rewinder = resuming.Rewinder(model, part, names, steps, batch_size) if skipping else None
            values, theirs = editor.observe(donor[rows])
            theirs = pick(theirs)
            ours = pick(rewinder.logits if rewinder else editor.run(part, {}))
            score = scoring.scorer(rows, ours, theirs)
            if rewinder:
                patched = _by_rewinding(rewinder, values, output, score)
            else:
                own = {site: (real[rows], marks[:, rows]) for site, (real, marks) in regions.items()}
                patched = _by_hooks(editor, part, values, own, pick, score, batch_size)
            parts.append((patched, score(ours), score(theirs)))
    patched, before, after = (
        torch.cat(tensors, -1).cpu()[..., scoring.pairs] for tensors in zip(*parts, strict=True)
    )
    if patched.isnan().any():
        raise ValueError("the model's output or the metric holds NaN")
    table = _tabulate(names, by, steps, patched, before, after)
    return Patching(
        by, name, table, tuple(names), patched, before, after, scoring.pairs, scoring.against, scoring.over
    )


def _plan(
    editor: Editor, feed: Feed, by: str, positions: Sequence[int] | None
) -> tuple[list[int], dict[str, tuple[Tensor, Tensor]]]:
    """The steps, and for each site what may be patched in each sequence and what each step patches there."""
    sizes = {editor.n_heads(site) if by == "head" else x.shape[1] for site, x in editor.examples.items()}
    if by != "layer" and len(sizes) > 1:
        raise ValueError(f"the sites differ in their number of {'heads' if by == 'head' else 'positions'}")
    size = 1 if by == "layer" else sizes.pop()
    steps, along_positions = list(range(size)), by in ("position", "prefix")
    if not along_positions:
        require_unambiguous(positions, feed)
    elif positions is not None:
        marked = editor.positions(next(iter(editor.sites)), positions, Feed(feed.main, None, {}))
        steps = marked.any(0).nonzero()[:, 0].tolist()
        if (
            not isinstance(positions, slice)
            and (given := as_tensor(positions, "positions")).dtype != torch.bool
        ):
            if given.ndim > 1:
                raise ValueError("a sweep tries the same positions in all sequences, so give them as a list")
            if not all(editor.positions(site, None, feed).all() for site in editor.sites):
                steps = sorted(given.unique().tolist(), key=lambda step: (step < 0, step))
    regions = {}
    for site, example in editor.examples.items():
        everything = torch.arange(size, device=example.device)
        chosen = everything[steps, None, None].expand(-1, len(feed), 1).clone()
        for number, step in enumerate(steps):
            if step < 0:
                chosen[number] = editor.positions(site, step, feed).int().argmax(1, keepdim=True)
        shape = [len(steps), len(feed)] + [1] * (example.ndim - 1)
        shape[3 if by == "head" else 2] = size
        marks = everything <= chosen if by == "prefix" else everything == chosen
        regions[site] = (
            editor.region(site, None if along_positions else positions, None, feed),
            marks.view(shape),
        )
    return steps, regions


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
    rewinder: resuming.Rewinder, values: dict[str, Tensor], output: int | None, score: Score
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


def _tabulate(
    sites: list[str], by: str, steps: list[int], patched: Tensor, base: Tensor, source: Tensor
) -> pd.DataFrame:
    moved, gap = (patched - base).flatten(0, 1).double().numpy(), (source - base).double().numpy()
    nothing = intervals.Estimate(np.nan, np.nan, np.nan)
    recovery = [intervals.ratio(row, gap) if gap.sum() else nothing for row in moved]
    table = pd.DataFrame(itertools.product(sites, steps), columns=["site", by])
    table["score"] = patched.mean(-1).flatten().numpy()
    table[["recovery", "low", "high"]] = np.array(recovery)
    return table.drop(columns="layer", errors="ignore")
