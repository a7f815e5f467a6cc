"""Zero, mean and resample ablation of sites and of single heads."""

from collections.abc import Iterable

import pandas as pd
import torch
from torch import Tensor, nn

from probes.causal.effects import Condition, Effect, compare
from probes.causal.interventions import Editor, Units, overwrite
from probes.causal.scoring import Metric, Output, Scoring, targets_of
from probes.causal.unpadding import PaddedAxes
from probes.hooks.positions import Positions
from probes.hooks.running import Feed, Inputs, batches, evaluating
from probes.hooks.sites import beside_pattern, layer_labels, pattern_sites
from probes.precision import widened


class _Replacement:
    """What an ablation writes in place of the activations. Sequences meet with their padding taken out."""

    def __init__(self, editor: Editor, feed: Feed, method: str, seed: int, batch_size: int | None) -> None:
        if method not in ("zero", "mean", "resample"):
            raise ValueError(f"method must be 'zero', 'mean' or 'resample', not {method!r}")
        if method != "zero" and len(feed) < 2:
            raise ValueError(f"{method} ablation needs at least two sequences")
        self.editor, self.feed, self.method = editor, feed, method
        self.layouts = {site: PaddedAxes.of(editor, site, feed) for site in editor.sites}
        self.constants = {site: torch.zeros_like(example) for site, example in editor.examples.items()}
        padded = any(layout.masks for layout in self.layouts.values())
        if method == "mean" or (method == "resample" and padded):
            self.constants = self._means(batch_size)
        # One cycle through a random order, so that no sequence is its own donor.
        order = torch.randperm(len(feed), generator=torch.Generator().manual_seed(seed))
        self.donors = torch.empty_like(order).scatter_(0, order, order.roll(1)).to(feed.main.device)
        # Every condition asks for the same batch in turn.
        self._latest: tuple[slice | None, dict[str, Tensor]] = None, {}

    def _means(self, batch_size: int | None) -> dict[str, Tensor]:
        sums = {site: widened(x) for site, x in self.constants.items()}
        counts: dict[str, Tensor | int] = dict.fromkeys(sums, 0)
        for rows in batches(self.editor.model, self.feed, batch_size):
            for site, x in self.editor.record(self.feed[rows]).items():
                x, real = self.layouts[site].packed(x, rows)
                sums[site] += x.where(real, 0).sum(0, keepdim=True, dtype=sums[site].dtype)
                counts[site] += real.sum(0)
        return {site: total / torch.as_tensor(counts[site]).clamp(min=1) for site, total in sums.items()}

    def _values(self, rows: slice) -> dict[str, Tensor]:
        if self._latest[0] != rows:
            values = dict(self.constants)
            if self.method == "resample":
                donors = self.donors[rows]
                for site, x in self.editor.record(self.feed[donors]).items():
                    x, real = self.layouts[site].packed(x, donors)
                    # Where the donor has ended, the mean stands in.
                    values[site] = x.where(real, values[site])
            self._latest = rows, {site: self.layouts[site].unpacked(x, rows) for site, x in values.items()}
        return self._latest[1]

    def within(self, regions: dict[str, Tensor]) -> Condition:
        return lambda rows: {
            site: overwrite(region[rows] & self.layouts[site].real(rows), self._values(rows)[site])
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
    heads: Units = None,
    neurons: Units = None,
    output: Output = "edited",
    metric: Metric = "accuracy",
    mask: Tensor | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> Effect:
    """Ablate the sites together, and score the model: `effect["intact"]` and `effect["edited"]`.

    Args:
        targets: classes lined up with the logits, -100 where nothing is scored. By default, those that
            a batch brings; without any, the score is agreement with the intact model's answers.
        method: write zeros, each position's "mean" over the sequences, or "resample" from another sequence.
            Both match positions by counting from each sequence's first real token.
        positions: an index, a slice, a list, one index a sequence, booleans `[batch, pos]`, or the name of
            a boolean latent of the batch; all by default.
        heads: the heads to ablate, at a site that has them.
        neurons: the entries of the site's last axis to ablate, such as an MLP's units at `mlp.hook_post`.
        output: the output positions to score; None for all. By default those that are edited, or all if
            none of them has a target. Padding is never scored.
        metric: "accuracy", "loss", or `metric(logits, targets)` giving one number per sequence.
    """
    feed = Feed.beside(model, inputs, mask)
    with evaluating(model):
        editor = Editor(model, sites, feed)
        regions = {site: editor.region(site, positions, heads, feed, neurons) for site in editor.sites}
        scoring = Scoring.of(editor, feed, regions, targets_of(inputs, targets), metric, output, batch_size)
        conditions = {"edited": [_Replacement(editor, feed, method, seed, batch_size).within(regions)]}
        return compare(editor, feed, conditions, scoring, batch_size, f"{method.title()} ablation")


def ablate_heads(
    model: nn.Module,
    inputs: Inputs,
    targets: Tensor | None = None,
    *,
    sites: str | Iterable[str] | None = None,
    method: str = "mean",
    positions: Positions = None,
    output: Output = "edited",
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
        editor = Editor(
            model, sites or [beside_pattern(name, "z") for name in pattern_sites(model, feed)], feed
        )
        heads = {
            f"{layer}H{head}": (site, head)
            for site, layer in layer_labels(editor.sites).items()
            for head in range(editor.n_heads(site))
        }
        regions = {site: editor.region(site, positions, None, feed) for site in editor.sites}
        scoring = Scoring.of(editor, feed, regions, targets_of(inputs, targets), metric, output, batch_size)
        replacement = _Replacement(editor, feed, method, seed, batch_size)
        conditions = {
            name: [replacement.within({site: editor.region(site, positions, head, feed)})]
            for name, (site, head) in heads.items()
        }
        title = f"{method.title()} ablation of one head"
        effect = compare(editor, feed, conditions, scoring, batch_size, title)
    effect.table.insert(1, "site", [None, *(site for site, _ in heads.values())])
    effect.table.insert(2, "head", pd.array([None, *(head for _, head in heads.values())], dtype="Int64"))
    return effect
