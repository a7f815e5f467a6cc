"""What a causal test scores: which outputs, against which answers, and by which metric."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from typing import Any

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn import functional

from probes.causal.interventions import Editor, require_same_decoders
from probes.causal.logits import class_logits
from probes.hooks.positions import Positions, as_index, as_marks, resolved, take
from probes.hooks.running import IGNORE, Feed, Inputs, as_tensor, batches
from probes.precision import widened

# "accuracy", "loss", or a function from a batch's logits and targets to one number per sequence.
Metric = str | Callable[[Tensor, Tensor], Tensor]
Score = Callable[[Tensor], Tensor]
Output = Positions
"""Or "edited", for the outputs at the edited positions."""


def metric_name(metric: Metric) -> str:
    if callable(metric):
        return getattr(metric, "__name__", "metric").replace("_", " ").replace("<lambda>", "metric")
    if metric not in ("accuracy", "loss"):
        raise ValueError(f"metric must be 'accuracy', 'loss' or a function, not {metric!r}")
    return metric


def quantity(metric: str, against: str) -> str:
    """A metric in words that say whose answers count as right."""
    if against == "targets" or metric not in ("accuracy", "loss"):
        return metric
    model = "the intact model" + " on the source" * (against == "source")
    return f"agreement with {model}" if metric == "accuracy" else f"loss against the answers of {model}"


def _are_probabilities(output: Tensor) -> bool:
    return bool((output >= 0).all() & ((output.sum(-1) - 1).abs() < 1e-2).all())


def _place(output: Positions, real: Tensor | None) -> str:
    if real is None:
        return "on each sequence's answer"
    if isinstance(output, str):
        return f"at the {output!r} positions"
    if not isinstance(output, int):
        return "over all positions" if output is None else "at the chosen positions"
    return "at the last position" if output == -1 else f"at position {output}"


def _answers(logits: Tensor) -> Tensor:
    return logits.argmax(-1) if logits.ndim > 1 else logits.new_zeros(len(logits), dtype=torch.long)


def _measure(metric: Metric, logits: Tensor, targets: Tensor) -> Float[Tensor, "2 batch"]:
    """Each sequence's total score, and the number of outputs that it is a total over."""
    if callable(metric):
        scores = metric(logits, targets)
        if not isinstance(scores, Tensor) or scores.shape != (len(logits),):
            raise ValueError(f"the metric must return one number per sequence, of shape [{len(logits)}]")
        return widened(torch.stack([scores, torch.ones_like(scores)]))
    scored = targets != IGNORE
    if metric == "accuracy":
        # The second term lets a NaN through, which argmax would hide.
        scores = (logits.argmax(-1) == targets) + logits.amax(-1) * 0
    else:
        flat = widened(logits.flatten(0, -2))
        scores = functional.cross_entropy(flat, targets.flatten(), reduction="none").view_as(targets)
    scores = widened(scores).where(scored, 0)
    return torch.stack([x.reshape(len(logits), -1).sum(1) for x in (scores, scored.to(scores))])


def _ignoring(targets: Tensor, kept: Bool[Tensor, "batch out"] | None) -> Tensor:
    """The targets, with -100 wherever they are not kept."""
    return targets if kept is None else targets.where(kept[(..., *[None] * (targets.ndim - 2))], IGNORE)


@dataclass(frozen=True)
class _Outputs:
    """The positions of a model's output. `real` is None if it has none, as in a classifier."""

    example: Tensor
    real: Bool[Tensor, "batch out"] | None
    follows_input: bool

    @classmethod
    def of(
        cls, editor: Editor, feed: Feed, source: Feed | None, metric: Metric | None, has_targets: bool
    ) -> "_Outputs":
        model = editor.model
        require_same_decoders(feed, source or feed)
        example = editor.run(feed[:1], {}) if callable(metric) else class_logits(model, feed, has_targets)
        # A compiled program's one-hot logits sum to 1 too.
        if metric == "loss" and not hasattr(model, "hook_dict") and _are_probabilities(example):
            raise ValueError("the model gives probabilities, and a loss needs logits: return their logarithm")
        if example.ndim < 3:
            return cls(example, None, False)
        # A hooked decoder answers a prompt of its own, which may happen to be as long as the input.
        prompted = hasattr(model, "hook_dict") and hasattr(model, "decoder")
        own = feed.decoder or (None if prompted and not getattr(model, "decodes_in_step", False) else feed)
        if own is not None and own.length != example.shape[1]:
            own = None
        real = example.new_ones(len(feed), example.shape[1], dtype=torch.bool)
        for side in (own, source if own is feed else None):
            real = real if side is None or side.mask is None else real & side.mask
        return cls(example, real, own is feed)

    def index(self, output: int) -> Int[Tensor, "batch 1"]:
        length = self.example.shape[1]
        if not -length <= output < length:
            raise ValueError(f"output {output} is outside the model's {length} output positions")
        assert self.real is not None
        return as_index(output, Feed(self.real, self.real, {}), length, aligned=True)

    def marks(self, output: Positions, inputs: Feed) -> Bool[Tensor, "batch out"]:
        """Each sequence's chosen outputs."""
        assert self.real is not None
        feed = Feed(self.real, self.real, {}, latents=inputs.latents)
        chosen = self.index(output) if isinstance(output, int) else resolved(output, feed, "output")
        return as_marks(chosen, feed, self.real.shape[1], True, "output")

    def edited(self, editor: Editor, regions: Mapping[str, Tensor]) -> Tensor | None:
        """The outputs at the edited positions, unless a site's positions are not the output's."""
        marks = []
        for site, region in regions.items():
            if self.real is None or region.shape[:2] != self.real.shape:
                return None
            if editor.aligned[site] != self.follows_input:
                return None
            marks.append(region.flatten(2).any(2))
        return torch.stack(marks).any(0)

    def checked(self, targets: Any, feed: Feed, metric: Metric, one_each: bool = False) -> Tensor:
        """The targets beside the logits, with -100 at padding. A function may take targets of any kind."""
        targets, shape = as_tensor(targets, "targets").to(self.example.device), self.example.shape[1:-1]
        if targets.shape[:1] != (len(feed),):
            raise ValueError(f"targets has shape {list(targets.shape)}, but there are {len(feed)} sequences")
        if callable(metric):
            are_classes = targets.shape[1:] == shape and targets.dtype in (torch.int32, torch.int64)
            return _ignoring(targets, self.real) if are_classes else targets
        if not shape and targets.shape[1:] == (1,):
            targets = targets[:, 0]
        lined_up = targets.shape[1:] == shape
        if targets.is_floating_point() or not (lined_up or (one_each and targets.shape[1:] == shape[1:])):
            wanted = ", ".join(["batch", *map(str, shape)])
            raise ValueError(
                f"targets must be integers of shape [{wanted}], like the logits without their classes"
            )
        n_classes = self.example.shape[-1]
        targets = _ignoring(targets.long(), self.real if lined_up else None)
        if ((targets >= n_classes) | ((targets < 0) & (targets != IGNORE))).any():
            raise ValueError(f"targets must be classes from 0 to {n_classes - 1}, or -100")
        return targets


def targets_of(inputs: Any, targets: Tensor | None) -> Tensor | None:
    """The targets that were given, or else those that a batch brings."""
    return getattr(inputs, "targets", None) if targets is None else targets


def _require_targets(targets: Tensor, over: str) -> None:
    if (targets == IGNORE).all():
        raise ValueError(f"there is nothing to score {over}: every target there is -100 or on padding")


@dataclass(frozen=True)
class Scoring:
    """A test's targets, which are -100 at every output that is not scored.

    `elsewhere` holds the targets that were left out because the edit, or the user, chose other positions.
    """

    metric: Metric
    against: str
    over: str
    targets: Tensor
    real: Bool[Tensor, "batch out"] | None
    elsewhere: Tensor | None = None

    @classmethod
    def of(
        cls,
        editor: Editor,
        feed: Feed,
        regions: Mapping[str, Tensor],
        targets: Tensor | None,
        metric: Metric,
        output: Output,
        batch_size: int | None,
        source: Feed | None = None,
    ) -> "Scoring":
        """Without targets, the intact model's answers stand in: those on `source`, if there is one."""
        metric_name(metric)
        outputs, against = _Outputs.of(editor, feed, source, metric, targets is not None), "targets"
        if targets is None:
            against, asked = ("intact", feed) if source is None else ("source", source)
            slices = batches(editor.model, asked, batch_size)
            targets = torch.cat([_answers(editor.run(asked[rows], {})) for rows in slices])
        targets, real = outputs.checked(targets, feed, metric), outputs.real
        by_edit = isinstance(output, str) and output == "edited"
        if callable(metric) or real is None:
            if not by_edit and output is not None:
                cause = "a function as the metric sees them all" if callable(metric) else "the model has one"
                raise ValueError(f"output chooses among the model's output positions, but {cause}")
            over = "" if callable(metric) else _place(None, real)
            return cls(metric, against, over, targets, real)

        if by_edit:
            chosen, over = outputs.edited(editor, regions), "at the edited positions"
        else:
            chosen, over = outputs.marks(output, feed), _place(output, real)
        if chosen is not None:
            inside, outside = _ignoring(targets, chosen), _ignoring(targets, ~chosen)
            # An edit where nothing is scored can only show in the other answers.
            if (outside != IGNORE).any() and not (by_edit and (inside == IGNORE).all()):
                return cls(metric, against, over, inside, real, outside)
        every = (targets != IGNORE).sum() == (_ignoring(torch.zeros_like(targets), real) != IGNORE).sum()
        return cls(metric, against, "over all positions" + " with a target" * (not every), targets, real)

    def __post_init__(self) -> None:
        if not callable(self.metric):
            _require_targets(self.targets, self.over)

    def __getitem__(self, rows: Tensor) -> "Scoring":
        real, elsewhere = (None if x is None else x[rows] for x in (self.real, self.elsewhere))
        return replace(self, targets=self.targets[rows], real=real, elsewhere=elsewhere)

    def measure(self, logits: Tensor, rows: slice) -> Float[Tensor, "part 2 batch"]:
        """The totals and sizes at the scored outputs and, if there are others, at those."""
        parts = [targets[rows] for targets in (self.targets, self.elsewhere) if targets is not None]
        return torch.stack([_measure(self.metric, logits, targets) for targets in parts])

    def predictions(self, logits: Tensor, rows: slice) -> Tensor:
        return _ignoring(_answers(logits), None if self.real is None else self.real[rows])


class SweepScoring:
    """Scores a sweep's logits, pair by pair."""

    def __init__(
        self,
        editor: Editor,
        feeds: tuple[Feed, Feed],
        metric: Metric | None,
        targets: Tensor | None,
        source: Inputs,
        output: Positions,
    ) -> None:
        feed, given, targets = feeds[0], targets is not None, targets_of(source, targets)
        outputs = _Outputs.of(editor, *feeds, metric, targets is not None)
        self.editor, self.feeds, self.metric = editor, feeds, metric
        self.index = None
        if outputs.real is not None and isinstance(output, int):
            self.index = outputs.index(output)
        elif outputs.real is not None and output is not None:
            outputs = replace(outputs, real=outputs.real & outputs.marks(output, feed))
        self.real = outputs.real if self.index is None else None
        self.over = _place(output, outputs.real)
        self.targets, self.against, self.pairs = None, "source", torch.arange(len(feed))
        if output is not None and outputs.real is not None:
            self.pairs = self.pairs[self.pick(slice(None), outputs.real).view(len(feed), -1).any(1).cpu()]
            if not len(self.pairs):
                raise ValueError(f"there is nothing to score {self.over}: it is padding in every pair")
        if metric is None or targets is None:
            return
        # A function's own targets need not be classes, and go to it as they are.
        as_given = given and callable(metric) and self.index is not None
        targets = replace(outputs, real=None if as_given else outputs.real).checked(
            targets, feed, metric, one_each=True
        )
        if not as_given and targets.shape[1:] == outputs.example.shape[1:-1]:
            targets = self.pick(slice(None), targets)
        _require_targets(targets[self.pairs], self.over)
        self.targets, self.against = targets, "targets"
        self.pairs = self.pairs[(targets != IGNORE).reshape(len(feed), -1).any(1).cpu()[self.pairs]]

    def pick(self, rows: slice, whole: Tensor) -> Tensor:
        """The scored position of some rows' logits."""
        return whole if self.index is None else take(whole, self.index[rows])[:, 0]

    def _answers(self, rows: slice, logits: Tensor) -> Tensor:
        return _ignoring(_answers(logits), None if self.real is None else self.real[rows])

    def same_answers(self, rows: slice) -> bool:
        base, source = (self.pick(rows, self.editor.run(feed[rows], {})) for feed in self.feeds)
        return self._answers(rows, base).equal(self._answers(rows, source))

    def scorer(self, rows: slice, base: Tensor, source: Tensor) -> Score:
        metric = self.metric
        wanted = self._answers(rows, source) if self.targets is None else self.targets[rows]
        if metric is None:
            # At padding both are class 0, which cancels.
            pair = torch.stack([wanted, self._answers(rows, base)], -1).clamp(min=0)

            def difference(logits: Tensor) -> Tensor:
                both = widened(logits.gather(-1, pair))
                return (both[..., 0] - both[..., 1]).reshape(len(logits), -1).sum(1)

            return difference

        def mean(logits: Tensor) -> Tensor:
            total, size = _measure(metric, logits, wanted)
            return total / size.clamp(min=1)

        return mean
