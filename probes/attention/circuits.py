"""QK and OV tables: which token a head looks for, and what it writes on finding it.

Both are averaged over data, so they exist for any layer and position code. In a first layer with no
position code they are exactly the products of the weights.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from plotly.subplots import make_subplots
from torch import Tensor, nn

from probes import theme
from probes.attention.direct_path import DirectPath
from probes.attention.roles import Names, Roles, as_pattern, named, one_hot, visible_keys
from probes.causal.interventions import Editor
from probes.hooks.running import Feed, Inputs, batches, device_of, evaluating
from probes.hooks.sites import beside_pattern, find_site, fires_too_late
from probes.result import Result

_MAX_ROLES, _MAX_CLASSES = 512, 4096
_AXES = {"QK": ("query", "key", "score"), "OV": ("key", "class", "logit")}


@dataclass(frozen=True, eq=False)
class TokenTable(Result):
    """A QK or OV table for each head of one layer. A pair that never occurred is NaN."""

    kind: str
    site: str
    values: Float[Tensor, "head row column"]
    rows: Sequence[str] = field(repr=False)
    columns: Sequence[str] = field(repr=False)

    @property
    def centred(self) -> Float[Tensor, "head row column"]:
        """Each row less its mean, which a softmax ignores."""
        return self.values - self.values.nanmean(-1, keepdim=True)

    @property
    def table(self) -> pd.DataFrame:
        row, column, value = _AXES[self.kind]
        levels = [range(len(self.values)), self.rows, self.columns]
        table = pd.MultiIndex.from_product(levels, names=["head", row, column]).to_frame(False)
        return table.assign(**{value: self.values.flatten().numpy()})

    def summary(self) -> str:
        peak = self.centred.nan_to_num(-torch.inf).argmax()
        head, row, column = (int(i) for i in torch.unravel_index(peak, self.values.shape))
        verb = "looks hardest for" if self.kind == "QK" else "most raises class"
        return f"In head {head} of {self.site}, {self.rows[row]!r} {verb} {self.columns[column]!r}"

    def _shown_fields(self) -> dict[str, object]:
        return {"table": self.table}

    def plot(self) -> go.Figure:
        n_heads, (row, column, value) = len(self.values), _AXES[self.kind]
        across = min(n_heads, 4)
        down = -(-n_heads // across)
        titles = [f"head {head}" for head in range(n_heads)] if n_heads > 1 else None
        figure = make_subplots(down, across, subplot_titles=titles, shared_yaxes=True)
        x, y = ([theme.text(label) for label in labels] for labels in (self.columns, self.rows))
        for head, z in enumerate(self.centred):
            heatmap = go.Heatmap(z=z.float().numpy(), x=x, y=y, coloraxis="coloraxis")
            figure.add_trace(heatmap, row=head // across + 1, col=head % across + 1)
        figure.update_xaxes(type="category").update_yaxes(
            type="category", autorange="reversed", showgrid=False
        )
        bar = {"title": f"{value} less<br>row mean", "thickness": 12}
        figure.update_coloraxes(colorscale=theme.DIVERGING, cmid=0, colorbar=bar)
        return theme.style(figure, theme.text(self.summary()), column, row, height=160 + 260 * down)


def qk_table(
    model: nn.Module,
    inputs: Inputs,
    site: str,
    roles: Int[Tensor, "#batch key"] | None = None,
    names: Names = None,
    *,
    query_roles: Int[Tensor, "#batch query"] | None = None,
    query_names: Names = None,
    mask: Tensor | None = None,
    batch_size: int | None = None,
) -> TokenTable:
    """The mean score before the softmax, for each role of query and of key, of the pattern at `site`.

    Roles are as in `role_attention`. Queries have the keys' roles, unless `query_roles` gives their own.
    """
    feed, site = Feed.beside(model, inputs, mask), find_site(model, site).name
    scores_at = beside_pattern(site, "scores")
    if fires_too_late(model, scores_at):
        # That hook then holds the pattern, so the scores come from the module's torch calls.
        scores_at = scores_at.replace(".hook_attn_scores", ":scores")
    totals = counts = torch.zeros((), device=device_of(model))
    with evaluating(model):
        editor = Editor(model, [site, scores_at], feed, only_reads=True)
        keys = Roles.at(editor, site, feed, "keys", roles, names, _MAX_ROLES)
        given = (roles, names) if query_roles is None else (query_roles, query_names)
        queries = Roles.at(editor, site, feed, "queries", *given, _MAX_ROLES)
        for rows in batches(model, feed, batch_size):
            recorded = {name: x.transpose(1, 2) for name, x in editor.record(feed[rows]).items()}
            # A key outside a window has minus infinity, or the lowest number that the type holds.
            hidden = torch.finfo(recorded[scores_at].dtype).min / 2
            pattern, scores = as_pattern(site, recorded[site]), as_pattern(site, recorded[scores_at])
            visible = visible_keys(pattern, queries, keys, rows) & (scores > hidden)
            asking, asked = (one_hot(x.codes[rows], len(x.names), scores)[:, None] for x in (queries, keys))
            totals = totals + (asking.mT @ scores.where(visible, 0) @ asked).sum(0)
            counts = counts + (asking.mT @ visible.to(scores) @ asked).sum(0)
    if totals.isnan().any():
        raise ValueError(f"the attention at {site!r} holds NaN")
    return TokenTable("QK", site, (totals / counts).cpu(), queries.names, keys.names)


def ov_table(
    model: nn.Module,
    inputs: Inputs,
    site: str,
    roles: Int[Tensor, "#batch key"] | None = None,
    names: Names = None,
    *,
    classes: Sequence[int] | Tensor | None = None,
    class_names: Names = None,
    mask: Tensor | None = None,
    batch_size: int | None = None,
) -> TokenTable:
    """What full attention on each role would add to each logit, before the final norm's scale."""
    feed, site = Feed.beside(model, inputs, mask), find_site(model, site).name
    totals = counts = torch.zeros((), device=device_of(model))
    with evaluating(model):
        path = DirectPath(model, site, feed, classes)
        keys = Roles.at(path.editor, site, feed, "keys", roles, names, _MAX_ROLES)
        if len(path.classes) > _MAX_CLASSES:
            raise ValueError(
                f"the model has {len(path.classes):,} classes; keep up to {_MAX_CLASSES} with classes="
            )
        for rows in batches(model, feed, batch_size):
            values = path.run(feed[rows])[0]["v"]
            members = one_hot(keys.codes[rows], len(keys.names), values)
            totals = totals + torch.einsum("bkr,bkhd->hrd", members, values)
            counts = counts + members.sum((0, 1))[:, None]
        logits = path.to_logits(totals / counts @ path.W_O.to(totals).unflatten(0, (len(totals), -1)))
    columns = named(path.classes.tolist(), class_names, "class_names")
    return TokenTable("OV", site, logits.cpu(), keys.names, columns)
