"""Zero, mean and resample ablation of sites and of single heads."""

import functools
from collections.abc import Iterable, Sequence

import pandas as pd
import torch
from torch import Tensor, nn

from probes.causal.effects import Condition, Effect, Metric, compare
from probes.causal.interventions import Editor, overwrite
from probes.hooks.positions import Positions
from probes.hooks.running import Feed, Inputs, batches, evaluating
from probes.hooks.sites import beside_pattern, layer_labels, pattern_sites
from probes.precision import widened


class _Replacement:
    """What an ablation writes in place of the activations."""

    def __init__(self, editor: Editor, feed: Feed, method: str, seed: int, batch_size: int | None) -> None:
        if method not in ("zero", "mean", "resample"):
            raise ValueError(f"method must be 'zero', 'mean' or 'resample', not {method!r}")
        if method != "zero" and len(feed) < 2:
            raise ValueError(f"{method} ablation needs at least two sequences")
        self.editor, self.feed, self.method = editor, feed, method
        self.real = {site: editor.region(site, None, None, feed) for site in editor.sites}
        self.constants = {site: torch.zeros_like(example) for site, example in editor.examples.items()}
        if method == "mean" or (method == "resample" and feed.mask is not None):
            self.constants = self._means(batch_size)
        # One cycle through a random order, so that no sequence is its own donor.
        order = torch.randperm(len(feed), generator=torch.Generator().manual_seed(seed))
        self.donors = torch.empty_like(order).scatter_(0, order, order.roll(1)).to(feed.main.device)
        self.values = functools.lru_cache(maxsize=1)(self._values)

    def _means(self, batch_size: int | None) -> dict[str, Tensor]:
        sums = {site: widened(x) for site, x in self.constants.items()}
        for rows in batches(self.editor.model, self.feed, batch_size):
            for site, x in self.editor.record(self.feed[rows]).items():
                sums[site] += x.where(self.real[site][rows], 0).sum(0, keepdim=True, dtype=sums[site].dtype)
        return {site: total / self.real[site].sum(0).clamp(min=1) for site, total in sums.items()}

    def _values(self, start: int, stop: int) -> dict[str, Tensor]:
        if self.method != "resample":
            return self.constants
        donors = self.donors[start:stop]
        recorded = self.editor.record(self.feed[donors])
        # Where the donor is only padding, the mean stands in.
        return {site: x.where(self.real[site][donors], self.constants[site]) for site, x in recorded.items()}

    def within(self, regions: dict[str, Tensor]) -> Condition:
        return lambda rows: {
            site: overwrite(region[rows], self.values(rows.start, rows.stop)[site])
            for site, region in regions.items()
        }


def ablate(
    model: nn.Module,
    inputs: Inputs,
    sites: str | Iterable[str],
    targets: Tensor | None = None,
    *,
    method: str = "mean",
    positions: Positions = None,
    heads: int | Sequence[int] | None = None,
    metric: Metric = "accuracy",
    mask: Tensor | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> Effect:
    """Ablate the sites together, and score the model: `effect["intact"]` and `effect["edited"]`.

    Args:
        targets: classes lined up with the logits, -100 where nothing is scored. By default, the
            intact model's own answers.
        method: write zeros, each position's "mean" over the sequences, or "resample" from another sequence.
        positions: indices, a slice, or booleans `[batch, pos]`; all by default.
        heads: the heads to ablate, at a site that has them.
        metric: "accuracy", "loss", or `metric(logits, targets)` giving one number per sequence.
    """
    feed = Feed.beside(model, inputs, mask)
    with evaluating(model):
        editor = Editor(model, sites, feed)
        regions = {site: editor.region(site, positions, heads, feed) for site in editor.sites}
        conditions = {"edited": [_Replacement(editor, feed, method, seed, batch_size).within(regions)]}
        return compare(editor, feed, conditions, targets, metric, batch_size, f"{method.title()} ablation")


def ablate_heads(
    model: nn.Module,
    inputs: Inputs,
    targets: Tensor | None = None,
    *,
    sites: str | Iterable[str] | None = None,
    method: str = "mean",
    positions: Positions = None,
    metric: Metric = "accuracy",
    mask: Tensor | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> Effect:
    """Ablate each head in turn. A condition is named like `L1H0`, and the table has its site and head.

    `sites` are by default every layer's `z`. The other arguments are those of `ablate`.
    """
    feed = Feed.beside(model, inputs, mask)
    with evaluating(model):
        editor = Editor(model, sites or [beside_pattern(name, "z") for name in pattern_sites(model)], feed)
        heads = {
            f"{layer}H{head}": (site, head)
            for site, layer in layer_labels(editor.sites).items()
            for head in range(editor.n_heads(site))
        }
        replacement = _Replacement(editor, feed, method, seed, batch_size)
        conditions = {
            name: [replacement.within({site: editor.region(site, positions, head, feed)})]
            for name, (site, head) in heads.items()
        }
        title = f"{method.title()} ablation of one head"
        effect = compare(editor, feed, conditions, targets, metric, batch_size, title)
    effect.table.insert(1, "site", [None, *(site for site, _ in heads.values())])
    effect.table.insert(2, "head", pd.array([None, *(head for _, head in heads.values())], dtype="Int64"))
    return effect
