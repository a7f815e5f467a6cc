"""A model on its task, with a budget that keeps a diagnosis quick whatever the model's size."""

from dataclasses import dataclass
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn

import probes
from workbench.automata.sampling import Sequences, draw_runs, walk
from workbench.automata.task import Simulation
from workbench.errors import InputError
from workbench.task import answers

# A whole diagnosis passes about this many (weights × tokens) through the model.
WORK = 4e11
# What a token costs beyond its multiplications, in weights.
_OVERHEAD = 300_000
_TOKENS_AT_ONCE = 2**12


@dataclass(frozen=True, eq=False)
class Subject:
    """Everything here is in symbols and on the CPU; a scratchpad's extra tokens stay out of sight."""

    model: nn.Module
    task: Simulation
    seed: int = 0
    effort: float = 1.0

    def __post_init__(self) -> None:
        if not isinstance(self.task, Simulation):
            raise InputError(f"this diagnosis needs a Simulation task, not {type(self.task).__name__}")
        if not 0 < self.effort <= 1000:
            raise InputError(f"effort must be above 0 and at most 1000, not {self.effort}")
        cfg, needs = getattr(self.model, "cfg", None), self.task.model_shape()
        for name in ("d_vocab", "d_vocab_out"):
            if (size := getattr(cfg, name, needs[name])) < needs[name]:
                raise InputError(f"the task needs {name} = {needs[name]}, and the model has {size}")
        if self.task.length > self.longest:
            raise InputError(f"the task has length {self.task.length}, and the model reads {self.longest}")

    @property
    def device(self) -> torch.device:
        return next(self.model.parameters()).device

    @property
    def positions(self) -> str | None:
        """The model's position code. A recurrent model has none to name."""
        return getattr(getattr(self.model, "cfg", None), "positions", None)

    @property
    def longest(self) -> float:
        """The most symbols that the model can read."""
        learned = self.positions == "learned"
        cfg: Any = getattr(self.model, "cfg", None)
        return cfg.n_ctx // self.task.stride if learned else float("inf")

    @cached_property
    def carriers(self) -> list[str]:
        """The sites that hold all that a position passes on: each layer's input, or its recurrent state."""
        return self.sites("blocks.*.hook_resid_pre") or self.sites("layers.*.hook_state")

    def sites(self, pattern: str) -> list[str]:
        return probes.list_sites(self.model, pattern)

    def rows(self, share: float, length: float, least: int, most: int) -> int:
        """How many sequences of this length a share of the budget pays for."""
        tokens = share * self.effort * WORK / self._cost
        return int(min(max(tokens / (length * self.task.stride), least), max(most * self.effort, least)))

    @cached_property
    def _cost(self) -> int:
        cfg = getattr(self.model, "cfg", None)
        per_key = getattr(cfg, "n_layers", 0) * getattr(cfg, "n_heads", 0) * (getattr(cfg, "d_head", 0) + 16)
        return sum(w.numel() for w in self.model.parameters()) + per_key * self.task.length + _OVERHEAD

    def draw(self, n: int, stream: int, length: int | None = None) -> Sequences:
        """Symbols of the task's own distribution. Each use has its own `stream`, and so fresh sequences."""
        task, generator = self.task, torch.Generator().manual_seed(1000 * self.seed + stream)
        return draw_runs(task.automaton, task.symbol_probabilities, n, length or task.length, generator)[0]

    def truth(self, symbols: Sequences) -> Sequences:
        return torch.tensor(self.task.classes)[walk(self.task.automaton, symbols)]

    def answers(self, symbols: Sequences) -> Sequences:
        return answers(self.model, self.task, self.task.label(symbols))[:, :: self.task.stride]

    def answers_and_margins(self, symbols: Sequences) -> tuple[Sequences, Tensor]:
        """A margin is the right answer's lead in logits. On a scratchpad it only says right or wrong."""
        truth = self.truth(symbols)
        if self.task.scratchpad:
            chosen = self.answers(symbols)
            return chosen, (chosen == truth) * 2.0 - 1
        rows, parts = max(1, _TOKENS_AT_ONCE // symbols.shape[1]), []
        for tokens, right in zip(symbols.split(rows), truth[..., None].split(rows), strict=True):
            logits = self.model(tokens.to(self.device)).cpu()
            lead = logits.gather(-1, right)[..., 0] - logits.scatter(-1, right, -torch.inf).amax(-1)
            parts.append((logits.argmax(-1), lead.float()))
        chosen, margins = map(torch.cat, zip(*parts, strict=True))
        return chosen, margins.where((margins > 0) == (chosen == truth), (chosen == truth) * 1e-6)

    def tokens(self, symbols: Sequences) -> Tensor:
        """What the model reads, on its device: the symbols, with a true scratchpad if it has one."""
        return self.task.label(symbols).tokens.to(self.device)
