"""Where heads look: by role over a data set, and token by token on one sequence."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from plotly.subplots import make_subplots
from torch import Tensor, nn

from probes import theme
from probes.activations import capture
from probes.attention.roles import Names, Roles, attention_by_role, one_hot, visible_keys
from probes.hooks.positions import follows_the_input
from probes.hooks.recording import Recorder
from probes.hooks.running import Feed, Inputs, as_tensor, batches, device_of, evaluating, with_progress
from probes.hooks.sites import Site, find_site, find_sites, layer_labels, pattern_sites
from probes.precision import precise, widened
from probes.result import Result

_COLUMNS, _MAX_TICKS = 4, 80


@dataclass(frozen=True, eq=False)
class RoleAttention(Result):
    """Mean attention from each role of query to each role of key.

    `table` has a row per site, head, query and role. `attention` is the role's share, and `per_token` is
    the attention on one token of the role. `uniform` is the share that equal attention would give it: on
    all real keys, or on those up to the query if no head looks ahead. It takes no account of a window.
    """

    table: pd.DataFrame

    def summary(self) -> str:
        best = self.table.loc[(self.table.attention - self.table.uniform).idxmax()]
        head = f"{layer_labels(self.table.site.unique())[best.site]}H{best['head']}"
        queries = "" if self.table["query"].nunique() == 1 else f" from {best['query']}"
        return (
            f"Head {head} puts {best.attention:.0%} of its attention{queries} on {best.role}, "
            f"where uniform attention would put {best.uniform:.0%}"
        )

    def plot(self) -> go.Figure:
        table = self.table.assign(row=head_labels(self.table))
        grid = table.pivot(index="row", columns="role", values="attention")
        grid = grid.loc[table.row.unique(), table.role.unique()]
        grid.loc["uniform"] = table.groupby("role").uniform.mean()
        heatmap = go.Heatmap(
            z=grid.to_numpy().round(4),
            x=grid.columns.map(theme.text),
            y=grid.index.map(theme.text),
            zmin=0,
            zmax=1,
            texttemplate="%{z:.2f}" if grid.size <= 300 else None,
            colorbar_title="attention",
        )
        figure = go.Figure(heatmap).update_xaxes(type="category")
        figure.update_yaxes(type="category", autorange="reversed")
        height = min(1200, 220 + 24 * len(grid))
        return theme.style(
            figure, theme.text(self.summary()), "role of the key", "head and query", height=height
        )


def head_labels(table: pd.DataFrame) -> pd.Series:
    """Each row's head, such as `L1H0`, with its role of query where there are several."""
    queries = "" if table["query"].nunique() == 1 else " · " + table["query"]
    return table.site.map(layer_labels(table.site.unique())) + "H" + table["head"].astype(str) + queries


def role_attention(
    model: nn.Module,
    inputs: Inputs,
    sites: str | Iterable[str] | None = None,
    roles: Int[Tensor, "#batch key"] | None = None,
    names: Names = None,
    *,
    query_roles: Int[Tensor, "#batch query"] | None = None,
    query_names: Names = None,
    mask: Tensor | None = None,
    batch_size: int | None = None,
) -> RoleAttention:
    """Average attention over a data set, by the roles of the keys and of the queries.

    Args:
        sites: attention patterns; by default every layer's.
        roles: each key's role, by default its token; negative ones are left out.
        names: the name of each role, by number.
        query_roles: each query's role, or one row for all sequences, such as `torch.arange(4)` for a
            decoder's four prompts. By default all queries are pooled.
    """
    feed, device = Feed.beside(model, inputs, mask), device_of(model)
    keys = Roles.of(roles, names, feed, device)
    queries = None if query_roles is None else Roles.of(query_roles, query_names, feed, device)
    recorder = Recorder(model, find_sites(model, sites or pattern_sites(model)))
    sums: dict[str, list[Tensor]] = {}
    with evaluating(model):
        for rows in with_progress(batches(model, feed, batch_size), "attention"):
            part, recorded = feed[rows], recorder(feed[rows])
            for site in recorder.sites:
                pattern = as_pattern(site.name, recorded[site.name])
                keys.check(pattern.shape[3], "keys")
                asking = _query_weights(model, site, pattern, part, queries, rows)
                visible = visible_keys(pattern, part).to(pattern)
                everyone = visible.sum(3, keepdim=True).clamp(min=1)
                shares, counts = (
                    attention_by_role(x, keys.codes[rows], len(keys.names)) for x in (pattern, visible)
                )
                found = [(asking.mT[:, None] @ x).sum(0) for x in (shares, counts / everyone, counts)]
                found = [precise(x) for x in (*found, asking.sum((0, 1))[:, None])]
                before = sums.get(site.name)
                sums[site.name] = [a + b for a, b in zip(before, found, strict=True)] if before else found

    tables = []
    for name, (attention, uniform, counts, n_queries) in sums.items():
        if attention.isnan().any():
            raise ValueError(f"the attention at {name!r} holds NaN")
        levels = [[name], range(len(attention)), queries.names if queries else ["all"], keys.names]
        table = pd.MultiIndex.from_product(levels, names=["site", "head", "query", "role"]).to_frame(False)
        columns = {
            "attention": attention / n_queries,
            "uniform": uniform / n_queries,
            "per_token": attention / counts,
        }
        tables.append(
            table.assign(**{c: x.expand_as(attention).flatten().cpu().numpy() for c, x in columns.items()})
        )
    return RoleAttention(pd.concat(tables, ignore_index=True))


def as_pattern(name: str, activation: Tensor) -> Float[Tensor, "batch head query key"]:
    if activation.ndim != 4 or name.endswith(("_q", "_k", "_v", "_z", "_result", ":v", ":z")):
        raise ValueError(f"{name!r} is not an attention pattern of shape [batch, head, query, key]")
    return widened(activation)


def _query_weights(
    model: nn.Module, site: Site, pattern: Tensor, part: Feed, queries: Roles | None, rows: slice
) -> Float[Tensor, "batch query role"]:
    """One-hot roles of the queries, or one role for all that are not padding."""
    if queries is not None:
        queries.check(pattern.shape[2], "queries")
        return one_hot(queries.codes[rows], len(queries.names), pattern)
    if part.mask is not None and follows_the_input(model, site, pattern, part):
        return part.mask.to(pattern)[..., None]
    return pattern.new_ones(len(pattern), pattern.shape[2], 1)


@dataclass(frozen=True, eq=False)
class AttentionPattern(Result):
    """One layer's attention on one sequence, with the text of its keys and queries."""

    site: str
    pattern: Float[Tensor, "head query key"]
    keys: Sequence[str]
    queries: Sequence[str] = field(repr=False)

    def summary(self) -> str:
        shares = self.pattern.mean((0, 1))
        share, key = float(shares.max()), int(shares.argmax())
        return f"At {self.site}, {self.keys[key]!r} (position {key}) draws the most attention: {share:.0%}"

    def plot(self, heads: Sequence[int] | None = None) -> go.Figure:
        """A panel per head, over the tokens. Nothing is masked: a causal pattern shows its own zeros."""
        heads = range(len(self.pattern)) if heads is None else heads
        flat = len(self.queries) * 3 < len(self.keys)
        columns = 1 if flat else min(len(heads), _COLUMNS if len(self.keys) <= 16 else 2)
        n_rows = -(-len(heads) // columns)
        titles = [f"head {head}" for head in heads] if len(self.pattern) > 1 else None
        figure = make_subplots(
            n_rows, columns, subplot_titles=titles, shared_yaxes=True, horizontal_spacing=0.03
        )
        for panel, head in enumerate(heads):
            heatmap = go.Heatmap(
                z=self.pattern[head].float().numpy(),
                coloraxis="coloraxis",
                hovertemplate="query %{y}, key %{x}: %{z:.3f}<extra></extra>",
            )
            figure.add_trace(heatmap, row=panel // columns + 1, col=panel % columns + 1)
        figure.update_xaxes(_ticks(self.keys)).update_yaxes(_ticks(self.queries), autorange="reversed")
        figure.update_coloraxes(
            colorscale=theme.SEQUENTIAL, cmin=0, colorbar={"title": "attention", "thickness": 12}
        )
        height = 160 + n_rows * (70 + 24 * len(self.queries) if flat else (480, 380, 280, 240)[columns - 1])
        return theme.style(figure, theme.text(self.summary()), "key", "query", height=height)


def _ticks(labels: Sequence[str]) -> dict[str, object]:
    if len(labels) > _MAX_TICKS:
        return {"showgrid": False}
    text = [theme.text(label) for label in labels]
    upright = {"tickangle": 0} if max(map(len, labels)) <= 3 else {}
    return {
        "tickvals": list(range(len(text))),
        "ticktext": text,
        "tickfont_size": 10,
        "ticks": "",
        "showgrid": False,
    } | upright


def attention_pattern(
    model: nn.Module,
    tokens: Tensor,
    site: str,
    labels: Sequence[str] | None = None,
    query_labels: Sequence[str] | None = None,
) -> AttentionPattern:
    """One sequence's attention at `site`. `labels` is the text of each token, by default its number."""
    tokens = torch.atleast_2d(as_tensor(tokens, "tokens"))
    if len(tokens) != 1:
        raise ValueError(f"attention_pattern draws one sequence, not {len(tokens)}")
    site = find_site(model, site).name
    pattern = as_pattern(site, capture(model, tokens, site, store=False)[site])[0].cpu()
    n_queries, n_keys = pattern.shape[1:]
    if labels is None:
        numbers = tokens[0].tolist() if tokens.shape == (1, n_keys) else range(n_keys)
        labels = [str(number) for number in numbers]
    if query_labels is None:
        query_labels = labels if n_queries == n_keys else [str(query) for query in range(n_queries)]
    if (len(query_labels), len(labels)) != (n_queries, n_keys):
        given = f"{len(query_labels)} and {len(labels)}"
        raise ValueError(f"the pattern needs {n_queries} query labels and {n_keys} key labels, not {given}")
    return AttentionPattern(site, pattern, [*map(str, labels)], [*map(str, query_labels)])
