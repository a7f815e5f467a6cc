"""What a probe sees: labelled rows, split by sequence, read from the activations piece by piece."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor

from probes.hooks.running import IGNORE, as_tensor
from probes.precision import widened
from probes.storage.mapped import release

LABEL_PIECE = 2**20
MAX_CLASSES = 2**16
_PIECE_ELEMENTS = {"cpu": 2**19}


def as_activations(activations: Any, name: str) -> Float[Tensor, "sequence pos ..."]:
    """Check activations, and give `[sequence, features]` a position axis of length one."""
    activations = as_tensor(activations, name)
    if activations.numel() == 0:
        raise ValueError(f"{name} are empty: their shape is {list(activations.shape)}")
    if activations.ndim < 2:
        raise ValueError(f"{name} need the shape [sequence, pos, features], not {list(activations.shape)}")
    return activations[:, None] if activations.ndim == 2 else activations


def per_token(values: Any, grid: torch.Size, name: str, *, vectors: bool = False) -> Tensor:
    """Check that there is one value, or one vector of floats, for each token of a `[sequence, pos]` grid."""
    values = given = as_tensor(values, name)
    if grid[1] == 1 and values.ndim and values.shape[:2] != grid:
        values = values[:, None]
    if values.shape[:2] != grid or values.ndim > 2 + (vectors and values.is_floating_point()):
        wanted = list(grid[:1] if grid[1] == 1 else grid)
        hint = "; for one label per sequence, pick one position" if given.shape == grid[:1] else ""
        raise ValueError(
            f"the shape of {name} is {list(given.shape)}, but the activations need {wanted}{hint}"
        )
    return values


def placed(labels: Tensor, device: torch.device) -> Tensor:
    """NumPy's floats are doubles, which Apple's GPUs lack."""
    return (labels.float() if device.type == "mps" and labels.dtype == torch.float64 else labels).to(device)


def labelled(labels: Tensor, usable: Bool[Tensor, "sequence pos"]) -> Bool[Tensor, "sequence pos"]:
    """The usable tokens whose label is not -100; `usable` itself if no label is negative."""
    if not labels.dtype.is_signed or labels.min() >= 0:
        return usable
    return usable & (labels != IGNORE).reshape(*usable.shape, -1).all(2)


def held_out_sequences(n_sequences: int, held_out: float | Tensor, seed: int) -> Bool[Tensor, " sequence"]:
    """Choose the sequences to score on, from a fraction or from the user's own choice."""
    if not isinstance(held_out, int | float):
        chosen = as_tensor(held_out, "held_out")
        if chosen.dtype != torch.bool or chosen.shape != (n_sequences,):
            raise ValueError(f"held_out must be a fraction or {n_sequences} booleans, one per sequence")
        return chosen
    if not 0 < held_out < 1:
        raise ValueError(f"held_out must be between 0 and 1, not {held_out}")
    if n_sequences < 2:
        raise ValueError("at least two sequences are needed: one to fit on and one to score on")
    count = min(max(1, round(held_out * n_sequences)), n_sequences - 1)
    return torch.randperm(n_sequences, generator=torch.Generator().manual_seed(seed)) < count


def row_numbers(chosen: Bool[Tensor, "sequence pos"]) -> Int[Tensor, " row"]:
    """The flat indices of the true entries, in half the memory of `nonzero` where they fit."""
    kind = torch.int32 if chosen.numel() < 2**31 else torch.int64
    pieces = enumerate(chosen.flatten().split(LABEL_PIECE))
    return torch.cat([(piece.nonzero()[:, 0] + number * LABEL_PIECE).to(kind) for number, piece in pieces])


def read_rows(
    activations: Float[Tensor, "sequence pos ..."], rows: Int[Tensor, " row"], n_outputs: int = 1
) -> Iterator[tuple[slice, Float[Tensor, "piece features"]]]:
    """Copy out the rows in pieces, in at least single precision, each with its place among the rows."""
    length, width = activations.shape[1], activations[0, 0].numel()
    elements = _PIECE_ELEMENTS.get(activations.device.type, 2**25)
    step = max(1024, elements // max(width, n_outputs))
    flat = activations.view(-1, width) if activations.is_contiguous() else None
    for start in range(0, len(rows), step):
        index = rows[start : start + step]
        if flat is None:
            piece = activations[index // length, index % length].flatten(1)
        else:
            piece = flat.index_select(0, index)
        release(activations)
        yield slice(start, start + len(index)), widened(piece)


def counted(pieces: Iterable[Int[Tensor, " row"]], size: int) -> tuple[Tensor, Tensor]:
    """The sorted values below `size` that occur, and how often each does."""
    if size <= 2**16:
        counts = torch.stack([piece.bincount(minlength=size) for piece in pieces]).sum(0)
        return counts.nonzero()[:, 0], counts[counts > 0]
    found = [piece.unique(return_counts=True) for piece in pieces]
    values, counts = (torch.cat(column) for column in zip(*found, strict=True))
    values, place = values.unique(return_inverse=True)
    return values, torch.zeros_like(values).index_add_(0, place, counts)


def distinct(values: Int[Tensor, " row"]) -> Int[Tensor, " value"]:
    """The sorted values that occur."""
    low, high = int(values.min()), int(values.max())
    return counted((piece.long() - low for piece in values.split(LABEL_PIECE)), high - low + 1)[0] + low


def encode(values: Tensor, rows: Int[Tensor, " row"], classes: Int[Tensor, " value"]) -> Int[Tensor, " row"]:
    """The index in `classes` of each row's value, or `len(classes)` for a value that is not there."""
    codes, consecutive = [], bool(classes[-1] - classes[0] == len(classes) - 1)
    for index in rows.split(LABEL_PIECE):
        piece = values.index_select(0, index).long()
        # Most labels are numbered without gaps, and need no search.
        code = piece - classes[0] if consecutive else torch.bucketize(piece, classes)
        code = code.clamp_(0, len(classes) - 1).int()
        codes.append(code.masked_fill_(classes.index_select(0, code) != piece, len(classes)))
    return torch.cat(codes)


@dataclass(frozen=True)
class Target:
    """One label on the training and the test rows: indices into `classes`, or vectors for a regression."""

    train: Tensor
    test: Tensor
    classes: Int[Tensor, " n_classes"] | None

    @classmethod
    def of(cls, labels: Tensor, train: Tensor, test: Tensor, name: str, regression: bool) -> "Target":
        values = labels.flatten(0, 1)
        if not regression:
            classes = distinct(values.index_select(0, train))
            if len(classes) > MAX_CLASSES:
                raise ValueError(f"{name} have {len(classes):,} classes, and the limit is {MAX_CLASSES:,}")
            return cls(encode(values, train, classes), encode(values, test, classes), classes)
        values = widened(values.reshape(len(values), -1))
        target = cls(values.index_select(0, train), values.index_select(0, test), None)
        if not (target.train.isfinite().all() and target.test.isfinite().all()):
            raise ValueError(f"{name} hold NaN or infinite values; leave those tokens out with mask=")
        return target

    @property
    def width(self) -> int:
        return self.train.shape[1] if self.classes is None else len(self.classes)

    @property
    def is_constant(self) -> bool:
        return self.width == 1 if self.classes is not None else bool((self.train == self.train[0]).all())

    def shuffled(self, seed: int) -> "Target":
        """The same labels dealt to the rows at random, within each side of the split."""
        generator = np.random.default_rng(seed)

        def shuffle(values: Tensor) -> Tensor:
            order = np.arange(len(values), dtype=np.int32 if len(values) < 2**31 else np.int64)
            generator.shuffle(order)
            return values.index_select(0, torch.from_numpy(order).to(values.device))

        return replace(self, train=shuffle(self.train), test=shuffle(self.test))
