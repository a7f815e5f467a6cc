"""A task's batches in the form that programs read, with the model's logits to compare them with."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn
from torch.nn.functional import pad

from workbench.decompiler.code import INDICES, PROMPTS, TOKENS, Code
from workbench.decompiler.running import Execution, Inputs, Meter
from workbench.failures.trials import marked_first, real_tokens
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task

_TOKENS_AT_ONCE, _PAIRS_AT_ONCE = 2**13, 2**21


class _Pointer(nn.Module):
    """Each output's logits are its own number, which shows the output that a task reads for each target."""

    skips_padding = True

    def __init__(self, prompts: int) -> None:
        super().__init__()
        self.prompts = prompts

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        return torch.arange(float(self.prompts or tokens.shape[1]))[:, None].expand(len(tokens), -1, 1)


@dataclass(frozen=True, eq=False)
class Frame:
    """How a program meets its task. The `prefix` tokens that it reads first are numbered after the task's."""

    task: Task
    prefix: int
    prompts: int
    width: int
    """The most tokens in one of the task's inputs, with the prefix."""
    outputs: int | None
    """The number of targets, unless there is one for each token."""
    classes: tuple[str, ...]

    def labels(self, origin: str) -> Sequence[str | int]:
        """What each axis of an input variable stands for. A map's axes have no names."""
        tokens = (*self.task.vocab, *(f"prefix {number}" for number in range(self.prefix)))
        return (
            tokens if origin == TOKENS else range({INDICES: self.width, PROMPTS: self.prompts}.get(origin, 0))
        )

    def inputs(self, batch: Batch) -> tuple[Inputs, Int[Tensor, "batch out"]]:
        """With the column of the targets that each asked output answers."""
        real, scored = real_tokens(batch), batch.targets != UNSCORED
        outputs = self.task.forward(_Pointer(self.prompts), replace(batch, latents={}))[0][..., 0].long()
        if not self.prompts:
            outputs = (real.cumsum(1) - 1).clamp(min=0).gather(1, outputs) + self.prefix
        order, columns = marked_first(real), marked_first(scored)
        first = len(self.task.vocab) + torch.arange(self.prefix).expand(len(batch), -1)
        tokens = torch.cat([first, batch.tokens.long().where(real, 0).gather(1, order)], 1)
        real, scored = pad(real.gather(1, order), (self.prefix, 0), value=True), scored.gather(1, columns)
        inputs = Inputs(tokens, real, outputs.gather(1, columns) * scored, scored)[:]
        return inputs, columns[:, : inputs.asked.shape[1]]

    def cases(self, subject: Subject, batch: Batch) -> "Cases":
        """Sequences with nothing to score are left out."""
        batch = Batch(batch.tokens, batch.targets, mask=batch.mask)[(batch.targets != UNSCORED).any(1)]
        inputs, columns = self.inputs(batch)
        rows, step = torch.arange(len(batch))[:, None], max(1, 8 * _TOKENS_AT_ONCE // batch.tokens.shape[1])
        parts = (slice(at, at + step) for at in range(0, len(batch), step))
        logits = torch.cat([subject.logits(batch[at])[rows[: len(columns[at])], columns[at]] for at in parts])
        logits = logits.to(torch.promote_types(logits.dtype, torch.float32))
        return Cases(inputs, logits, batch.targets.gather(1, columns))


def pieces(inputs: Inputs) -> Iterator[Tensor]:
    """Rows of about the same length, few enough to run at once."""
    lengths, order = inputs.real.sum(1).sort(descending=True, stable=True)
    at = 0
    while at < len(order):
        step = max(1, min(_TOKENS_AT_ONCE // int(lengths[at]), _PAIRS_AT_ONCE // int(lengths[at]) ** 2))
        yield order[at : at + step]
        at += step


def logits_of(code: Code, inputs: Inputs, meter: Meter | None = None) -> Float[Tensor, "batch out classes"]:
    found = [(rows, Execution(code, inputs[rows], meter).logits) for rows in pieces(inputs)]
    logits = found[0][1].new_zeros(*inputs.asked.shape, found[0][1].shape[2])
    for rows, part in found:
        logits[rows, : part.shape[1]] = part
    return logits


@dataclass(frozen=True, eq=False)
class Cases:
    inputs: Inputs
    logits: Float[Tensor, "batch out classes"]
    truth: Int[Tensor, "batch out"]

    @classmethod
    def joined(cls, parts: Sequence["Cases"]) -> "Cases":
        def stacked(columns: list[Tensor]) -> Tensor:
            width = max(x.shape[1] for x in columns)
            return torch.cat([pad(x, (0, 0) * (x.ndim - 2) + (0, width - x.shape[1])) for x in columns])

        inputs = {name: stacked([vars(p.inputs)[name] for p in parts]) for name in vars(parts[0].inputs)}
        return cls(Inputs(**inputs), stacked([p.logits for p in parts]), stacked([p.truth for p in parts]))

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice | Tensor) -> "Cases":
        inputs = self.inputs[rows]
        outputs = slice(inputs.asked.shape[1])
        return replace(
            self, inputs=inputs, logits=self.logits[rows, outputs], truth=self.truth[rows, outputs]
        )

    @cached_property
    def answers(self) -> Int[Tensor, "batch out"]:
        return self.logits.argmax(-1)

    @cached_property
    def mistakes(self) -> Bool[Tensor, "batch out"]:
        return (self.answers != self.truth) & self.inputs.scored

    def differences(self, logits: Float[Tensor, "batch out classes"]) -> Bool[Tensor, "batch out"]:
        return (logits.argmax(-1) != self.answers) & self.inputs.scored

    def margins(self, logits: Float[Tensor, "batch out classes"]) -> Float[Tensor, " batch"]:
        """By how much these logits favour the model's answer, where they favour it least."""
        answers = self.answers[..., None]
        leads = logits.gather(2, answers)[..., 0] - logits.scatter(2, answers, -torch.inf).amax(2)
        return leads.where(self.inputs.scored, torch.inf).amin(1)

    def divergence(self, logits: Float[Tensor, "answer classes"]) -> Tensor:
        """The KL divergence from the model, at the scored outputs."""
        wanted, chances = self._distribution
        return (chances * (wanted - logits.log_softmax(-1))).sum(-1).mean().nan_to_num(1e9).clamp(min=0)

    @cached_property
    def _distribution(self) -> tuple[Tensor, Tensor]:
        wanted = self.logits[self.inputs.scored].log_softmax(-1)
        return wanted, wanted.exp()
