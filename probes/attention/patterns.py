"""Where heads look: by role over a data set, and token by token on one sequence."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float, Int
from plotly.subplots import make_subplots
from torch import Tensor, nn

from probes import theme
from probes.attention.roles import Names, Roles, as_pattern, attention_by_role, one_hot, visible_keys
from probes.causal.interventions import Editor
from probes.hooks.padding import stripped
from probes.hooks.running import Feed, Inputs, Tokens, as_tensor, batches, evaluating, with_progress
from probes.hooks.sites import find_site, layer_labels, pattern_sites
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
    feed = Feed.beside(model, inputs, mask)
    with evaluating(model):
        editor = Editor(model, sites or pattern_sites(model, feed), feed, only_reads=True)
        keys = {site: Roles.at(editor, site, feed, "keys", roles, names) for site in editor.sites}
        return RoleAttention(attention_table(editor, feed, keys, query_roles, query_names, batch_size))


def attention_table(
    editor: Editor,
    feed: Feed,
    keys: Mapping[str, Roles],
    query_roles: Tensor | None,
    query_names: Names,
    batch_size: int | None,
) -> pd.DataFrame:
    """The table of `RoleAttention`, for each site's own roles. Call it under `evaluating`."""
    queries = {}
    for site, example in editor.examples.items():
        pooled = torch.zeros(example.shape[1], dtype=torch.long), ["all"]
        given = pooled if query_roles is None else (query_roles, query_names)
        queries[site] = Roles.at(editor, site, feed, "queries", *given)
    sums: dict[str, list[Tensor]] = {}
    for rows in with_progress(batches(editor.model, feed, batch_size), "attention"):
        for site, recorded in editor.record(feed[rows]).items():
            pattern = widened(recorded.movedim(1, editor.sites[site].position_axis))
            asking = one_hot(queries[site].codes[rows], len(queries[site].names), pattern)
            visible = visible_keys(pattern, queries[site], keys[site], rows).to(pattern)
            everyone = visible.sum(3, keepdim=True).clamp(min=1)
            shares, counts = (
                attention_by_role(x, keys[site].codes[rows], len(keys[site].names))
                for x in (pattern, visible)
            )
            found = [(asking.mT[:, None] @ x).sum(0) for x in (shares, counts / everyone, counts)]
            found = [precise(x) for x in (*found, asking.sum((0, 1))[:, None])]
            sums[site] = [a + b for a, b in zip(sums[site], found, strict=True)] if site in sums else found

    tables = []
    for name, (attention, uniform, counts, n_queries) in sums.items():
        if attention.isnan().any():
            raise ValueError(f"the attention at {name!r} holds NaN")
        levels = [[name], range(len(attention)), queries[name].names, keys[name].names]
        table = pd.MultiIndex.from_product(levels, names=["site", "head", "query", "role"]).to_frame(False)
        columns = {
            "attention": attention / n_queries,
            "uniform": uniform / n_queries,
            "per_token": attention / counts,
        }
        tables.append(
            table.assign(**{c: x.expand_as(attention).flatten().cpu().numpy() for c, x in columns.items()})
        )
    return pd.concat(tables, ignore_index=True)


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
    tokens: Inputs,
    site: str,
    labels: Sequence[str] | None = None,
    query_labels: Sequence[str] | None = None,
    *,
    mask: Tensor | None = None,
) -> AttentionPattern:
    """One sequence's attention at `site`, without its padding.

    `labels` is the text of each real token, by default its number.
    """
    if not isinstance(tokens, Mapping | Tokens):
        tokens = torch.atleast_2d(as_tensor(tokens, "tokens"))
    feed = Feed.beside(model, tokens, None if mask is None else torch.atleast_2d(as_tensor(mask, "the mask")))
    if len(feed) != 1:
        raise ValueError(f"attention_pattern draws one sequence, not {len(feed)}")
    feed, site = stripped(feed), find_site(model, site).name
    with evaluating(model):
        editor = Editor(model, site, feed, only_reads=True)
    pattern = as_pattern(site, editor.examples[site].movedim(1, editor.sites[site].position_axis))[0].cpu()
    if pattern.isnan().any():
        raise ValueError(f"the attention at {site!r} holds NaN")
    n_queries, n_keys = pattern.shape[1:]
    asking, asked = (editor.feed_at(site, feed, keys) for keys in (False, True))

    def numbers(side: Feed | None, length: int) -> list[str]:
        return [*map(str, side.main[0].tolist() if side and side.main.ndim == 2 else range(length))]

    labels = numbers(asked, n_keys) if labels is None else labels
    if query_labels is None:
        query_labels = labels if asking is asked and n_queries == n_keys else numbers(asking, n_queries)
    if (len(query_labels), len(labels)) != (n_queries, n_keys):
        given = f"{len(query_labels)} and {len(labels)}"
        raise ValueError(f"the pattern needs {n_queries} query labels and {n_keys} key labels, not {given}")
    return AttentionPattern(site, pattern, [*map(str, labels)], [*map(str, query_labels)])
