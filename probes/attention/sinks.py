"""Sink and bias tokens: roles that draw attention out of all proportion, and the test of blocking them."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Int
from torch import Tensor, nn

from probes import theme
from probes.attention.patterns import attention_table, head_labels
from probes.attention.roles import Names, Roles
from probes.causal.effects import Condition, Effect, compare
from probes.causal.interventions import Change, Editor
from probes.causal.scoring import Metric, Output, Scoring, targets_of
from probes.hooks.positions import Positions
from probes.hooks.running import Feed, Inputs, evaluating
from probes.hooks.sites import pattern_sites
from probes.result import Result


@dataclass(frozen=True, eq=False)
class Sinks(Result):
    """For each head and role of query, the role whose attention most exceeds its uniform share.

    Roles that pass the rule of `attention_sinks` come first, and `is_sink` in `table` says whether it does.
    """

    table: pd.DataFrame

    @property
    def dominant(self) -> str | None:
        """The role that is the sink most often, or None if there is no sink."""
        found = self.table[self.table.is_sink]
        return None if found.empty else str(found.role.value_counts().idxmax())

    def summary(self) -> str:
        if self.dominant is None:
            return "No role draws enough attention to be a sink"
        found = self.table[self.table.is_sink & (self.table.role == self.dominant)]
        unit = "heads" if self.table["query"].nunique() == 1 else "pairs of head and query"
        return (
            f"The sink is {self.dominant!r} in {len(found)} of {len(self.table)} {unit}: it draws "
            f"{found.attention.mean():.0%} of their attention, against {found.uniform.mean():.0%} if uniform"
        )

    def plot(self) -> go.Figure:
        table = self.table
        x, kinds = head_labels(table).map(theme.text), table.role.where(table.is_sink, "no sink")
        colours = theme.colours(kinds[table.is_sink]) | {"no sink": theme.LIGHT_GREY}
        figure = go.Figure()
        for kind, rows in table.groupby(kinds, sort=False):
            text = rows.role.map(theme.text)
            figure.add_bar(
                x=x[rows.index],
                y=rows.attention,
                name=theme.text(kind),
                hovertext=text,
                marker_color=colours[kind],
            )
        marker = {"symbol": "line-ew-open", "color": theme.INK}
        figure.add_scatter(x=x, y=table.uniform, mode="markers", name="uniform", marker=marker)
        figure.update_layout(
            barmode="overlay", xaxis={"categoryarray": x, "type": "category"}, yaxis_range=[0, 1]
        )
        return theme.style(figure, theme.text(self.summary()), "head", "attention on the most favoured role")


def attention_sinks(
    model: nn.Module,
    inputs: Inputs,
    sites: str | Iterable[str] | None = None,
    roles: Int[Tensor, "#batch key"] | None = None,
    names: Names = None,
    *,
    exclude: Sequence[str] = (),
    query_roles: Int[Tensor, "#batch query"] | None = None,
    query_names: Names = None,
    threshold: float = 0.3,
    ratio: float = 3.0,
    mask: Tensor | None = None,
    batch_size: int | None = None,
) -> Sinks:
    """Find roles that get at least `threshold` of a head's attention, and `ratio` times their uniform share.

    By default the candidates are the first position, whatever its token, and each token elsewhere.
    To find a bias token, `exclude` the roles that a head is known to read: shares are then of the
    attention that is left. The other arguments are those of `role_attention`.
    """
    feed = Feed.beside(model, inputs, mask)
    with evaluating(model):
        editor, keys = Editor(model, sites or pattern_sites(model, feed), feed, only_reads=True), {}
        for site in editor.sites:
            keys[site] = found = Roles.at(editor, site, feed, "keys", roles, names)
            if roles is None:
                marked = (found.codes + 1).masked_fill(found.real.cumsum(1) == 1, 0)
                keys[site] = Roles.at(editor, site, feed, "keys", marked, ["first position", *found.names])
        table = attention_table(editor, feed, keys, query_roles, query_names, batch_size).drop(
            columns="per_token"
        )
    if unknown := set(exclude) - set(table.role):
        raise ValueError(f"cannot exclude {sorted(unknown)}: no such role occurs")
    group, excluded = ["site", "head", "query"], table.role.isin(exclude)
    if excluded.all():
        raise ValueError("every role is excluded")
    if excluded.any():
        table = table[~excluded].copy()
        shares = ["attention", "uniform"]
        table[shares] = (table[shares] / table.groupby(group)[shares].transform("sum")).fillna(0)
    table["is_sink"] = (table.attention >= threshold) & (table.attention >= ratio * table.uniform)
    # A common role can have the largest excess and yet be no sink, so a sink outranks any excess.
    rank = (table.attention - table.uniform).fillna(0) + 2 * table.is_sink
    best = rank.groupby([table[column] for column in group], sort=False).idxmax()
    return Sinks(table.loc[best].reset_index(drop=True))


def ablate_roles(
    model: nn.Module,
    inputs: Inputs,
    sites: str | Iterable[str] | None = None,
    roles: Int[Tensor, "#batch key"] | None = None,
    names: Names = None,
    targets: Tensor | None = None,
    *,
    positions: Positions = None,
    heads: int | Sequence[int] | None = None,
    output: Output = "edited",
    metric: Metric = "accuracy",
    mask: Tensor | None = None,
    batch_size: int | None = None,
) -> Effect:
    """Hide each role in turn from the attention at `sites`, and score the model: `effect[name]`.

    The attention that is left is scaled back up, as if the hidden keys' scores were minus infinity; a
    query with nothing else to attend to is left alone. `positions` are the queries to act on.
    """
    feed = Feed.beside(model, inputs, mask)
    with evaluating(model):
        editor = Editor(model, sites or pattern_sites(model, feed), feed)
        keys = {site: Roles.at(editor, site, feed, "keys", roles, names, limit=256) for site in editor.sites}
        every_role = dict.fromkeys(name for own in keys.values() for name in own.names)
        if reserved := {"intact", "random"} & set(every_role):
            raise ValueError(f"a role cannot be named {reserved.pop()!r}")
        regions = {site: editor.region(site, positions, heads, feed) for site in editor.sites}

        def hide(name: str) -> Condition:
            return lambda rows: {
                site: _without(own.codes[rows] == own.names.index(name), regions[site][rows])
                for site, own in keys.items()
                if name in own.names
            }

        conditions = {name: [hide(name)] for name in every_role}
        scoring = Scoring.of(editor, feed, regions, targets_of(inputs, targets), metric, output, batch_size)
        return compare(editor, feed, conditions, scoring, batch_size, "Hiding one role from attention")


def _without(hidden: Tensor, region: Tensor) -> Change:
    def change(pattern: Tensor, _: slice) -> Tensor:
        kept = pattern.masked_fill(hidden[:, None, None], 0)
        total = kept.sum(-1, keepdim=True)
        return torch.where(region & (total > 0), kept / total, pattern)

    return change
