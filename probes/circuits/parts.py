"""A recorded model's heads, MLPs and readout, as functions of whatever stream they are given."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import torch
from jaxtyping import Float
from torch import Tensor

from probes.circuits.tape import Replay
from probes.circuits.wiring import Branch, Stream, Wiring, not_additive
from probes.precision import widened

_PRODUCTS = ("linear", "addmm", "matmul", "mm", "bmm", "baddbmm", "einsum")
# Basis vectors are this long, so that subtracting a bias costs no precision.
_LOUD = 256
Affine = tuple[Float[Tensor, "head d_in d_out"], Float[Tensor, "head 1 d_out"]]


def close(x: Tensor, wanted: Tensor, tolerance: float = 1e-5) -> bool:
    tolerance = max(tolerance, 8 * torch.finfo(wanted.dtype).eps)
    return x.shape == wanted.shape and bool(widened(x - wanted).norm() <= tolerance * widened(wanted).norm())


def _affine(function: Callable[[Tensor], Tensor], like: Float[Tensor, "rows d_in"]) -> tuple[Tensor, Tensor]:
    """The matrix and the bias of a function that takes as many rows as `like` has, if it is affine."""
    rows, width = like.shape
    basis = _LOUD * torch.eye(-(-width // rows) * rows, width, dtype=like.dtype, device=like.device)
    bias = function(torch.zeros_like(like))
    return torch.cat([function(part) - bias for part in basis.split(rows)])[:width] / _LOUD, bias[0]


def by_row(wiring: Wiring, start: int, end: int) -> Replay | None:
    """That stretch of the pass, if it treats every position alone and alike."""
    replay = Replay(wiring.tape, [start], [end], by_row=True)
    x, y = (wiring.tape.values[number].flatten(0, -2) for number in (start, end))
    with suppress(RuntimeError, IndexError, ValueError):
        if len(x) == len(y) and close(replay(x[-33:].flip(0))[0], y[-33:].flip(0), 1e-3):
            return replay
    return None


class MLP:
    def __init__(self, wiring: Wiring, branch: Branch) -> None:
        tape, whole = wiring.tape, by_row(wiring, branch.reads, branch.writes)
        if whole is None:
            raise not_additive("a term of this model's is neither softmax attention nor a plain MLP")
        products = [step for step in whole.steps if step.name in _PRODUCTS]
        neurons = products[-1].parents[0] if products else branch.reads
        self.neurons = Replay(tape, [branch.reads], [neurons], by_row=True)
        self.write, self.whole = Replay(tape, [neurons], [branch.writes], by_row=True), whole


class Heads:
    """One call of attention, in which each head's query, key and value may read a stream of its own.

    `like` is the same attention in another pass, whose matrices this one shares.
    """

    def __init__(self, wiring: Wiring, branch: Branch, like: "Heads | None" = None) -> None:
        assert branch.attention is not None
        tape, sites, self.axis = wiring.tape, branch.attention, int(wiring.time_major)
        inside = [tape.steps[n] for n in tape.behind([sites[":scores"]], [branch.reads]) if n > branch.reads]
        factors = [step.parents for step in inside if step.name in _PRODUCTS and len(step.parents) == 2]
        if not factors:
            raise not_additive("this model's attention scores are not a product of queries and keys")
        z, stream = tape.values[sites[":z"]], wiring.stream(branch.reads)
        self.ends, self.shape = [*factors[-1], sites[":v"]], z.shape
        self.projections = [Replay(tape, [branch.reads], [end]) for end in self.ends]
        self.scores = Replay(tape, self.ends[:2], [sites[":scores"]])
        self.swapped: bool = like.swapped if like else self._keys_come_first(stream)
        self.maps: list[Affine] = []
        self.norms: list[Replay] = []
        if not self.swapped and (like is None or like.maps):
            with suppress(RuntimeError):
                self._find_matrices(wiring, branch, like)
        write = Replay(tape, [sites[":z"]], [branch.writes])

        def written(rows: Tensor) -> Tensor:
            return wiring.batch_first(write(rows)[0]).flatten(0, 1)

        self.W_O: Tensor = like.W_O if like else _affine(written, z.flatten(2).flatten(0, 1))[0]
        self.W_O = self.W_O.view(*z.shape[2:], -1)

    def project(
        self, which: int, heads: Sequence[int], x: Float[Tensor, "#head batch pos d"]
    ) -> Sequence[Tensor]:
        """Each head's queries (`which` = 0), keys or values, from its own stream or a shared one."""
        if not self.maps:
            # With rotary positions, say, the model's own code runs on all heads for each stream.
            which = 1 - which if self.swapped and which < 2 else which
            return [self._project(which, stream) for stream in x] * (len(heads) // len(x))
        (W, b), normed = self.maps[which], self.norms[which](x)[0].flatten(1, 2).expand(len(heads), -1, -1)
        return torch.baddbmm(_of(heads, b), normed, _of(heads, W)).unflatten(1, x.shape[1:3]).unbind()

    def attend(
        self, head: int, projected: Sequence[Tensor], queries: slice = slice(None)
    ) -> tuple[Float[Tensor, "batch query key"], Float[Tensor, "batch key d_head"]]:
        """A head's pattern and values, from the three things that `project` gave."""
        q, k, v = projected
        if self.maps:
            scores = torch.baddbmm(self.bias[:, head, queries], q[:, queries], k.mT, alpha=self.scale)
        else:
            scores = self.scores(*((k, q) if self.swapped else (q, k)))[0][:, head, queries]
            v = v[:, :, head * v.shape[2] // self.shape[2]]
        # Padding may see no key at all, and must not turn into NaN.
        return scores.clamp(min=torch.finfo(scores.dtype).min).softmax(-1).to(v.dtype), v

    def _project(self, number: int, stream: Stream) -> Tensor:
        return self.projections[number](stream.transpose(0, self.axis))[0]

    def _keys_come_first(self, stream: Stream) -> bool:
        """The last query's scores depend on other positions through the keys alone."""
        other, second = torch.cat([stream[:, :-1].flip(2), stream[:, -1:]], 1), self._project(1, stream)
        before, after = (self.scores(self._project(0, x), second)[0][:, :, -1] for x in (stream, other))
        return not before.allclose(after)

    def _find_matrices(self, wiring: Wiring, branch: Branch, like: "Heads | None") -> None:
        """Where q, k and v are affine in a normed stream, one head can be run without the others."""
        tape, (size, length, n_heads, _), maps, norms = wiring.tape, self.shape, [], []
        layouts: list[Callable[[Tensor], Any]] = [
            lambda q: q.reshape(size, n_heads, length, -1).transpose(1, 2).flatten(0, 1),
            lambda k: k.reshape(size, n_heads, -1, length).permute(0, 3, 1, 2).flatten(0, 1),
            lambda v: v.flatten(0, 1),
        ]
        for number, (end, layout) in enumerate(zip(self.ends, layouts, strict=True)):
            steps = self.projections[number].steps
            normed = next((step.parents[0] for step in steps if step.name in _PRODUCTS), end)
            rest, x = Replay(tape, [normed], [end]), tape.values[normed].flatten(0, -2)
            if like is None:
                W, b = _affine(lambda rows: layout(rest(rows)[0]), x)  # noqa: B023
            maps.append(like.maps[number] if like else (W.transpose(0, 1).contiguous(), b[:, None]))
            if not close(x @ maps[-1][0] + maps[-1][1], layout(tape.values[end]).transpose(0, 1)):
                return
            norms.append(Replay(tape, [branch.reads], [normed], by_row=True))
            if self.axis or by_row(wiring, branch.reads, normed) is None:
                return
        q, k = (tape.values[end] for end in self.ends[:2])
        bias, ones = (self.scores(torch.full_like(q, x), torch.ones_like(k))[0] for x in (0, _LOUD))
        scale = (ones - bias).flatten().gather(0, bias.abs().argmin()[None]) / (_LOUD * maps[0][1].shape[-1])
        ours = layouts[0](q).unflatten(0, (size, -1)), layouts[1](k).unflatten(0, (size, -1))
        scores = torch.einsum("bqhd,bkhd->bhqk", ours[0] * scale, ours[1]) + bias
        visible = bias > torch.finfo(bias.dtype).min / 2
        if close(scores.where(visible, 0), self.scores(q, k)[0].where(visible, 0)):
            # Most models hide the same keys from every head.
            bias = bias[:, :1].clone().expand_as(bias) if (bias == bias[:, :1]).all() else bias
            self.maps, self.norms, self.scale, self.bias = maps, norms, float(scale), bias


def _of(heads: Sequence[int], x: Tensor) -> Tensor:
    """Indexing by a list would wait for a GPU."""
    run = heads[-1] - heads[0] + 1 == len(heads)
    return x[heads[0] : heads[-1] + 1] if run else torch.stack([x[head] for head in heads])
