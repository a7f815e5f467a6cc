"""Tasks: distributions over token sequences, with the right answers and the ground truth behind them."""

from abc import abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Bool, Float, Int
from pydantic import PositiveInt
from torch import Tensor, nn

from workbench.devices import Device, resolve_device
from workbench.errors import InputError, unknown
from workbench.settings import Settings

UNSCORED = -100


@dataclass(frozen=True)
class Batch:
    """Sequences with their answers. A target of -100 is not scored; `mask` is False on padding."""

    tokens: Int[Tensor, "batch pos"]
    targets: Int[Tensor, "batch out"]
    latents: dict[str, Tensor] = field(default_factory=dict)
    mask: Bool[Tensor, "batch pos"] | None = None

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | Tensor) -> "Batch":
        latents = {name: latent[rows] for name, latent in self.latents.items()}
        return Batch(
            self.tokens[rows], self.targets[rows], latents, None if self.mask is None else self.mask[rows]
        )

    def to(self, device: Device) -> "Batch":
        latents = {name: latent.to(device) for name, latent in self.latents.items()}
        mask = None if self.mask is None else self.mask.to(device)
        return Batch(self.tokens.to(device), self.targets.to(device), latents, mask)


class Task(Settings):
    """Subclass this with your settings as fields, and define `vocab`, `n_classes` and `draw`."""

    kind: ClassVar[str] = ""
    """The name in run folders, sweep files and on the command line. Users' tasks go by their class name."""
    argument: ClassVar[str | None] = None
    """The field that the word after `train KIND` fills, if there is one."""

    length: PositiveInt
    """Sequence length."""

    @property
    @abstractmethod
    def vocab(self) -> tuple[str, ...]:
        """The name of each token."""

    @property
    @abstractmethod
    def n_classes(self) -> int:
        """The number of output classes."""

    @abstractmethod
    def draw(self, n: int, generator: torch.Generator) -> Batch:
        """Draw n sequences on `generator.device`. Shapes must not depend on what is drawn."""

    def annotate(self, batch: Batch) -> dict[str, Tensor]:
        """Ground-truth labels per token. Training never asks for these."""
        return {}

    def label(self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None) -> Batch:
        """The answers to given sequences. Define this to make `encode` work."""
        raise InputError(f"{type(self).__name__} cannot label given sequences: it defines no `label` method")

    def tokenize(self, text: str) -> list[int]:
        """Token numbers of a typed sequence. Spaces between one-letter tokens are optional."""
        numbers = {name: number for number, name in enumerate(self.vocab)}
        names = [name for word in text.split() for name in _split_word(word, numbers)]
        return [numbers[name] for name in names]

    def sample(self, n: int, seed: int = 0, device: Device = "auto") -> Batch:
        """Draw n sequences with their latents. One seed gives one batch on each kind of device."""
        if n < 1:
            raise InputError(f"cannot sample {n} sequences: ask for one or more")
        return self._annotated(self.draw(n, torch.Generator(resolve_device(device)).manual_seed(seed)))

    def encode(self, texts: Sequence[str], device: Device = "auto") -> Batch:
        """Label typed sequences. Shorter ones are padded on the right and masked."""
        rows = [self.tokenize(text) for text in ([texts] if isinstance(texts, str) else texts)]
        if not rows or not all(rows):
            raise InputError("cannot encode an empty sequence")
        lengths = torch.tensor([len(row) for row in rows])
        tokens = nn.utils.rnn.pad_sequence([torch.tensor(row) for row in rows], batch_first=True)
        mask = torch.arange(tokens.shape[1]) < lengths[:, None]
        return self._annotated(self.label(tokens, None if mask.all() else mask)).to(resolve_device(device))

    def vary(self, **changes: Any) -> Self:
        """The task with some settings changed, for the same model: the output shape is kept."""
        return self.replace(**changes)

    def for_training(self) -> Self:
        """The distribution to train on, where it is not the one that `sample` scores on."""
        return self

    def shortest_length(self) -> int:
        """Where a length curriculum may start."""
        return 1

    def default_model(self) -> dict[str, Any]:
        """Model settings that suit the task. They include `kind`, which picks the architecture."""
        return {"kind": "transformer", "n_layers": 2, "d_model": 64, "n_heads": 4}

    def default_recipe(self) -> dict[str, Any]:
        """Recipe settings that suit the task."""
        return {}

    def model_shape(self) -> dict[str, int]:
        """The sizes that the task dictates. A model takes those that its config has."""
        return {"d_vocab": len(self.vocab), "d_vocab_out": self.n_classes, "n_ctx": self.length}

    def forward(
        self, model: nn.Module, batch: Batch
    ) -> tuple[Float[Tensor, "batch out classes"], Tensor | float]:
        """Logits for training, and a penalty to add to their cross-entropy."""
        return (model(batch.tokens) if batch.mask is None else model(batch.tokens, mask=batch.mask)), 0.0

    def answer(self, model: nn.Module, batch: Batch) -> Int[Tensor, "batch out"]:
        """The model's answers, lined up with `batch.targets`."""
        return self.forward(model, batch)[0].argmax(-1)

    def _annotated(self, batch: Batch) -> Batch:
        return replace(batch, latents={**batch.latents, **self.annotate(batch)})


def _split_word(word: str, numbers: dict[str, int]) -> list[str]:
    if word in numbers:
        return [word]
    if all(letter in numbers for letter in word):
        return list(word)
    raise unknown("token", word, numbers)


@torch.no_grad()
def answers(model: nn.Module, task: Task, batch: Batch) -> Int[Tensor, "batch out"]:
    """The model's answers to a batch of any size, on the batch's device."""
    rows = max(1, 2**15 // batch.tokens.shape[1])
    device = next(model.parameters()).device
    parts = [
        task.answer(model, batch[start : start + rows].to(device)) for start in range(0, len(batch), rows)
    ]
    return torch.cat(parts).to(batch.tokens.device)


def accuracy(model: nn.Module, task: Task, n: int = 2000, seed: int = 0, whole: bool = False) -> float:
    """The share of scored outputs that are right on n fresh sequences; with `whole`, of entire sequences."""
    # Sampled on the CPU, so that the figure does not depend on where the model is.
    batch = task.sample(n, seed, device="cpu")
    right, scored = answers(model, task, batch) == batch.targets, batch.targets != UNSCORED
    return float(((right | ~scored).all(-1) if whole else right[scored]).double().mean())
