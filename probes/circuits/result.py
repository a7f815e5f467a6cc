"""A circuit, with the evidence for it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

import pandas as pd
import plotly.graph_objects as go

from probes.circuits import figures
from probes.result import Result

_MOST_TOLD = 6


@dataclass(frozen=True, eq=False)
class Circuit(Result):
    """`edges` has the strongest first. An edge's `score` is the faithfulness lost when it alone is cut.

    It is `constant` if its sender writes the same on base and source, as the position code does: the model
    may need such an edge, and these pairs cannot show it. In `nodes`, `score` sums its edges' absolute
    scores, and `logit` is what the node adds directly to the base's answer over the source's.
    `faithfulness` and `table`, which has the controls, are from pairs that the search did not see.
    """

    edges: pd.DataFrame
    nodes: pd.DataFrame
    faithfulness: float
    table: pd.DataFrame
    metric: str
    method: str
    opened: Callable[[str], pd.DataFrame] = field(repr=False)
    ablation: str = "resample"
    alternatives: tuple[tuple[str, ...], ...] = ()
    """Groups of heads that can stand in for one another."""
    absent: str = ""
    """Why there is no circuit, if there is none."""

    @property
    def kept(self) -> pd.DataFrame:
        return self.edges[self.edges["kept"]]

    def neurons(self, mlp: str) -> pd.DataFrame:
        """Open an MLP: each neuron's share of its effect, and whether it is among the fewest that keep it.

        This runs the model again, as it is now.
        """
        mlps = [name for name in self.nodes["node"][self.nodes["kept"]] if name.endswith("MLP")]
        if mlp not in mlps:
            raise ValueError(f"{mlp!r} is not an MLP of the circuit, which has {', '.join(mlps) or 'none'}")
        return self.opened(mlp)

    def headline(self) -> str:
        if self.absent:
            return f"There is no circuit for this task: {self.absent}"
        same = self.table["same_answers"][0]
        return (
            f"A circuit of {len(self.kept):,} of the {len(self.edges):,} edges keeps "
            f"{min(same, 0.999) if same < 1 else same:.1%} of the model's answers"
        )

    def summary(self) -> str:
        if self.absent:
            return f"{self.headline()}."
        nodes = self.nodes[self.nodes["kept"] & self.nodes["node"].str.startswith("L")]
        told = nodes.nlargest(_MOST_TOLD, "score").sort_index()
        parts = [f"{row.node} ({row.role})" if row.role else row.node for row in told.itertuples()]
        parts += [f"{len(nodes) - len(told)} more"] * (len(nodes) > len(told))
        route = f"It runs through {_listed(parts)}" if parts else "It needs no head or MLP"
        mean = self.table.groupby("condition")["faithfulness"].mean().round(2) + 0.0
        spare = "".join(f" {_listed(group)} can stand in for one another." for group in self.alternatives)
        return (
            f"{self.headline()} on held-out inputs. {route}.{spare} Its faithfulness under {self.ablation} "
            f"ablation is {self.faithfulness:.3f}, against {mean['random circuit']:.2f} for random "
            f"circuits of its size and {mean['without the circuit']:.2f} for the model without it."
        )

    def _shown_fields(self) -> dict[str, object]:
        shown = {"kept": self.kept, "nodes": self.nodes[self.nodes["kept"]], "table": self.table}
        return {} if self.absent else {**shown, "metric": self.metric, "method": self.method}

    def _numbers(self, **options: object) -> pd.DataFrame:
        return self.nodes if options.get("view") == "attribution" else self.kept

    def plot(self, view: str = "graph") -> go.Figure:
        """The "graph", or the "attribution" of the answer's logit to the heads and MLPs."""
        if view not in ("graph", "attribution"):
            raise ValueError(f"view must be 'graph' or 'attribution', not {view!r}")
        if view == "attribution" and len(attributed := self.nodes.dropna(subset="logit")):
            return figures.attribution(attributed)
        return figures.graph(self.nodes, self.kept, self.alternatives, self.headline())


def _listed(names: Sequence[str]) -> str:
    return " and ".join(filter(None, [", ".join(names[:-1]), names[-1]]))
