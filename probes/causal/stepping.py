"""The steps of a patching sweep: which positions or heads each one patches, in each sequence."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from jaxtyping import Bool
from torch import Tensor

from probes.causal.interventions import Editor
from probes.hooks.positions import Positions, resolved
from probes.hooks.running import Feed


@dataclass(frozen=True)
class Steps:
    """`regions` has, for each site, what may be patched in each sequence and what each step patches there.

    `present` is false where a sequence lacks the step's position. `are_columns` says that each label is one
    position, the same in all sequences.
    """

    labels: list[int] | list[str]
    regions: dict[str, tuple[Tensor, Tensor]]
    present: Bool[Tensor, "step batch"]
    are_columns: bool

    @classmethod
    def of(cls, editor: Editor, feed: Feed, by: str, positions: Positions | Sequence[str]) -> "Steps":
        sizes = {editor.n_heads(site) if by == "head" else x.shape[1] for site, x in editor.examples.items()}
        if by != "layer" and len(sizes) > 1:
            what = "heads" if by == "head" else "positions"
            raise ValueError(f"the sites differ in their number of {what}")
        size, along_positions = 1 if by == "layer" else sizes.pop(), by in ("position", "prefix")
        regions, are_columns = {}, False
        for site, example in editor.examples.items():
            if along_positions:
                labels, marks, are_columns = _through_positions(editor, site, feed, positions)
            else:
                labels, marks = list(range(size)), torch.eye(size, device=example.device).bool()[:, None]
            marks = marks.expand(-1, len(feed), -1)
            if by == "prefix":
                marks = marks.flip(2).cumsum(2).flip(2) > 0
            present = (marks & editor.positions(site, None, feed) if along_positions else marks).any(2)
            shape = [len(labels), len(feed)] + [1] * (example.ndim - 1)
            shape[3 if by == "head" else 2] = size
            allowed = editor.region(site, None if along_positions else positions, None, feed)  # type: ignore[arg-type]
            regions[site] = allowed, marks.reshape(shape)
        return cls(labels, regions, present.cpu(), are_columns)


def _through_positions(
    editor: Editor, site: str, feed: Feed, positions: Positions | Sequence[str]
) -> tuple[list[int] | list[str], Bool[Tensor, "step #batch pos"], bool]:
    real = editor.positions(site, None, feed)
    columns = torch.arange(real.shape[1], device=real.device)

    def each(choices: Sequence[Positions]) -> Tensor:
        return torch.stack([editor.positions(site, choice, feed) for choice in choices])

    if isinstance(positions, list | tuple) and any(isinstance(name, str) for name in positions):
        return [*map(str, positions)], each(positions), False
    chosen = resolved(positions, feed)  # type: ignore[arg-type]
    if isinstance(chosen, Tensor) and chosen.dtype != torch.bool and chosen.ndim == 2:
        return [f"positions[:, {n}]" for n in range(chosen.shape[1])], each(chosen.split(1, 1)), False
    marked = editor.positions(site, positions, feed)  # type: ignore[arg-type]
    if isinstance(chosen, Tensor) and chosen.ndim == 2 and not marked.equal(real & marked.any(0)):
        ranks, name = marked.cumsum(1) * marked, positions if isinstance(positions, str) else "positions"
        order = columns[: int(ranks.max())]
        labels = [f"{name}[{n}]" for n in range(len(order))] if len(order) > 1 else [name]
        return labels, ranks == order[:, None, None] + 1, False
    if isinstance(chosen, Tensor) and chosen.min() < 0 and not real.all():
        steps = sorted(chosen.unique().tolist(), key=lambda step: (step < 0, step))
        marks = [each([step])[0] if step < 0 else (columns == step).expand_as(real) for step in steps]
        return steps, torch.stack(marks), False
    if not isinstance(chosen, Tensor) or chosen.ndim < 2:
        marked = editor.positions(site, positions, Feed(feed.main, None, {}))  # type: ignore[arg-type]
    if not (steps := marked.any(0).nonzero()[:, 0].tolist()):
        raise ValueError("positions marks no real token")
    return steps, (columns == columns[steps, None])[:, None], True
