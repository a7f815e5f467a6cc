"""What each experiment starts from: sequences to fit on, unseen ones to score on, and a GRU's states."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from probes.intervals import proportion
from workbench.binding.task import Binding
from workbench.errors import InputError
from workbench.models.gru import GRUEncoderDecoder
from workbench.task import UNSCORED, Task

FITTED_SEQUENCES, TEST_SEQUENCES = 10_000, 2_000


@dataclass(frozen=True)
class Trial:
    """Training sequences and then test ones, on the model's device."""

    model: nn.Module
    task: Binding
    tokens: Int[Tensor, "batch pos"]
    mask: Bool[Tensor, "batch pos"]
    targets: Int[Tensor, "batch out"]
    held_out: Bool[Tensor, " batch"]

    @staticmethod
    def of(model: nn.Module, task: Task) -> "Trial":
        if not isinstance(task, Binding):
            raise InputError(f"this analysis needs a Binding task, not {type(task).__name__}")
        device = next(model.parameters()).device
        parts = task.sequences("train", FITTED_SEQUENCES), task.sequences("test", TEST_SEQUENCES)
        tokens, mask, targets = (
            torch.cat([getattr(part, name) for part in parts]).to(device)
            for name in ("tokens", "mask", "targets")
        )
        return Trial(
            model, task, tokens, mask, targets, torch.arange(len(tokens), device=device) >= len(parts[0])
        )

    def __getitem__(self, rows: Tensor) -> "Trial":
        fields = self.tokens, self.mask, self.targets, self.held_out
        return Trial(self.model, self.task, *(field[rows.to(field.device)] for field in fields))

    @property
    def gru(self) -> GRUEncoderDecoder:
        if not isinstance(self.model, GRUEncoderDecoder):
            raise InputError(f"this analysis needs a GRU encoder-decoder, not a {type(self.model).__name__}")
        return self.model

    @cached_property
    def states(self) -> Float[Tensor, "batch pos d_model"]:
        with torch.no_grad():
            return self.gru.states(self.tokens, self.mask)

    def right(self, logits: Float[Tensor, "batch out classes"]) -> Bool[Tensor, " batch"]:
        """Which sequences are entirely right."""
        return ((logits.argmax(-1) == self.targets) | (self.targets == UNSCORED)).all(1)

    @torch.no_grad()
    def right_from(self, states: Float[Tensor, "batch d_model"], position: int) -> Bool[Tensor, " batch"]:
        """Which come out right if these are the states at a position, and the encoder reads on from there."""
        rest, length = slice(position + 1, None), self.tokens.shape[1]
        if position + 1 < length:
            states = self.gru.states(self.tokens[:, rest], self.mask[:, rest], states)[:, -1]
        return self.right(self.gru.decode(states, length))

    def right_from_each(
        self, states: Float[Tensor, "batch pos d_model"], where: Bool[Tensor, "batch pos"]
    ) -> Bool[Tensor, " place"]:
        """`right_from` for every place in `where`, each in a run of its own."""
        places = [(position, rows) for position, rows in enumerate(where.T) if rows.any()]
        return torch.cat(
            [self[rows].right_from(states[rows, position], position) for position, rows in places]
        )


def with_interval(right: Bool[Tensor, " batch"]) -> dict[str, float]:
    """An accuracy over sequences and its 95% interval, as columns of a table."""
    hits = right.cpu().double().numpy()
    return dict(zip(("accuracy", "low", "high"), proportion(hits, np.ones_like(hits)), strict=True))


def random_rotation(like: Float[Tensor, "*rows d"], seed: int) -> Float[Tensor, "d d"]:
    """A control keeps the sizes of some vectors and the angles between them, and turns them with this."""
    width, generator = like.shape[-1], torch.Generator().manual_seed(seed)
    return nn.init.orthogonal_(torch.empty(width, width), generator=generator).to(like)
