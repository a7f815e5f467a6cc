"""A model's nodes, and the edges between them as an array of gates."""

from collections import Counter
from dataclasses import dataclass

import numpy as np
from jaxtyping import Bool

from probes.circuits.wiring import Wiring

INPUTS = ("q", "k", "v")
# True where an edge carries the base's activations. An MLP and the logits have only the first input.
Gates = Bool[np.ndarray, "input receiver sender"]


@dataclass(frozen=True, eq=False)
class Graph:
    """Nodes are numbered in the order in which they run: the embeddings first, and the logits last."""

    names: list[str]
    branches: list[range]
    """The nodes of each call of attention, and of each MLP."""
    heads: list[int]
    edges: Gates

    @classmethod
    def of(cls, wiring: Wiring) -> "Graph":
        names, branches, heads = list(wiring.embeddings()), [], list[int]()
        n_embeddings, layer, reading, counts = len(names), -1, None, Counter[int]()
        for branch in wiring.branches:
            # A layer starts with attention that reads a new stream, or with an MLP after another.
            layer += layer < 0 or (branch.reads != reading if branch.attention else f"L{layer}MLP" in names)
            first = len(names)
            if branch.attention:
                reading, n_heads = branch.reads, wiring.tape.values[branch.attention[":z"]].shape[2]
                names += [f"L{layer}H{counts[layer] + head}" for head in range(n_heads)]
                heads += range(first, len(names))
                counts[layer] += n_heads
            else:
                reading = branch.reads
                names.append(f"L{layer}MLP")
            branches.append(range(first, len(names)))
        edges = np.zeros((3, len(names) + 1, len(names) + 1), bool)
        edges[0, -1, :-1] = True
        for nodes, branch in zip(branches, wiring.branches, strict=True):
            terms = wiring.terms[branch.reads]
            senders = [*range(n_embeddings)] * (wiring.terms[wiring.branches[0].reads] <= terms)
            for earlier, other in zip(branches, wiring.branches, strict=True):
                senders += earlier if other.writes in terms else ()
            edges[: 3 if branch.attention else 1, nodes.start : nodes.stop, senders] = True
        return cls([*names, "logits"], branches, heads, edges)

    def number(self, name: str) -> int:
        if name not in self.names:
            shown = self.names if len(self.names) <= 16 else [*self.names[:4], "...", *self.names[-3:]]
            raise ValueError(f"the model has no node {name!r}; its nodes are {', '.join(shown)}")
        return self.names.index(name)

    def reaching_logits(self, gates: Gates) -> Bool[np.ndarray, " node"]:
        reads, found = gates.max(0), np.arange(len(self.names)) == len(self.names) - 1
        for node in reversed(range(len(found))):
            found |= reads[node] & found[node]
        return found

    def trimmed(self, gates: Gates) -> Gates:
        """Without the edges that lie on no path from an embedding to the logits, and so carry nothing."""
        reads, fed = gates.max(0), np.arange(len(self.names)) < self.branches[0].start
        for node in range(len(fed)):
            fed[node] |= (reads[node] & fed).any()
        return gates & fed & self.reaching_logits(gates)[:, None]  # type: ignore[no-any-return]

    def is_read_elsewhere(self, node: int, gates: Gates) -> bool:
        """Whether a later head can take what this node writes to another position."""
        reached = np.arange(len(self.names)) == node
        for later in range(node + 1, len(reached)):
            reached[later] = (gates[0, later] & reached).any()
        return bool((gates[1:] & reached).any())
