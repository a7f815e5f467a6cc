"""Tasks: distributions over token sequences, with the right answers and the ground truth behind them."""

from abc import abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, ClassVar, Self

import numpy as np
import torch
from jaxtyping import Bool, Float, Int
from pydantic import ConfigDict, PositiveInt, ValidationError
from torch import Tensor, nn

from probes.hooks.feed import moved_together
from probes.hooks.limits import guarded
from probes.hooks.running import Feed, default_batch_size, device_of, evaluating, forward, logits_of
from workbench.devices import Device, resolve_device
from workbench.errors import InputError, unknown
from workbench.input_files import as_seen
from workbench.settings import Settings

UNSCORED = -100


@dataclass(frozen=True)
class Batch:
    """Sequences with their answers. A target of -100 is not scored; `mask` is False on padding."""

    tokens: Int[Tensor, "batch pos"]
    targets: Int[Tensor, "batch out"]
    latents: dict[str, Tensor] = field(default_factory=dict)
    mask: Bool[Tensor, "batch pos"] | None = None

    def __post_init__(self) -> None:
        if not isinstance(self.latents, Mapping):
            raise InputError("a Batch's third argument is a dict of variables: pass a mask as mask=...")
        for name in [name for name, value in vars(self).items() if isinstance(value, np.ndarray)]:
            object.__setattr__(self, name, torch.from_numpy(getattr(self, name).copy()))

    def __len__(self) -> int:
        return len(self.tokens)

    def __getitem__(self, rows: slice | Tensor) -> "Batch":
        latents = {name: latent[rows] for name, latent in self.latents.items()}
        return Batch(
            self.tokens[rows], self.targets[rows], latents, None if self.mask is None else self.mask[rows]
        )

    def to(self, device: Device) -> "Batch":
        own = {0: self.tokens, 1: self.targets} | ({} if self.mask is None else {2: self.mask})
        there = moved_together({**own, **self.latents}, torch.device(device))
        return Batch(there[0], there[1], {name: there[name] for name in self.latents}, there.get(2))


class Task(Settings):
    """Subclass this with your settings as fields, and define `vocab`, `n_classes` and `draw`."""

    # Pydantic would refuse these as plain class attributes, as in `length = 8`.
    model_config = ConfigDict(ignored_types=(int, float, str, tuple, range, np.ndarray, Tensor))

    kind: ClassVar[str] = ""
    """The name in run folders, sweep files and on the command line. Users' tasks go by their class name."""
    argument: ClassVar[str | None] = None
    """The field that the word after `train KIND` fills, if there is one."""

    length: PositiveInt
    """Sequence length."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        for name in ("vocab", "n_classes"):
            if callable(vars(cls).get(name)):
                raise InputError(f"{cls.__name__}.{name} is a method: put @property above it")
        if isinstance(size := vars(cls).get("vocab"), int):
            raise InputError(f"{cls.__name__}.vocab must name the tokens: use tuple(map(str, range({size})))")

    def __setattr__(self, name: str, value: Any) -> None:
        try:
            super().__setattr__(name, value)
        except ValidationError:
            remedy = "declare settings in the class, as in `modulus: int = 7`, and change them with `vary`"
            raise InputError(f"cannot set {name!r}, as a task is frozen: {remedy}") from None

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
        """The answers to given sequences. Define this for `encode` and the search for failures."""
        raise InputError(f"{type(self).__name__} cannot label given sequences: it defines no `label` method")

    def relabel(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None
    ) -> Batch:
        """What the search for failures calls, on edited samples. An input that is not allowed is all -100.

        Override it if `label` raises on such inputs, scores them, or reads another form than `sample` gives.
        """
        return self.label(tokens, mask)

    def counterfactual(
        self, base: Batch, source: Batch, variable: str, position: int
    ) -> Int[Tensor, "batch out"]:
        """The targets of `base` if a variable took the value that it has in `source`, at this position.

        Give -100 where that leaves an answer open, and raise `InputError` for a variable that has no rule.
        """
        raise InputError(f"{type(self).__name__} defines no `counterfactual` method")

    def tokenize(self, text: str) -> list[int]:
        """Token numbers of a typed sequence. Spaces between one-letter tokens are optional."""
        numbers = {name: number for number, name in enumerate(self.vocab)}
        numbers = {as_seen(name): number for name, number in numbers.items()} | numbers
        words = (word if word in numbers else as_seen(word) for word in text.split())
        names = [name for word in words for name in _split_word(word, numbers)]
        return [numbers[name] for name in names]

    def decode(self, tokens: "Batch | Tensor | Sequence[Any]") -> Any:
        """A sequence as text, or a list of texts for a batch. Padding and negative numbers are left out."""
        if isinstance(tokens, Batch):
            tokens = tokens.tokens if tokens.mask is None else tokens.tokens.where(tokens.mask.bool(), -1)
        given: Any = tokens.tolist() if hasattr(tokens, "tolist") else tokens
        row, vocab = list(given) if isinstance(given, Sequence) else [given], self.vocab
        if row and np.ndim(row[0]):
            return [self.decode(each) for each in row]
        for token in row:
            if not hasattr(token, "__index__") or token >= len(vocab):
                raise InputError(f"cannot decode {token!r:.40}: the task's tokens are 0 to {len(vocab) - 1}")
        return " ".join(vocab[token] for token in row if token >= 0)

    def name_class(self, number: int) -> str:
        """How an output class is shown."""
        return str(number)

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

    def shifts(self) -> dict[str, "Task"]:
        """Named variants to test a model on: by default, about half, 1.5 and 2 times the length."""
        # Some tasks hold only at even lengths, or only at odd ones.
        lengths = [self.length + 2 * round(change * self.length / 2) for change in (-0.5, 0.5, 1)]
        varied = {f"length {length}": self._at_length(length) for length in lengths}
        return {name: task for name, task in varied.items() if task is not None}

    def for_training(self) -> Self:
        """The distribution to train on, where it is not the one that `sample` scores on."""
        return self

    def rows_available(self) -> int | None:
        """The size of a fixed data set, past which a larger sample says nothing more."""
        return None

    def shortest_length(self) -> int:
        """Where a length curriculum may start."""
        return 1

    def default_model(self) -> dict[str, Any]:
        """Model settings that suit the task. They include `kind`, which picks the architecture."""
        return {"kind": "transformer", "n_layers": 2, "d_model": 64, "n_heads": 4}

    def defaults_for(self, kind: str) -> dict[str, Any]:
        """Changes to `default_model` that one architecture needs."""
        return {}

    def default_recipe(self) -> dict[str, Any]:
        """Recipe settings that suit the task. With `steps` among them, a run takes all of those steps."""
        return {}

    def quick_recipe(self) -> dict[str, Any]:
        """Changes to `default_recipe` for a run that is given no `steps`, and ends once it has learned."""
        if "steps" in self.default_recipe():
            return {}
        return {"stop_at": 0.999, "block_steps": 10, "warmup": 20, "optimizer": "muon", "weight_decay": 0.1}

    def model_shape(self) -> dict[str, int]:
        """The sizes that the task dictates. A model takes those that its config has."""
        width = self.length
        # A user's `length` may count items, and not tokens. A fault in their `draw` is reported later.
        if not type(self).__module__.startswith("workbench."):
            with suppress(Exception):
                drawn = self.draw(min(1024, max(2, 2**16 // width)), torch.Generator().manual_seed(0))
                width = max(width, drawn.tokens.shape[1])
        return {"d_vocab": len(self.vocab), "d_vocab_out": self.n_classes, "n_ctx": width}

    def forward(
        self, model: nn.Module, batch: Batch
    ) -> tuple[Float[Tensor, "batch out classes"], Tensor | float]:
        """Logits for training, and a penalty to add to their cross-entropy."""
        logits = logits_of(forward(model, Feed(batch.tokens, batch.mask, {})))
        # A classifier gives its one answer without an axis for it.
        return (logits[:, None] if logits.ndim == 2 and batch.targets.shape[1:] == (1,) else logits), 0.0

    def answer(self, model: nn.Module, batch: Batch) -> Int[Tensor, "batch out"]:
        """The model's answers, lined up with `batch.targets`."""
        with evaluating(model):
            logits = self.forward(model, batch)[0]
        if logits.shape[-1] == 1 < self.n_classes:
            raise InputError(f"the model gives one logit, for {self.n_classes} classes: return one for each")
        return logits.argmax(-1)

    @property
    def _answers_by_logits(self) -> bool:
        """Whether `answer` only picks the largest of `forward`'s logits."""
        return type(self).answer is Task.answer

    def _at_length(self, length: int) -> "Task | None":
        """None if the task refuses the length, ignores it, or would need another model for it."""
        if length < self.shortest_length():
            return None
        try:
            varied = self.vary(length=length)
            widths = {task.sample(2, device="cpu").tokens.shape[1] for task in (self, varied)}
        except Exception:
            # A user's `draw` written for one length can fail in any way at another.
            return None
        same_model = (tuple(varied.vocab), varied.n_classes) == (tuple(self.vocab), self.n_classes)
        return varied if same_model and len(widths) == 2 else None

    def _annotated(self, batch: Batch) -> Batch:
        if not isinstance(batch, Batch):
            got = type(batch).__name__
            raise InputError(f"{type(self).__name__} gave a {got}; return wb.Batch(tokens, targets)")
        if not isinstance(labels := self.annotate(batch), Mapping):
            raise InputError(f"{type(self).__name__}.annotate must return a dict of tensors, by name")
        latents = {**batch.latents, **labels}
        return replace(batch, latents={key: torch.as_tensor(x) for key, x in latents.items()})


# Pydantic would otherwise refuse a subclass that sets these as plain attributes.
Task.__class_vars__.update({"vocab", "n_classes"})


def _split_word(word: str, numbers: dict[str, int]) -> list[str]:
    if word in numbers:
        return [word]
    if all(letter in numbers for letter in word):
        return list(word)
    raise unknown("token", word, numbers)


def shifts_of(task: Task) -> dict[str, Task]:
    shifts = task.shifts()
    if not isinstance(shifts, dict) or not all(isinstance(one, Task) for one in shifts.values()):
        raise InputError(
            f"{type(task).__name__}.shifts must return tasks by name, as in {{'long': self.vary(length=40)}}"
        )
    return {str(name): one for name, one in shifts.items()}


def scored_only(batch: Batch, allowed: Bool[Tensor, " batch"]) -> Batch:
    """The batch with every other input left unscored."""
    return replace(batch, targets=batch.targets.where(allowed[:, None], UNSCORED))


def scored_targets(batch: Batch) -> Int[Tensor, "batch out"]:
    """The targets, with -100 for any that stands on padding."""
    if batch.mask is None or batch.mask.shape != batch.targets.shape:
        return batch.targets
    return batch.targets.long().where(batch.mask.bool(), UNSCORED)


def prompts_of(batch: Batch, class_tokens: Tensor | None = None) -> Bool[Tensor, "batch pos"] | None:
    """The prompts, if the batch goes on with their answers, each token the target of the one before."""
    if batch.targets.shape != batch.tokens.shape:
        return None
    targets = scored_targets(batch)
    real = torch.ones_like(targets, dtype=torch.bool) if batch.mask is None else batch.mask.bool()
    scored = targets != UNSCORED
    if class_tokens is not None:
        targets = class_tokens.to(targets.device)[targets.clamp(0, len(class_tokens) - 1)]
    followed, begun = scored[:, :-1] & real[:, 1:], scored.cumsum(1) > 0
    # Unmasked padding may follow the last target, so that one counts only where it is the whole answer.
    followed = followed & scored[:, 1:] if (followed & scored[:, 1:]).any() else followed
    is_forced = followed.any() & (targets[:, :-1] == batch.tokens[:, 1:])[followed].all()
    # Plain next-token prediction has no prompt, and a scratchpad has no one answer.
    is_one_answer = (real & ~begun).any() & (scored[:, 1:] <= scored[:, :-1])[begun[:, :-1]].all()
    return real & (scored.cumsum(1) <= scored.long()) if is_forced & is_one_answer else None


def answers(model: nn.Module, task: Task, batch: Batch) -> Int[Tensor, "batch out"]:
    """The model's answers to a batch of any size, on the batch's device."""
    # Larger than an instrument's batches: nothing is kept, and decoding step by step gains from the size.
    rows, device = 4 * default_batch_size(model, batch.tokens.shape[1]), device_of(model)
    with evaluating(model), guarded(model, Feed(batch.tokens, batch.mask, {}), InputError):
        parts = [task.answer(model, batch[at : at + rows].to(device)) for at in range(0, len(batch), rows)]
    given = torch.cat(parts).to(batch.tokens.device)
    if given.shape != batch.targets.shape:
        raise InputError(_misaligned(list(given.shape), list(batch.targets.shape)))
    return given


def _misaligned(given: list[int], wanted: list[int]) -> str:
    remedy = "have the model return logits of shape [batch, out, classes], with one output for each target"
    if len(given) == 2 and wanted[1:] in ([], [1]):
        remedy = "give the task a target for every position, and set those with no answer to -100"
    return f"the model's answers have shape {given}, and do not line up with the targets' {wanted}: {remedy}"


def accuracy(model: nn.Module, task: Task, n: int = 2000, seed: int = 0, whole: bool = False) -> float:
    """The share of scored outputs that are right on n fresh sequences; with `whole`, of entire sequences."""
    # Sampled on the CPU, so that the figure does not depend on where the model is.
    batch = task.sample(n, seed, device="cpu")
    right, scored = answers(model, task, batch) == batch.targets, scored_targets(batch) != UNSCORED
    if not type(model).__module__.startswith("workbench."):
        few = torch.arange(min(len(batch), 16))
        first, again, flipped = (answers(model, task, batch[rows]) for rows in (few, few, few.flip(0)))
        if first.equal(again) and (first.flip(0) != flipped).double().mean() > 0.1:
            raise InputError("the model mixes sequences, as if it read [pos, batch]: transpose inside it")
    if whole:
        # A sequence with nothing to score is not one that the model got right.
        right, scored = (right | ~scored).reshape(n, -1).all(1), scored.reshape(n, -1).any(1)
    return float(right[scored].double().mean())
