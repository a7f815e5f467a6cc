"""Rank a layer's units by the effect of ablating each, and say which variable each one follows."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float
from plotly.subplots import make_subplots
from torch import Tensor, nn

from probes import theme
from probes.causal.interventions import Editor, overwrite, unit_numbers
from probes.causal.scoring import Scoring, targets_of
from probes.hooks.positions import Positions
from probes.hooks.running import (
    IGNORE,
    Feed,
    Inputs,
    batches,
    default_batch_size,
    evaluating,
    moved,
    with_progress,
)
from probes.linear.tuning import explain, variables_of
from probes.precision import widened
from probes.result import Result

_MAX_NUMBERS, _TOKENS_ABLATED, _WORK, _FEWEST_ABLATED, _TOP, _WINDOW = 2**27, 2**12, 3e11, 32, 5, 16


@dataclass(frozen=True, eq=False)
class Neurons(Result):
    """`table` has a row per neuron, the largest `effect` first.

    `effect` is the KL divergence of the scored outputs, in nats, when the neuron is held at its mean, and
    `changed` the share of answers that change. `explained` is the share of its variance, on held-out
    sequences, that its tuning curve for the best variable explains, and `control` that with the variable
    shuffled. Both are over the share `coverage` of the tokens where it is defined. `variable` names it if it
    clearly beats the control. `tuning` has those curves.
    """

    site: str
    table: pd.DataFrame
    tuning: pd.DataFrame = field(repr=False)
    activations: Float[Tensor, "batch pos neuron"] = field(repr=False)
    """NaN at the positions that were left out."""
    tokens: Tensor | None = field(repr=False)
    names: Sequence[str] | None = field(repr=False)

    def summary(self) -> str:
        first, count = self.table.iloc[0], int(self.table["variable"].notna().sum())
        counted = f"a variable explains {count} of the {len(self.table)} neurons"
        if not first["effect"] > 1e-6:
            return f"At {self.site}, no one neuron changes the output; {counted}"
        follows = f", and follows {first['variable']}" if pd.notna(first["variable"]) else ""
        return f"At {self.site}, neuron {first['neuron']} has the largest effect{follows}; {counted}"

    def top_inputs(self, neuron: int, n: int = _TOP) -> pd.DataFrame:
        """The sequences on which a neuron is most active, with the position and the tokens around it."""
        number = int(unit_numbers(neuron, self.activations.shape[2], "neuron", self.site))
        peaks, places = self.activations[..., number].nan_to_num(-torch.inf).max(1)
        rows = [
            row for row in peaks.argsort(descending=True, stable=True)[:n].tolist() if peaks[row].isfinite()
        ]
        found = [(row, int(places[row]), float(peaks[row])) for row in rows]
        table = pd.DataFrame(found, columns=["sequence", "position", "activation"])
        return table.assign(text=[" ".join(filter(None, self._around(*at[:2])[1])) for at in found])

    def _around(self, row: int, position: int) -> tuple[slice, list[str]]:
        length = self.activations.shape[1]
        start = max(0, min(position - _WINDOW + 4, length - _WINDOW))
        window = slice(start, min(length, start + _WINDOW))
        tokens = [-1] * (window.stop - start) if self.tokens is None else self.tokens[row, window].tolist()
        return window, ["" if token < 0 else self._name(token) for token in tokens]

    def _name(self, token: int) -> str:
        return str(self.names[token] if self.names and token < len(self.names) else token)

    def plot(self, neurons: int | Sequence[int] | None = None) -> go.Figure:
        """Tuning curves beside top inputs; by default, of the three neurons with the largest effect."""
        chosen = self.table["neuron"][:3].tolist() if neurons is None else neurons
        numbers = unit_numbers(chosen, len(self.table), "neuron", self.site).tolist()
        facts, titles = self.table.set_index("neuron"), []
        for number in numbers:
            fit = (
                f"R² {facts['explained'][number]:.2f}"
                if pd.notna(facts["variable"][number])
                else "unexplained"
            )
            titles += [f"Neuron {number} ({fit})", "Its top inputs, shaded by activation"]
        spacing = {"horizontal_spacing": 0.06, "vertical_spacing": 0.45 / len(numbers)}
        figure = make_subplots(len(numbers), 2, column_widths=[0.36, 0.64], subplot_titles=titles, **spacing)
        for row, number in enumerate(numbers, 1):
            curve = self.tuning[self.tuning["neuron"] == number]
            bars = {"array": curve["spread"], "thickness": 1, "width": 0, "color": theme.LIGHT_GREY}
            look = {"mode": "markers", "marker_color": theme.BLUE, "showlegend": False, "error_y": bars}
            figure.add_scatter(x=curve["value"], y=curve["mean"], row=row, col=1, **look)
            label = theme.text(next(iter(curve["variable"]), "no variable"))
            figure.update_xaxes(title_text=label, dtick=1 if len(curve) < 5 else None, row=row, col=1)
            if label == "token" and self.names and len(curve) <= 24:
                ticks = [theme.text(self._name(int(token))) for token in curve["value"]]
                figure.update_xaxes(tickvals=curve["value"], ticktext=ticks, row=row, col=1)
            top = self.top_inputs(number)
            shown = {at.sequence: self._around(at.sequence, at.position) for at in top.itertuples()}
            values = torch.stack([self.activations[at, window, number] for at, (window, _) in shown.items()])
            heatmap = go.Heatmap(
                z=values.numpy(), text=[[*map(theme.text, names)] for _, names in shown.values()],
                texttemplate="%{text}", textfont_size=11, showscale=False, xgap=1, ygap=2,
                colorscale=[[0, "#F4F4F4"], [1, theme.SKY]],
            )  # fmt: skip
            figure.add_trace(heatmap, row, 2)
        figure.update_xaxes(visible=False, col=2).update_yaxes(visible=False, autorange="reversed", col=2)
        figure.update_annotations(font_size=13)
        theme.style(figure, theme.text(self.summary()), y="mean ± s.d.", height=130 + 200 * len(numbers))
        return figure.update_layout(margin_t=figure.layout.margin.t + 16)


def describe_neurons(
    model: nn.Module,
    inputs: Inputs,
    site: str,
    labels: Mapping[str, Tensor] | Tensor | None = None,
    *,
    positions: Positions = None,
    names: Sequence[str] | None = None,
    mask: Tensor | None = None,
    seed: int = 0,
    batch_size: int | None = None,
) -> Neurons:
    """Describe the units on a site's last axis, such as an MLP's at `"blocks.0.mlp.hook_post"`.

    Args:
        labels: variables by name, `[batch, pos]` or `[batch]`, with -100 where one is undefined. By default
            the batch's latents, the token and the position.
        positions: where the units are read and ablated; everywhere by default.
        names: the text of each token, for the top inputs.

    Effects are measured on the first 4,096 tokens or so. In a large model, only the units that a gradient
    ranks highest are ablated, and the others' `effect` is NaN.
    """
    feed = Feed.beside(model, inputs, mask)
    with evaluating(model):
        editor = Editor(model, site, feed)
        site = editor.only_site()
        width, example = editor.n_neurons(site), editor.examples[site]
        if example.ndim > 3:
            raise ValueError(
                f"{site!r} has heads, and not one row of neurons; use a site such as mlp.hook_post"
            )
        if (size := len(feed) * example.numel()) > _MAX_NUMBERS:
            raise ValueError(
                f"the activations would hold {size:,} numbers, over {_MAX_NUMBERS:,}: pass fewer inputs"
            )
        region, own = editor.positions(site, positions, feed), editor.feed_at(site, feed)
        real, chosen = editor.positions(site, None, feed).cpu(), region.cpu()
        if chosen.any(1).sum() < 8:
            raise ValueError("describing neurons needs eight sequences or more, and is best with hundreds")
        added = editor.added(site, feed)
        own, latents = (feed, feed.latents[0]) if added or own is feed else (own, {})
        tokens = None
        if own and own.main.shape == real[:, added:].shape:
            tokens = nn.functional.pad(own.main.cpu(), (added, 0), value=IGNORE).where(real, IGNORE)
        variables = variables_of(labels, latents, tokens, real, added)
        parts = [editor.record(feed[rows])[site] for rows in batches(model, feed, batch_size)]
        activations = widened(torch.cat(parts)).cpu()
        if not (seen := activations[chosen]).isfinite().all():
            raise ValueError(f"the activations at {site!r} hold NaN")
        scoring = Scoring.of(editor, feed, {}, targets_of(inputs, None), "accuracy", None, batch_size)
        few = slice(max(8, _TOKENS_ABLATED * len(feed) // int(real.sum())))
        ablation = _Ablation(editor, feed[few], region[few], scoring.targets[few] != IGNORE, batch_size)
        effects = ablation.effects(seen.mean(0), varies=seen.amax(0) > seen.amin(0))
    fits, tuning = explain(activations, variables, chosen, real.cumsum(1) - 1, seed)
    effect, changed = effects.double().numpy()
    table = pd.DataFrame({"neuron": range(width), "effect": effect, **fits, "changed": changed})
    table = table.sort_values("effect", ascending=False, kind="stable", ignore_index=True)
    return Neurons(site, table, tuning, activations.where(chosen[..., None], torch.nan), tokens, names)


@dataclass(frozen=True)
class _Ablation:
    editor: Editor
    feed: Feed
    region: Bool[Tensor, "batch pos"]
    scored: Bool[Tensor, "batch *out"]
    batch_size: int | None

    def effects(self, means: Tensor, varies: Tensor) -> Float[Tensor, "2 neuron"]:
        """Each unit's KL divergence and share of changed answers. Several units share a pass."""
        model, site, device = self.editor.model, self.editor.only_site(), self.region.device
        cost = self.region.numel() * (sum(weight.numel() for weight in model.parameters()) + 100_000)
        units, means = varies.nonzero()[:, 0], moved(means, device)
        if len(units) > (most := max(_FEWEST_ABLATED, int(_WORK / cost))):
            units = units[self._attribution(means).cpu()[units].topk(most).indices]
        totals, passes = (
            means.new_zeros(2, len(means)),
            self.batch_size or default_batch_size(model, self.feed.length),
        )
        everything, listed = torch.arange(len(means), device=device), moved(units, device)
        for rows in batches(model, self.feed, self.batch_size) if len(units) else ():
            part, scored = self.feed[rows], self.scored[rows]
            intact = widened(self.editor.run(part, {})).log_softmax(-1)
            for group in with_progress(listed.split(max(1, passes // len(part))), "neurons"):
                copies = torch.arange(len(part), device=device).repeat(len(group))
                held = (self.region[rows][..., None] & (everything == group[:, None, None, None])).flatten(
                    0, 1
                )
                logits = self.editor.run(
                    part[copies], {site: overwrite(held, means.expand(1, *held.shape[1:]))}
                )
                ablated = widened(logits).log_softmax(-1).unflatten(0, (len(group), -1))
                divergence = (intact.exp() * (intact - ablated)).nan_to_num(0).sum(-1)
                both = torch.stack([divergence, (ablated.argmax(-1) != intact.argmax(-1)).to(divergence)])
                totals.index_add_(1, group, both.where(scored, 0).flatten(2).sum(2))
        effects = (totals / self.scored.sum().clamp(min=1)).clamp(min=0).cpu()
        return effects.masked_fill(varies.index_fill(0, units, False), torch.nan)

    def _attribution(self, means: Tensor) -> Float[Tensor, " neuron"]:
        """How far ablating each unit would move the answers' margins, to first order."""
        total, site = torch.zeros_like(means), self.editor.only_site()
        for rows in batches(self.editor.model, self.feed, self.batch_size):
            with torch.inference_mode(False), torch.enable_grad():
                part, region, mean = self.feed[rows], self.region[rows].clone(), means.clone()
                gates = torch.zeros(*region.shape, len(mean), device=mean.device, requires_grad=True)

                def towards_mean(x: Tensor, at: slice, gates: Tensor = gates, mean: Tensor = mean) -> Tensor:
                    return x + gates[:, at] * (mean - x.detach())

                logits = self.editor.run(replace(part, main=part.main.clone()), {site: towards_mean})
                margin = logits.topk(2).values.diff()[..., 0].where(self.scored[rows].clone(), 0).sum()
                slopes = torch.autograd.grad(margin, gates, materialize_grads=True)[0]
            total += slopes.where(region[..., None], 0).sum(1).abs().sum(0)
        return total
