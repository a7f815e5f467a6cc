"""From typed text to one sequence, with the answer written after a prompt that lacks it."""

from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import takewhile

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from workbench.errors import InputError
from workbench.models.generate import generate
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task, prompts_of

_STREAM, _SAMPLED = 108, 64


@dataclass(frozen=True, eq=False)
class TypedInput:
    subject: Subject
    _drawn: dict[tuple[int, ...], Batch] = field(default_factory=dict)
    """Sampled inputs by their typed tokens. Their answers are known, whatever `label` can do."""

    @cached_property
    def _sample(self) -> Batch:
        return self.subject.sample(_SAMPLED, _STREAM)

    @cached_property
    def _prompts(self) -> Tensor | None:
        return prompts_of(self._sample)

    @property
    def is_prompted(self) -> bool:
        """Whether the task's sequences are prompts and their answers, so that its classes are tokens."""
        return self._prompts is not None

    @property
    def answers_each_token(self) -> bool:
        return self._sample.targets.shape == self._sample.tokens.shape

    @property
    def stride(self) -> int:
        """Above 1 on a scratchpad, where the task writes a note after each typed token."""
        return int(getattr(self.subject.task, "stride", 1))

    def example(self, number: int) -> str:
        """Text for a fresh input, as a user would type it."""
        batch = self.subject.sample(2, _STREAM + 1 + number)
        prompts = prompts_of(batch) if self.is_prompted else None
        shown: Batch = batch if prompts is None else replace(batch, mask=prompts)
        text = " ".join(self.subject.task.decode(shown[:1])[0].split(" ")[:: self.stride])
        with suppress(InputError):
            self._drawn[tuple(self.subject.task.tokenize(text))] = batch[:1]
        return text

    def read(self, text: str, model: nn.Module) -> tuple[Batch, list[int] | None]:
        """The sequence with its targets, and what `model` writes after the prompt, if the task has one."""
        if not isinstance(text, str):
            raise InputError(f"the input must be text, such as {self.example(0)!r:.60}: see task.decode")
        if not (typed := self.subject.task.tokenize(text)):
            raise InputError(f"the input is empty: type some tokens, such as {self.example(0)!r:.60}")
        batch = _alone(self._drawn[tuple(typed)]) if tuple(typed) in self._drawn else self._labelled(typed)
        if not self.is_prompted:
            return batch, None
        tokens, scored = batch.tokens[0].tolist(), (batch.targets[0] != UNSCORED).nonzero()[:, 0].tolist()
        prompt = tokens[: scored[0] + 1] if scored else typed
        written = self._written(model, prompt, len(scored) if len(tokens) > len(prompt) else None)
        if len(tokens) > len(prompt) or tuple(typed) in self._drawn:
            return batch, written
        size = len(self.subject.task.vocab)
        answer = list(takewhile(lambda token: token < size, written if self._ends_are_read else written[:-1]))
        batch, other = (self._labelled(prompt + [(token + n) % size for token in answer]) for n in (0, 1))
        # A `label` that reads the targets off the tokens would mark the model's answer against itself.
        if not batch.targets.equal(other.targets):
            batch = replace(batch, targets=torch.full_like(batch.targets, UNSCORED))
        return batch, written

    def _labelled(self, typed: list[int]) -> Batch:
        task, tokens = self.subject.task, torch.tensor([typed])
        if type(task).label is Task.label:
            shape = tokens.shape if self.answers_each_token else self._sample.targets[:1].shape
            return Batch(tokens, torch.full(shape, UNSCORED))
        try:
            return _alone(task.label(tokens))
        except InputError:
            raise
        except (IndexError, RuntimeError, ValueError) as error:
            if self.is_prompted:
                return Batch(tokens, torch.full_like(tokens, UNSCORED))
            cause = f"{type(task).__name__}.label fails on these {len(typed)} tokens ({error!r:.80})"
            raise InputError(f"{cause}: type an input such as {self.example(0)!r:.80}") from None

    @cached_property
    def _last_scored(self) -> Tensor:
        return (self._sample.targets != UNSCORED).cumsum(1).argmax(1, keepdim=True)

    @cached_property
    def _ends_are_read(self) -> bool:
        """Whether a sequence holds its last target as a token too."""
        sample, last = self._sample, self._last_scored
        tokens = sample.tokens if sample.mask is None else sample.tokens.where(sample.mask.bool(), -1)
        return pad(tokens, (0, 1), value=-1).gather(1, last + 1).equal(sample.targets.gather(1, last))

    def _written(self, model: nn.Module, prompt: list[int], known_steps: int | None) -> list[int]:
        sample, prompts = self._sample, self._prompts
        assert prompts is not None
        ends, sizes = (
            sample.targets.gather(1, self._last_scored).unique(),
            (sample.targets != UNSCORED).sum(1),
        )
        if len(ends) == 1:
            stop, steps = ends.tolist(), 2 * max(int(sizes.max()), known_steps or 0)
        else:
            # Without a stop token, an answer is as long as those to the prompts nearest in length.
            distance = (prompts.sum(1) - len(prompt)).abs()
            stop, steps = None, known_steps or int(sizes[distance == distance.min()].max())
        steps = int(max(1, min(steps, self.subject.longest - len(prompt) + (not self._ends_are_read))))
        return generate(model, [prompt], steps, stop=stop)[0].tolist()  # type: ignore[no-any-return]


def _alone(batch: Batch) -> Batch:
    """A batch of one sequence, without its padding or latents."""
    targets = batch.targets.reshape(1, -1)
    real = torch.ones_like(batch.tokens[0]).bool() if batch.mask is None else batch.mask[0].bool()
    return Batch(batch.tokens[:, real], targets[:, real] if targets.shape == batch.tokens.shape else targets)
