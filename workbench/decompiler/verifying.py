"""The last pass: compare a program with a model on every input, on one of each class, or on a sample."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import combinations_with_replacement

import plotly.graph_objects as go
import torch
from torch import Tensor

from probes import Result, theme
from workbench.decompiler.cases import Frame, logits_of
from workbench.decompiler.code import DISTANCE, INDICES, Code
from workbench.failures.climbing import climb
from workbench.failures.editing import Edits
from workbench.failures.trials import distinct_rows, joined, real_tokens
from workbench.models.transformer import HookedTransformer
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch

_STREAM, _AT_ONCE, _MOST_LISTED, _CHAINS, _MOST_EXAMPLES = 150, 4096, 2**20, 128, 100


@dataclass(frozen=True, eq=False)
class Verification(Result):
    """`method` is "exhaustive", "symmetry" or "sampling". `disagreements` counts sequences among `inputs`."""

    method: str
    inputs: int
    disagreements: int
    lengths: tuple[int, int]
    mistakes: int
    """The model's wrong answers on those inputs."""
    mistakes_matched: int
    searched: int = 0
    """Searches for a disagreement, each editing one sampled input."""
    found: int = 0
    examples: Batch = field(default=None, repr=False)  # type: ignore[assignment]

    def summary(self) -> str:
        low, high = self.lengths
        lengths = f"{low} tokens" if low == high else f"{low} to {high} tokens"
        which = {
            "exhaustive": f"all {self.inputs:,} inputs of {lengths}",
            "symmetry": f"{self.inputs:,} inputs of {lengths}, one for each last token and count of tokens",
            "sampling": f"{self.inputs:,} fresh inputs of {lengths}",
        }[self.method]
        text = f"The program and the model differ on {self.disagreements:,} of {which}."
        if self.mistakes:
            text += f" It gives {self.mistakes_matched:,} of the model's {self.mistakes:,} wrong answers."
        if self.searched:
            text += f" Of {self.searched} searches by editing, {self.found} ended in a disagreement."
        return text

    def plot(self) -> go.Figure:
        tried = {"inputs": (self.disagreements, self.inputs), "searches": (self.found, self.searched)}
        shares = {f"{n:,} {name}": differ / n for name, (differ, n) in tried.items() if n}
        figure = go.Figure(go.Bar(x=list(shares), y=list(shares.values()), marker_color=theme.BLUE))
        return theme.style(figure, self.summary(), y="share with a disagreement").update_yaxes(
            tickformat=".1%"
        )


def verified(code: Code, frame: Frame, subject: Subject) -> Verification:
    edits, most = (
        Edits.of(subject, subject.task, _STREAM),
        subject.rows(4, subject.width, 2**12, _MOST_LISTED),
    )
    method, batch = "exhaustive", every_input(edits, most) if edits else None
    if edits and batch is None and _sees_counts_alone(code, subject):
        method, batch = "symmetry", _one_of_each_class(edits, most)
    if batch is None:
        method, batch = "sampling", subject.sample(subject.rows(0.5, subject.width, 1000, 20_000), _STREAM)
    batch = batch[(batch.targets != UNSCORED).any(1)]

    def compared(part: Batch) -> Tensor:
        """For each input: the margin, negative where they differ; the mistakes; and those matched."""
        cases = frame.cases(subject, part)
        logits = logits_of(code, cases.inputs)
        differs = cases.differences(logits)
        margins = torch.where(differs.any(1), -1, cases.margins(logits).clamp(min=0))
        return torch.stack([margins, cases.mistakes.sum(1), (cases.mistakes & ~differs).sum(1)]).double()

    step = max(16, 64 * _AT_ONCE // subject.width // max(1, len(frame.classes) // 32))
    margins, mistakes, matched = torch.cat(
        [compared(batch[n : n + step]) for n in range(0, len(batch), step)], 1
    )
    examples, starts, found = [batch[margins < 0]], batch[:0], 0
    if edits and method == "sampling" and (margins >= 0).any():
        starts = batch[margins.argsort(stable=True)[int((margins < 0).sum()) :][:_CHAINS]]
        rounds = subject.rows(0.5, subject.width, 1000, 200 * _CHAINS) // _CHAINS
        ends = climb(edits, starts, lambda part: compared(part)[0], rounds)
        examples.append(ends[compared(ends)[0] < 0])
        found = len(examples[1])
    lengths = real_tokens(batch).sum(1)
    counts = len(batch), int((margins < 0).sum()), (int(lengths.min()), int(lengths.max()))
    kept = joined(examples)[:_MOST_EXAMPLES]
    return Verification(method, *counts, int(mistakes.sum()), int(matched.sum()), len(starts), found, kept)


def every_input(edits: Edits, most: int) -> Batch | None:
    """All that the task allows, at each of its lengths, if there are at most this many to try."""
    width, on_the_left = len(edits.alphabet), not real_tokens(edits.samples)[:, 0].all()
    spans = [slice(width - n, None) if on_the_left else slice(n) for n in edits.lengths.tolist()]
    if edits.task.rows_available() or sum(edits.alphabet[s].sum(1).double().prod() for s in spans) > most:
        return None
    parts: list[Batch] = []
    for span in spans:
        rows = torch.cartesian_prod(*(letters.nonzero()[:, 0] for letters in edits.alphabet[span]))
        tokens = torch.full((len(rows), width), -1)
        tokens[:, span] = rows.view(len(rows), -1)
        parts += _allowed(edits, tokens)
    batch = joined(parts)
    return batch[distinct_rows(batch)]


def _allowed(edits: Edits, tokens: Tensor) -> Iterator[Batch]:
    """Those that the task scores, with their targets. Padding is -1."""
    for part in tokens.split(_AT_ONCE):
        sample = edits.samples[torch.zeros(len(part), dtype=torch.long)]
        is_the_sample = (sample.tokens.where(real_tokens(sample), -1) == part).all(1)
        mask = None if sample.mask is None else part >= 0
        batch, is_allowed = edits.applied(sample, part.clamp(min=0).to(sample.tokens), mask)
        yield batch[is_allowed | is_the_sample]


def _sees_counts_alone(code: Code, subject: Subject) -> bool:
    """One causal layer with no position code sees only the current token and how often each came before."""
    model, lines = subject.model, code.lines.values()
    if not isinstance(model, HookedTransformer) or (model.cfg.n_layers, model.cfg.positions) != (1, "none"):
        return False
    is_blind = not any(x.window or x.rotary or {INDICES, DISTANCE} & set(x.reads) for x in lines)
    is_one_layer = not any(x.kind == "select" and name in code.everywhere for name, x in code.lines.items())
    return model.cfg.causal and model.cfg.window is None and is_blind and is_one_layer


def _one_of_each_class(edits: Edits, most: int) -> Batch | None:
    """None unless the task allows any tokens in any order, and always scores the same positions."""
    samples, free = edits.samples, (edits.alphabet.sum(1) > 1).nonzero()[:, 0]
    letters, scored = edits.alphabet[free].any(0).nonzero()[:, 0].tolist(), samples.targets != UNSCORED
    is_free = real_tokens(samples).all() and edits.alphabet[free][:, letters].all()
    n_classes = len(letters) * math.comb(len(free) - 1 + len(letters), len(letters))
    if (
        not (is_free and scored.shape == samples.tokens.shape and (scored == scored[0]).all())
        or n_classes > most
    ):
        return None
    before = (each for n in range(len(free)) for each in combinations_with_replacement(letters, n))
    rows = [[*each, *[last] * (len(free) - len(each))] for each in before for last in letters]
    tokens = samples.tokens[:1].long().repeat(len(rows), 1).index_copy(1, free, torch.tensor(rows))
    batch = joined(list(_allowed(edits, tokens)))
    return batch[distinct_rows(batch)] if len(batch) == len(rows) else None
