"""A model on a task, with a seed, and a budget that keeps a diagnosis quick whatever the model's size."""

import copy
import math
from collections.abc import Iterable, Mapping, Sized
from contextlib import nullcontext, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import count
from typing import Any, Generic, Self, TypeVar

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn
from torch.nn.functional import pad

import probes
from probes.hooks.anatomy import MOST_ADDED, Anatomy, anatomy_of
from probes.hooks.feed import moved_together
from probes.hooks.running import Feed, default_batch_size, device_of, evaluating, forward, logits_of
from workbench.errors import InputError
from workbench.models.adapting import Adapted
from workbench.models.base import HookedModel
from workbench.models.conversion import as_workbench
from workbench.models.fitting import fitted, longest_first, longest_input, unpadded
from workbench.task import UNSCORED, Batch, Task, answers, scored_targets
from workbench.training.modules import seeded
from workbench.training.planning import is_built_in

AnyTask = TypeVar("AnyTask", bound=Task, covariant=True)
# A whole diagnosis passes about this many (weights × tokens) through the model.
WORK = 4e11
# What a token costs beyond its multiplications, in weights.
_OVERHEAD = 300_000
_FURTHEST_STRETCH, _LONGEST_TRIED = 4, 4096


@dataclass(frozen=True, eq=False)
class Subject(Generic[AnyTask]):
    """Make one with `Subject.of`. Samples and answers are on the CPU, wherever the model is.

    The right answers come from the task's own methods alone, so a subclass that changes them is believed.
    """

    model: nn.Module
    task: AnyTask
    seed: int = 0
    effort: float = 1.0
    _weights: Mapping[str, Tensor] | None = field(default=None, repr=False)

    @classmethod
    def of(cls, model: nn.Module, task: Any, seed: int = 0, effort: float = 1.0) -> Self:
        """Check that the model reads the task's inputs, and that its logits line up with the targets."""
        if not isinstance(model, nn.Module):
            hint = "pass its .model" if hasattr(model, "model") else "read a checkpoint with wb.import_model"
            raise InputError(f"the model must be a torch.nn.Module, not a {type(model).__name__}; {hint}")
        if not issubclass(type(task), Task):
            got = f"the class {task.__name__}" if isinstance(task, type) else f"a {type(task).__name__}"
            raise InputError(f"the task must be an instance of wb.Task, not {got}")
        if not 0 < effort <= 1000:
            raise InputError(f"effort must be above 0 and at most 1000, not {effort}")
        if not 0 <= seed < 2**32:
            raise InputError("a seed must be a whole number from 0 to 2³² − 1")
        model = _unwrapped(model)
        # One that our transformer cannot hold is read as any other module is.
        with suppress(InputError):
            model = as_workbench(model)
        model = fitted(model, task, cls(model, task, seed)._example)
        return cls(model, task, seed, effort, {name: x.clone() for name, x in _on_cpu(model).items()})

    def as_it_was(self) -> Self:
        """With the weights that the model had in `of`, for evidence that is gathered after more training."""
        now = _on_cpu(self.model)
        if self._weights is None or all(now[name].equal(x) for name, x in self._weights.items()):
            return self
        model = copy.deepcopy(self.model)
        model.load_state_dict(self._weights, strict=False)
        return replace(self, model=model)

    @property
    def device(self) -> torch.device:
        return device_of(self.model)

    def seed_for(self, stream: int) -> int:
        return 1000 * self.seed + stream

    def sample(self, n: int, stream: int, task: Task | None = None) -> Batch:
        """Sequences with their latents. Each use has its own `stream`, and so fresh ones."""
        task = task or self.task
        # A user's `draw` may use the global generators. They must not repeat the numbers of its own.
        with nullcontext() if is_built_in(task) else seeded((self.seed_for(stream) + 2**31) % 2**32):
            batch = task.sample(n, self.seed_for(stream), device="cpu")
        if not isinstance(batch.tokens, Tensor) or not isinstance(batch.targets, Tensor):
            raise InputError(f"{type(task).__name__}.draw must return a wb.Batch of tensors")
        targets = scored_targets(batch)
        return replace(batch, targets=targets[:, None] if targets.ndim == 1 else targets)

    def rows(self, share: float, length: float, least: int, most: int) -> int:
        """How many sequences of this many tokens a share of the budget pays for."""
        tokens = share * self.effort * WORK / self._cost
        rows = int(min(max(tokens / length, least), max(most * self.effort, least)))
        return max(2, min(rows, self.task.rows_available() or rows))

    @cached_property
    def width(self) -> int:
        """The number of tokens in one of the task's inputs."""
        return self._example.tokens.shape[1]

    def answers(self, batch: Batch, task: Task | None = None) -> Int[Tensor, "batch out"]:
        return answers(self.model, task or self.task, batch)

    def logits(self, batch: Batch, task: Task | None = None) -> Float[Tensor, "batch out classes"]:
        rows, batch = default_batch_size(self.model, batch.tokens.shape[1]), batch.to(self.device)
        with evaluating(self.model):
            parts = [batch[at : at + rows] for at in range(0, len(batch), rows)]
            return torch.cat([(task or self.task).forward(self.model, part)[0] for part in parts]).cpu()

    @cached_property
    def longest(self) -> float:
        """The most tokens that the model reads; infinite if it reads four times the task's."""
        cfg: Any = getattr(self.model, "cfg", None)
        if isinstance(self.model, HookedModel) and hasattr(cfg, "positions"):
            return cfg.n_ctx if cfg.positions == "learned" else math.inf
        most = max(self.width + 1, min(_FURTHEST_STRETCH * self.width, _LONGEST_TRIED))
        return longest_input(self.model, self.task, unpadded(self._example), most) or math.inf

    @cached_property
    def anatomy(self) -> Anatomy:
        """Its sites belong to `anatomy.model`, which reads `inside(batch)`."""
        model, streams = self.model, []
        if isinstance(model, Adapted):
            model, streams = model.changed(prepares=False), [f"module.{name}" for name in model.streams]
        example = unpadded(self._example)
        return anatomy_of(model, Feed.beside(model, self._prepared(example)[0]), streams)

    @cached_property
    def untrained(self) -> nn.Module:
        """`anatomy.model` with each weight tensor shuffled."""
        return probes.untrained_copy(self.anatomy.model, self.seed)

    @property
    def offset(self) -> int:
        """How many positions come before the task's first: the model's own, then those of a prefix."""
        return self.anatomy.added + len(self._prefix)

    @property
    def _prefix(self) -> Sized:
        return self.model.prefix if isinstance(self.model, Adapted) else ()

    @cached_property
    def has_class_token(self) -> bool:
        """Whether the answers are read off the first position alone, and that is one of the model's own."""
        anatomy, inside = self.anatomy, self.inside(unpadded(self._example)).to(self.device)
        if anatomy.recurrent or not (self.offset and anatomy.streams):
            return False
        feed, site = Feed.of(inside), anatomy.streams[-1][1]
        with evaluating(anatomy.model):
            intact = logits_of(forward(anatomy.model, feed))
            with probes.edit(anatomy.model, site, lambda x: torch.cat([x[:, :1], -x[:, 1:]], 1)):
                return logits_of(forward(anatomy.model, feed)).allclose(intact)

    def inside(self, batch: Batch) -> Batch:
        """The batch as the model's layers see it: in its own token numbers, and after its prefix."""
        if not isinstance(self.model, Adapted) and not self.anatomy.added:
            return batch
        (tokens, mask), added = self._prepared(batch), (self.anatomy.added, 0)
        tokens, mask = pad(tokens, added), None if mask is None else pad(mask, added, value=True)
        per_token = batch.targets.shape == batch.tokens.shape
        targets = pad(batch.targets, (self.offset * per_token, 0), value=UNSCORED)
        return Batch(tokens, targets, mask=mask).to(batch.tokens.device)

    def _prepared(self, batch: Batch) -> tuple[Tensor, Tensor | None]:
        adapted = self.model if isinstance(self.model, Adapted) else None
        return adapted.prepare(batch.tokens, batch.mask) if adapted else (batch.tokens, batch.mask)

    def capture(
        self, batch: Batch, sites: str | Iterable[str], untrained: bool = False, **options: Any
    ) -> probes.Activations:
        """Activations at sites of the anatomy, on the CPU. Their positions include the `offset`."""
        model, options = self.untrained if untrained else self.anatomy.model, {"device": "cpu"} | options
        return probes.capture(model, self.inside(batch), sites, progress=False, **options)

    @cached_property
    def _example(self) -> Batch:
        """A few long sequences; not as many as they have positions, so that the axes can be told apart."""
        batch = longest_first(self.sample(64, stream=0))
        extras = {0, *(len(self._prefix) + added for added in range(MOST_ADDED + 1))}
        lengths = {x.tokens.shape[-1] + extra for x in (batch, unpadded(batch)) for extra in extras}
        return batch[: next(size for size in count(5) if size not in lengths)]

    @cached_property
    def _cost(self) -> int:
        cfg = getattr(self.model, "cfg", None)
        sizes = (getattr(cfg, name, 0) for name in ("n_layers", "n_heads", "d_head"))
        n_layers, n_heads, d_head = (size if isinstance(size, int) else 0 for size in sizes)
        per_key = n_layers * n_heads * (d_head + 16)
        return sum(w.numel() for w in self.model.parameters()) + per_key * self.task.length + _OVERHEAD


def _on_cpu(model: nn.Module) -> dict[str, Tensor]:
    weights = {name: x for name, x in model.state_dict().items() if torch.is_tensor(x)}
    return moved_together(weights, torch.device("cpu"))


def _unwrapped(model: nn.Module) -> nn.Module:
    """The module inside `torch.compile` or `DataParallel`, whose inner calls cannot be watched."""
    inner = model.module if isinstance(model, nn.DataParallel) else getattr(model, "_orig_mod", None)
    return model if inner is None else _unwrapped(inner)
