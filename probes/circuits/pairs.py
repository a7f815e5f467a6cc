"""Run a model on base inputs while the edges that are cut carry what they carry on source inputs."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from functools import reduce
from itertools import groupby, product
from typing import cast

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from probes.circuits.graph import INPUTS, Gates, Graph
from probes.circuits.parts import MLP, Heads, by_row, close
from probes.circuits.tape import Replay
from probes.circuits.wiring import Stream, Wiring, not_additive
from probes.hooks.limits import require_fit
from probes.hooks.padding import padding_of, sees_padding, stripped
from probes.hooks.running import Feed, default_batch_size, evaluating, forward, logits_of, moved

# For some nodes, what to write in place of their own output, less what they write on the source.
Overrides = Mapping[int, Callable[["Pairs"], Stream]]
Logits = Float[Tensor, "answer classes"]
Seen = list[tuple[list[tuple[int, int]], Tensor]]
# Entries of the stream in one batch, counted once for each node.
_CPU_ENTRIES, _GPU_ENTRIES = 2**24, 2**27


@dataclass(frozen=True, eq=False)
class PatchedRun:
    """`changes` holds what each node wrote, less what it writes on the source; `projected`, q, k and v."""

    gates: Gates
    overrides: Overrides
    changes: dict[int, Stream]
    projected: dict[tuple[int, int], Tensor]
    logits: Logits


class Pairs:
    """One batch of pairs. `places` gives each output that is wanted a number from 0, and the others -1."""

    def __init__(
        self, model: nn.Module, base: Feed, source: Feed, places: Tensor, like: "Pairs | None"
    ) -> None:
        wiring, theirs = Wiring(model, base), Wiring(model, source)
        self.graph: Graph = like.graph if like else Graph.of(wiring)
        self.parts: list[Heads | MLP] = []
        for number, branch in enumerate(wiring.branches):
            twin = like.parts[number] if like else None
            shared = twin if isinstance(twin, Heads) else None
            self.parts.append(Heads(wiring, branch, shared) if branch.attention else MLP(wiring, branch))
        # Positions that the model adds, such as a start token, come first.
        added = (wiring.stream(wiring.final).shape[1] - base.length, 0)
        real = [
            x.main.new_ones(len(x), x.length).bool() if x.mask is None else x.mask for x in (base, source)
        ]
        self.real, given = (nn.functional.pad(mask, added, value=True) for mask in real)
        tokens = base.main if base.main.ndim == 2 else real[0].long() - 2
        self.tokens = nn.functional.pad(tokens.long(), added, value=-1)
        (self.streams, self.outputs), source_values = self._values(wiring), self._values(theirs)
        # Where a source is padding it has nothing to give.
        self.source_streams, self.source_outputs = (
            [y.where(given[(..., *[None] * (y.ndim - 2))], x) for x, y in zip(own, other, strict=True)]
            for own, other in zip((self.streams, self.outputs), source_values, strict=True)
        )

        self.axis, logits = int(wiring.time_major), wiring.tape.values[wiring.logits]
        wanted = (places.flatten() >= 0).nonzero()[:, 0]
        self.places: Int[Tensor, " answer"] = places.flatten()[wanted]
        rowwise = None if self.axis or logits.ndim != 3 else by_row(wiring, wiring.final, wiring.logits)
        self.readout = rowwise or Replay(wiring.tape, [wiring.final], [wiring.logits])
        self.answering, self.window, self.wanted = self.real, slice(None), wanted
        if places.shape == self.real.shape:
            self.answering = places >= 0
        if rowwise:
            # After the last attention, only the positions that answer need computing.
            first, last = self.answering.any(0).nonzero()[[0, -1], 0].tolist()
            self.window = slice(first, last + 1)
            self.wanted = self.answering[:, self.window].flatten().nonzero()[:, 0]
        last_heads = max(nodes.start for nodes in self.graph.branches if nodes.start in self.graph.heads)
        self.late = next(
            n.start for n in self.graph.branches if not self.graph.edges[1, last_heads:, n].any()
        )
        self.logits: Logits = logits.flatten(0, -2)[wanted]
        if not self.logits.isfinite().all():
            raise ValueError("the model's logits hold NaN or infinity")
        if not close(self.run(self.graph.edges).logits, self.logits, 2e-3):
            raise not_additive("this model's logits do not follow from the sum of its heads and MLPs")

    @staticmethod
    def _values(wiring: Wiring) -> tuple[list[Stream], list[Tensor]]:
        """What each branch and the logits read; and the embeddings, then each branch's z or output."""
        streams = [wiring.stream(number) for number in (*(b.reads for b in wiring.branches), wiring.final)]
        outputs = [
            wiring.tape.values[b.attention[":z"]] if b.attention else wiring.stream(b.writes)
            for b in wiring.branches
        ]
        return streams, [*wiring.embeddings().values(), *outputs]

    def locate(self, node: int) -> tuple[int, int]:
        """A head's or an MLP's branch, and its number in it."""
        return next((n, node - nodes.start) for n, nodes in enumerate(self.graph.branches) if node in nodes)

    def z(self, node: int, of_source: bool = False) -> Float[Tensor, "batch pos d_head"]:
        branch, head = self.locate(node)
        return (self.source_outputs if of_source else self.outputs)[branch - len(self.parts)][:, :, head]

    def change(self, node: int, z: Tensor | None = None) -> Stream:
        """What a node writes on the base, or a head with this `z`, less what it writes on the source."""
        if node < self.graph.branches[0].start:
            return self.outputs[node] - self.source_outputs[node]
        branch, head = self.locate(node)
        if isinstance(part := self.parts[branch], MLP):
            return self.outputs[branch - len(self.parts)] - self.source_outputs[branch - len(self.parts)]
        return ((self.z(node) if z is None else z) - self.z(node, of_source=True)) @ part.W_O[head]

    def attention(self, node: int, patched: str = "") -> tuple[Float[Tensor, "batch query key"], Tensor]:
        """A head's pattern and values on the base. `patched` inputs, such as "qk", read the source."""
        branch, head = self.locate(node)
        part = cast(Heads, self.parts[branch])
        streams = [(self.source_streams if x in patched else self.streams)[branch][None] for x in INPUTS]
        return part.attend(head, [part.project(which, [head], x)[0] for which, x in enumerate(streams)])

    def read_out(self, final: Stream) -> Logits:
        """The logits, from the stream in the `window` of positions."""
        if self.readout.by_row:
            return self.readout(final.flatten(0, 1).index_select(0, self.wanted))[0]
        return self.readout(final.transpose(0, self.axis))[0].flatten(0, -2).index_select(0, self.wanted)

    def spread(self, values: Float[Tensor, "answer ..."], n_outputs: int) -> Float[Tensor, "batch out ..."]:
        """Each answer's values at its place, with zeros at the other outputs."""
        blank = values.new_zeros(len(self.real) * n_outputs, *values.shape[1:])
        return blank.index_copy(0, self.places, values).unflatten(0, (-1, n_outputs))

    def run(
        self,
        gates: Gates,
        overrides: Overrides | None = None,
        since: PatchedRun | None = None,
        seen: Seen | None = None,
    ) -> PatchedRun:
        """Compute the nodes that reach the logits and differ from `since`. `seen` collects what they read."""
        graph, overrides = self.graph, overrides or {}
        changes, projected = _still_valid(since, gates, overrides) if since else ({}, {})
        due = [int(node) for node in graph.reaching_logits(gates)[:-1].nonzero()[0] if node not in changes]
        changes |= {node: overrides[node](self) for node in due if node in overrides}
        changes |= {n: self.change(n) for n in due if n < graph.branches[0].start and n not in overrides}

        def read(stream: Stream, receivers: list[tuple[int, int]], at: slice) -> Tensor:
            """What each pair of an input and a node reads, or one stream if they all read the same."""
            stream, own = stream[:, at], gates[tuple(zip(*receivers, strict=True))]
            senders = np.flatnonzero(own.any(0)).tolist()
            parts = [y if y.shape == stream.shape else y[:, at] for y in map(changes.__getitem__, senders)]
            if own[:, senders].all():
                x = reduce(Tensor.add_, parts, stream.clone())[None]
            else:
                weights = moved(torch.from_numpy(own[:, senders]).to(stream.dtype), stream.device)
                x = torch.addmm(stream.reshape(1, -1), weights, torch.stack(parts).flatten(1))
                x = x.view(-1, *stream.shape)
            if seen is not None:
                seen.append((receivers, x := x.expand(len(receivers), *stream.shape)))
            return x

        for number, (nodes, part) in enumerate(zip(graph.branches, self.parts, strict=True)):
            own = [node for node in nodes if node in due and node not in overrides]
            at = self.window if nodes.start >= self.late else slice(None)
            stream, before = self.source_streams[number], self.source_outputs[number - len(self.parts)][:, at]
            if isinstance(part, MLP):
                changes |= {node: part.whole(read(stream, [(0, node)], at)[0])[0] - before for node in own}
                continue
            if missing := [key for key in product(range(3), own) if key not in projected]:
                groups = [list(keys) for _, keys in groupby(missing, lambda key: key[0])]
                x = read(stream, missing, slice(None))
                for keys, streams in zip(
                    groups, x.split([*map(len, groups)]) if len(x) > 1 else [x] * 3, strict=False
                ):
                    heads = [node - nodes.start for _, node in keys]
                    projected.update(zip(keys, part.project(keys[0][0], heads, streams), strict=True))
            for node, head in ((node, node - nodes.start) for node in own):
                pattern, values = part.attend(head, [projected[which, node] for which in range(3)], at)
                changes[node] = (pattern @ values - before[:, :, head]) @ part.W_O[head]
        final = read(self.source_streams[-1], [(0, len(graph.names) - 1)], self.window)[0]
        return PatchedRun(gates, overrides, changes, projected, self.read_out(final))


def _still_valid(
    since: PatchedRun, gates: Gates, overrides: Overrides
) -> tuple[dict[int, Stream], dict[tuple[int, int], Tensor]]:
    """What an earlier run computed that no new gate or override can reach."""
    inputs, nodes = (gates != since.gates).any(2), np.zeros(gates.shape[1], bool)
    nodes[[*overrides, *since.overrides]] = True
    for node in range(len(nodes)):
        if nodes[node] or inputs[:, node].any():
            nodes[node] = True
            inputs |= gates[..., node]
    changes = {node: x for node, x in since.changes.items() if not nodes[node]}
    return changes, {key: x for key, x in since.projected.items() if not inputs[key]}


def in_batches(
    model: nn.Module, base: Feed, source: Feed, wanted: Bool[Tensor, "batch out"], like: Pairs | None = None
) -> Iterator[tuple[Int[Tensor, " row"], Pairs]]:
    """Some rows at a time, with their pairs, whose `places` count through those rows of `wanted`."""
    require_fit(model, source)
    alone, groups = sees_padding(model, base), [torch.arange(len(base))]
    if alone and base.source_mask is not None:
        raise ValueError("padding changes this model's output, so each base must be as long as its source")
    if alone:
        kinds = padding_of(base).unique(dim=0, return_inverse=True)[1]
        groups = list(kinds.argsort(stable=True).split(kinds.bincount().tolist()))

    def paired(rows: Tensor, like: Pairs | None) -> Pairs:
        rows = moved(rows, wanted.device)
        ours, theirs, marks = base[rows], source[rows], wanted[rows]
        places = torch.arange(marks.numel(), device=wanted.device).view_as(marks).where(marks, -1)
        if alone and ours.mask is not None:
            if (added := places.shape[1] - ours.length) >= 0:
                places = places[:, nn.functional.pad(ours.mask[0], (added, 0), value=True)]
            ours, theirs = stripped(ours), stripped(replace(theirs, mask=ours.mask))
        try:
            return Pairs(model, ours, theirs, places, like)
        except torch.OutOfMemoryError:
            raise
        except (RuntimeError, IndexError) as error:
            raise not_additive(
                "this model's forward pass cannot be taken apart into heads and MLPs"
            ) from error

    like = like or paired(groups[0][:1], None)
    entries = base.length * like.streams[0].shape[2] * len(like.graph.names)
    room = (_CPU_ENTRIES if wanted.is_cpu else _GPU_ENTRIES) // entries
    size = max(1, min(room, default_batch_size(model, base.length)))
    for group in groups:
        length = int(base.mask[int(group[0])].sum()) if alone and base.mask is not None else base.length
        for rows in group.tensor_split(-(-len(group) // size)):
            # In a square batch, sequences could pass for positions.
            for part in rows.tensor_split(2 if len(rows) == length > 1 else 1):
                yield moved(part, wanted.device), paired(part, like)


def output_shape(model: nn.Module, feed: Feed) -> torch.Size:
    """The shape of one sequence's logits."""
    require_fit(model, feed)
    with evaluating(model):
        return logits_of(forward(model, feed[:1])).shape[1:]


@contextmanager
def replaying() -> Iterator[None]:
    """No gradients until they are asked for, which a caller's inference mode would forbid."""
    with torch.inference_mode(False), torch.no_grad():
        yield
