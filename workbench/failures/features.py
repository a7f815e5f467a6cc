"""Plain facts about each answer's input, by which failures are described and predicted."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Literal, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor
from torch.nn.functional import pad

from workbench.failures.trials import is_aligned, marked_first, real_tokens, typical, widened
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch

_STREAM, _MOST_COUNTED, _MOST_PLACES, _MOST_VARIABLES = 121, 8, 32, 8
_EARLIER, _WINDOW, _FEWEST_PAIRED, _LEAST_EXCESS = 3, 8, 32, 0.3
# Stands for a fact that does not apply, such as the first mismatch where there is none.
ABSENT = -1e6


@dataclass(frozen=True)
class Feature:
    """`phrase` has a place for the condition: "the only mismatch is at position {}"."""

    phrase: str
    kind: Literal["number", "share", "place", "exact", "token", "class", "flag"] = "number"


Columns = Iterator[tuple[Feature, Tensor]]


@dataclass(frozen=True, eq=False)
class Features:
    """For a model that cannot see ahead, counts stop at the answer's position. Positions count from 0."""

    vocab: tuple[str, ...]
    values: Float[Tensor, " token"]
    """The number that each token names, or NaN."""
    class_values: Float[Tensor, " class"]
    counted: list[int]
    places: list[int]
    partners: Int[Tensor, "length pos"]
    """The earlier position whose token each one usually repeats, in inputs of each length, or itself."""
    variables: dict[str, tuple[int, ...]]
    """Each with its shape past the batch's axis, where -1 stands for the positions."""
    sees_ahead: bool

    @classmethod
    def of(cls, subject: Subject) -> Self:
        task, batch = subject.task, typical(subject, subject.task, _STREAM)
        tokens, width = _closed_up(batch.tokens.long(), batch, -1), batch.tokens.shape[1]
        frequency = tokens[tokens >= 0].bincount(minlength=len(task.vocab))
        common = frequency.argsort(descending=True, stable=True)[: 4 * _MOST_COUNTED].tolist()
        varying = [token for token in common if (tokens == token).sum(1).unique().numel() > 1]
        places = (tokens != tokens[0]).any(0).nonzero()[:, 0].tolist()
        shapes = {name: tuple(x.shape[1:]) for name, x in batch.latents.items() if len(x) == len(batch)}
        usable = [(name, (-1,) if x == (width,) else x) for name, x in shapes.items() if x in ((), (width,))]
        return cls(
            tuple(task.vocab),
            _numbers(list(task.vocab)),
            _numbers([task.name_class(number) for number in range(task.n_classes)]),
            sorted(varying[:_MOST_COUNTED]) if len(varying) < 3 * _MOST_COUNTED else [],
            places if len(places) <= _MOST_PLACES else [],
            _partners(tokens),
            dict(usable[:_MOST_VARIABLES]),
            _answers_at_the_end(batch) or _sees_ahead(subject, batch[:8]),
        )

    def __call__(
        self, batch: Batch, rows: Bool[Tensor, "batch out"]
    ) -> tuple[list[Feature], Float[np.ndarray, "answer feature"]]:
        """The facts about the answers that `rows` marks."""
        sequence, output = rows.nonzero().T
        columns = dict(self._columns(batch, sequence, output))
        table = torch.stack([x.float().nan_to_num(ABSENT, ABSENT, ABSENT) for x in columns.values()], 1)
        return list(columns), table.numpy()

    def _columns(self, batch: Batch, sequence: Tensor, output: Tensor) -> Columns:
        tokens, real = _closed_up(batch.tokens.long(), batch, -1), real_tokens(batch)
        lengths = real.sum(1)[sequence]
        here = (real.cumsum(1) - 1)[sequence, output] if is_aligned(batch) else lengths - 1
        end, so_far = (lengths - 1, "") if self.sees_ahead else (here, " so far")
        truth = batch.targets[sequence, output].long()
        previous = pad(batch.targets, (1, 0), value=UNSCORED)[sequence, output]
        if is_aligned(batch):
            yield Feature("the answer is at position {}", "place"), here
        else:
            yield Feature("it is answer number {}", "place"), output
        yield Feature("the input's length is {}"), lengths
        yield Feature("the right answer is {}", "class"), truth
        yield Feature("the previous right answer is {}", "class"), _known(previous, previous != UNSCORED)
        for back in range(_EARLIER + 1):
            token = pad(tokens, (back, 0), value=-1)[sequence, here]
            which = f"the token {back} before the current one" if back else "the current token"
            yield Feature(which + " is {}", "token"), _known(token, token >= 0)
        if self.values.isfinite().sum() > 4:
            answer = self.class_values[truth.clamp(max=len(self.class_values) - 1)]
            step = answer - self.values[tokens[sequence, here]]
            yield Feature("the right answer minus the current token is {}"), step
            yield from ((feature, x[sequence]) for feature, x in self._spread(tokens))
        for feature, x in self._counts(tokens, so_far):
            yield feature, x[sequence, end]
        for feature, x in self._mismatches(tokens, real.sum(1)):
            yield feature, x[sequence, end]
        for place in self.places:
            token = widened(tokens, place + 1, -1)[sequence, place]
            yield Feature(f"the token at position {place} is {{}}", "token"), _known(token, place <= end)
        for name, shape in self.variables.items():
            x = batch.latents.get(name, torch.empty(0))
            if x.shape != (batch.tokens.shape if shape else (len(batch),)):
                x = torch.full_like(sequence, UNSCORED)
            else:
                x = _closed_up(x, batch, 0)[sequence, here] if shape else x[sequence]
            yield Feature(f"`{_escaped(name)}` is {{}}"), _known(x, x.float() != UNSCORED)

    def _counts(self, tokens: Tensor, so_far: str) -> Columns:
        place = torch.arange(tokens.shape[1])
        for token in self.counted:
            name, is_it = f"`{_escaped(self.vocab[token])}`", tokens == token
            count = is_it.cumsum(1)
            recent = count - pad(count, (_WINDOW, 0))[:, :-_WINDOW]
            yield Feature(f"the number of {name}s{so_far} is {{}}"), count
            yield Feature(f"the share of {name}s{so_far} is {{}}", "share"), count / (place + 1)
            yield Feature(f"the number of {name}s in the last {_WINDOW} tokens is {{}}"), recent
            since = _known(place - _latest(is_it), count > 0)
            yield Feature(f"the distance to the last {name} is {{}}"), since
        run = place + 1 - _latest(tokens != pad(tokens, (1, 0), value=-1)[:, :-1])
        yield Feature(f"the longest run of one token{so_far} is {{}}"), run.cummax(1).values
        ordered, order = tokens.sort(dim=1, stable=True)
        is_new = order.bool().scatter(1, order, pad(ordered.diff(), (1, 0), value=1) != 0)
        yield Feature(f"the number of different tokens{so_far} is {{}}"), is_new.cumsum(1)

    def _spread(self, tokens: Tensor) -> Columns:
        values = self.values[tokens].where(tokens >= 0, math.nan)
        gaps = pad(values.sort().values.diff(), (1, 0)).nan_to_num(0)
        yield Feature("the smallest value is {}"), values.nan_to_num(math.inf).amin(1)
        yield Feature("the largest value is {}"), values.nan_to_num(-math.inf).amax(1)
        yield Feature("the widest gap between two values that are next in size is {}"), gaps.amax(1)

    def _mismatches(self, tokens: Tensor, lengths: Tensor) -> Columns:
        place, known = torch.arange(tokens.shape[1]), self.partners.shape[1]
        paired = (self.partners != torch.arange(known)).any(0).nonzero()[:, 0].tolist()
        if not paired:
            return
        partner = widened(self.partners[lengths.clamp(max=known)], len(place), 0).minimum(place)
        differs = (tokens != tokens.gather(1, partner)) & (lengths <= known)[:, None] & (tokens >= 0)
        count = differs.cumsum(1)
        yield Feature("the number of mismatches is {}"), count
        yield Feature("the only mismatch is at position {}", "exact"), _known(_latest(differs), count == 1)
        for at in paired[:_MOST_PLACES]:
            seen = widened(differs, at + 1, False)[:, at, None] & (place >= at)
            yield Feature(f"there is {{}} mismatch at position {at}", "flag"), seen


def _known(values: Tensor, where: Tensor) -> Tensor:
    return values.float().where(where, math.nan)


def _latest(marked: Bool[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """The last marked position so far, or -1."""
    return torch.arange(marked.shape[1]).where(marked, -1).cummax(1).values


def _closed_up(values: Tensor, batch: Batch, fill: int) -> Tensor:
    """With the padding moved to the right."""
    if batch.mask is None:
        return values
    real = batch.mask.bool()
    return values.masked_fill(~real, fill).gather(1, marked_first(real))


def _escaped(name: str) -> str:
    return name.replace("{", "{{").replace("}", "}}")


def _numbers(names: list[str]) -> Float[Tensor, " name"]:
    return torch.tensor([float(x) if x.removeprefix("-").isdecimal() else math.nan for x in names])


def _partners(tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "length pos"]:
    """Positions pair up if their tokens are equal far more often than across inputs, and yet not always."""
    lengths, width = (tokens >= 0).sum(1), tokens.shape[1]
    partners = torch.arange(width).repeat(width + 1, 1) if width <= 256 else torch.zeros(1, 0).long()
    for length in lengths.unique().tolist() if width <= 256 else ():
        if len(rows := tokens[lengths == length, :length][:512]) >= _FEWEST_PAIRED:
            others = rows, rows.roll(1, 0)
            equal, by_chance = ((rows[..., None] == x[:, None]).float().mean(0) for x in others)
            excess, earlier = (equal - by_chance).tril(-1).max(1)
            is_paired = (excess > _LEAST_EXCESS + 1 / len(rows) ** 0.5) & (equal[range(length), earlier] < 1)
            partners[length, :length] = earlier.where(is_paired, torch.arange(length))
    return partners


def _answers_at_the_end(batch: Batch) -> bool:
    real = real_tokens(batch)
    return not is_aligned(batch) or not (batch.targets != UNSCORED)[real.cumsum(1) < real.sum(1, True)].any()


def _sees_ahead(subject: Subject, batch: Batch) -> bool:
    """Whether the first half's logits change with the second half's tokens."""
    real = real_tokens(batch)
    early = real & (real.cumsum(1) <= real.sum(1, keepdim=True) // 2)
    other = replace(batch, tokens=batch.tokens.where(early, batch.tokens.roll(1, 0)))
    return not subject.logits(batch)[early].allclose(subject.logits(other)[early], 1e-2, 1e-2)
