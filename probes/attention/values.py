"""Value decomposition: the logits as a sum over the roles that an attention layer reads."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from probes import theme
from probes.attention.direct_path import DirectPath
from probes.attention.roles import Names, Roles, attention_by_role, one_hot
from probes.hooks.positions import Positions, listed, resolved, take
from probes.hooks.running import Feed, Inputs, batches, evaluating, with_progress
from probes.result import Result

_MAX_NUMBERS = 2**28


@dataclass(frozen=True, eq=False)
class ValueDecomposition(Result):
    """`logits == contributions.sum(2) + bypass + remainder`.

    `contributions` is what each role adds by the direct path; `bypass` is the stream that entered the
    layer, with the biases; `remainder` is all that came later, such as an MLP. `attention` is each role's
    share, averaged over heads. Queries that are padding are false in `mask`, and zero throughout.
    """

    site: str
    roles: Sequence[str]
    contributions: Float[Tensor, "batch query role classes"]
    bypass: Float[Tensor, "batch query classes"]
    remainder: Float[Tensor, "batch query classes"]
    logits: Float[Tensor, "batch query classes"] = field(repr=False)
    attention: Float[Tensor, "batch query role"] = field(repr=False)
    classes: Int[Tensor, " classes"] = field(repr=False)
    mask: Bool[Tensor, "batch query"] = field(repr=False)

    @property
    def error(self) -> float:
        """The size of the remainder relative to the logits, once each is centred over the classes."""
        remainder, logits = (_centred(x).norm() for x in (self.remainder, self.logits))
        return float(remainder / logits) if logits else 0.0

    @property
    def shapes(self) -> Float[Tensor, "query role classes"]:
        """Each role's mean value in logit space: what it adds per unit of attention."""
        return self.contributions.sum(0) / self.attention.sum(0).clamp(min=1e-30)[..., None]

    @property
    def table(self) -> pd.DataFrame:
        """The root mean square of each term, centred over the classes."""
        terms = [*self.contributions.unbind(2), self.bypass, self.remainder]
        return pd.DataFrame(
            {
                "term": [*self.roles, "bypass", "remainder"],
                "attention": [*self.attention[self.mask].mean(0).tolist(), None, None],
                "size": [float(_centred(term[self.mask]).square().mean().sqrt()) for term in terms],
            }
        )

    def summary(self) -> str:
        if self.error > 0.5:
            return (
                f"The roles' direct terms do not rebuild the logits (relative error {self.error:.2g}): "
                "later layers do the work"
            )
        table = self.table[: len(self.roles)]
        return (
            f"Of the roles, {table.term[table['size'].idxmax()]} adds most to the logits; "
            f"the sum rebuilds them with a relative error of {self.error:.2g}"
        )

    def _numbers(self, **options: object) -> None:
        return None

    def _shown_fields(self) -> dict[str, object]:
        return {"site": self.site, "table": self.table}

    def plot(self, sequence: int = 0, query: int = -1) -> go.Figure:
        """The terms of one output, each centred over the classes, beside the model's logits."""
        figure, colours, x = go.Figure(), theme.colours(self.roles), self.classes.tolist()
        query = query if query >= 0 else int(self.mask[sequence].nonzero()[query])

        def draw(name: str, values: Tensor, **line: object) -> None:
            figure.add_scatter(
                x=x, y=_centred(values).numpy(), name=theme.text(name), mode="lines", line=line
            )

        for role, values in zip(self.roles, self.contributions[sequence, query], strict=True):
            draw(role, values, color=colours[role])
        draw("bypass", self.bypass[sequence, query], color=theme.LIGHT_GREY, dash="dot")
        draw("remainder", self.remainder[sequence, query], color=theme.GREY, dash="dash")
        draw("logits", self.logits[sequence, query], color=theme.INK, width=3)
        return theme.style(figure, theme.text(self.summary()), "output class", "contribution to the logit")


def _centred(logits: Tensor) -> Tensor:
    return logits - logits.mean(-1, keepdim=True) if logits.shape[-1] > 1 else logits


def value_decomposition(
    model: nn.Module,
    inputs: Inputs,
    site: str,
    roles: Int[Tensor, "#batch key"] | None = None,
    names: Names = None,
    *,
    queries: Positions = None,
    classes: Sequence[int] | Tensor | None = None,
    mask: Tensor | None = None,
    batch_size: int | None = None,
) -> ValueDecomposition:
    """Split the logits by the role of the keys that the attention pattern at `site` reads.

    `roles` and `names` are as in `role_attention`; keys with no role fall into the remainder.
    `queries` and `classes` keep some output positions and classes, which a language model needs.
    `queries` are like the `positions` of `capture`, so -1 is each sequence's last real token.
    """
    feed = Feed.beside(model, inputs, mask)
    with evaluating(model):
        path = DirectPath(model, site, feed, classes)
        keys = Roles.at(path.editor, path.site, feed, "keys", roles, names, limit=256)
        n_roles, parts, own = len(keys.names), [], path.editor.feed_at(path.site, feed)
        real = path.editor.positions(path.site, None, feed)
        index, counts = listed(
            resolved(queries, feed, "queries"), own or feed, real.shape[1], own is not None
        )
        real = take(real, index) & counts
        if (size := index.numel() * n_roles * len(path.classes)) > _MAX_NUMBERS:
            raise ValueError(f"the result would hold {size:,} numbers; keep fewer with queries= or classes=")
        for rows in with_progress(batches(model, feed, batch_size), "values"):
            seen, logits = path.run(feed[rows])
            pattern, kept = take(seen["pattern"], index[rows], 2), real[rows, :, None]
            entering, final, logits = (
                take(x, index[rows]) for x in (seen["entering"], seen["final"], logits)
            )
            scale = path.scale(final)
            members = one_hot(keys.codes[rows], n_roles, pattern).unbind(2)
            mixed = [torch.einsum("bhqk,bkhd->bqhd", pattern * m[:, None, None], seen["v"]) for m in members]
            written = torch.stack(mixed, 2).flatten(3) @ path.W_O.to(pattern)
            contributions = (path.to_logits(written) / scale[..., None]).where(kept[..., None], 0)
            entering = entering + (0 if path.b_O is None else path.b_O)
            bypass = path.to_logits(entering) / scale + path.constant
            attention = attention_by_role(pattern, keys.codes[rows], n_roles).mean(1)
            parts.append((contributions, *(x.where(kept, 0) for x in (bypass, logits, attention))))
    contributions, bypass, logits, attention = (
        torch.cat(tensors).cpu() for tensors in zip(*parts, strict=True)
    )
    remainder = logits - contributions.sum(2) - bypass
    if remainder.isnan().any():
        raise ValueError(f"the logits or the activations at {site!r} hold NaN")
    return ValueDecomposition(
        path.site, keys.names, contributions, bypass, remainder, logits, attention, path.classes, real.cpu()
    )
