"""Simulation (Liu et al. 2022): after each symbol, name the state that an automaton is in."""

from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, ClassVar, Self

import numpy as np
import torch
import torch.nn.functional as F
from jaxtyping import Bool, Int
from pydantic import Field, field_validator, model_validator
from torch import Tensor, nn

from workbench.automata.algebra.quotients import abelian_classes
from workbench.automata.algebra.semigroup import Semigroup, TooLarge, transition_semigroup
from workbench.automata.automaton import Automaton
from workbench.automata.labels import class_of_state
from workbench.automata.loading import load
from workbench.automata.sampling import Sequences, draw_runs, walk
from workbench.errors import InputError
from workbench.models.generate import GENERATE, generate
from workbench.models.transformer import HookedTransformer
from workbench.pairs import paired_at
from workbench.task import UNSCORED, Batch, Task, scored_only

MAX_NUMBERED_ELEMENTS, MAX_COUNTED_SYMBOLS = 50_000, 128
SKEWS, STRETCHES = (0.05, 0.25, 0.75, 0.95), (2, 4)
_MOST_SKEWED, _LONGEST_STRETCH = 3, 2**14


class Simulation(Task):
    """For parity, the symbols `1 0 1 1` have the answers 1, 1, 0, 1. There is no BoS.

    Tokens are symbol numbers and classes are state numbers. Latents: `state`, `abelian` (the state's class
    in the abelian quotient), `counts` (of each symbol so far, as floats; up to 128 symbols) and `element`
    (the prefix's number in the transition semigroup; up to 50,000 elements).
    """

    kind: ClassVar[str] = "automaton"
    argument: ClassVar[str] = "automaton"

    automaton: Automaton
    """A name from the catalogue, or a file."""
    length: int = Field(default=64, ge=1, le=65_536)
    """Number of symbols."""
    probabilities: tuple[float, ...] | None = None
    """How often each symbol is drawn, such as [0.9, 0.1]; the automaton's own unless given."""
    labels: str | tuple[int, ...] = "state"
    """What to answer: state, output, accepting, start (is it the start state), wall (is it at one), first (letter of its name), or a class per state."""  # noqa: E501
    label_probability: float = Field(default=1, gt=0, le=1)
    """The share of labels that training sees. Samples, and so scores, have them all."""
    scratchpad: bool = False
    """Follow each symbol with its state as a token: the true one in training, the model's in scoring."""

    def __init__(
        self, automaton: Automaton | str | Path | None = None, length: int = 64, **settings: Any
    ) -> None:
        given = {} if automaton is None else {"automaton": automaton}
        super().__init__(**given, length=length, **settings)

    @field_validator("automaton", mode="before")
    @classmethod
    def _loaded(cls, automaton: Any) -> Any:
        return load(automaton) if isinstance(automaton, str | Path) else automaton

    @model_validator(mode="after")
    def _possible(self) -> Self:
        p, size = self.symbol_probabilities, self.automaton.n_symbols
        if len(p) != size or min(p) < 0 or abs(sum(p) - 1) > 0.01 + 1e-9:
            raise ValueError(f"probabilities must be {size} non-negative numbers that sum to 1")
        if (not self.is_direct or self.label_probability < 1) and self.scratchpad:
            raise ValueError("a scratchpad shows every state, so its labels cannot be indirect or sparse")
        return self

    @property
    def symbol_probabilities(self) -> tuple[float, ...]:
        """The probabilities in force."""
        if self.probabilities is not None:
            return self.probabilities
        return self.automaton.probabilities or (1 / self.automaton.n_symbols,) * self.automaton.n_symbols

    @property
    def classes(self) -> tuple[int, ...]:
        """The right answer in each state."""
        return _classes(self.automaton, self.labels)

    @property
    def is_direct(self) -> bool:
        """Whether the answer is the state itself."""
        return self.classes == tuple(range(self.automaton.n_states))

    @property
    def stride(self) -> int:
        """Tokens per symbol: `tokens[:, ::stride]` are the symbols, and the answers stand there too."""
        return 1 + self.scratchpad

    @property
    def vocab(self) -> tuple[str, ...]:
        notes = [f"→{state}" for state in self.automaton.states if self.scratchpad]
        return (*self.automaton.symbols, *notes)

    @property
    def n_classes(self) -> int:
        return max(self.classes) + 1

    def draw(self, n: int, generator: torch.Generator) -> Batch:
        return self._batch(*draw_runs(self.automaton, self.symbol_probabilities, n, self.length, generator))

    def label(self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None) -> Batch:
        """The batch for given symbols, with the scratchpad written in if there is one."""
        if tokens.min() < 0 or tokens.max() >= self.automaton.n_symbols:
            raise InputError(f"tokens must be symbol numbers, 0 to {self.automaton.n_symbols - 1}")
        batch = self._batch(tokens, walk(self.automaton, tokens))
        if mask is None:
            return batch
        mask = mask.repeat_interleave(self.stride, 1)
        return replace(batch, targets=batch.targets.where(mask, UNSCORED), mask=mask)

    def relabel(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None
    ) -> Batch:
        """Reads a scratchpad's symbols alone, and scores no input that makes an illegal move."""
        symbols, mask = tokens[:, :: self.stride], None if mask is None else mask[:, :: self.stride].bool()
        known = (symbols >= 0) & (symbols < self.automaton.n_symbols)
        symbols, allowed = symbols.where(known, 0), known
        if self.automaton.legal_only:
            allowed = known & (walk(self.automaton, symbols) != self.automaton.sink)
        return scored_only(self.label(symbols, mask), (allowed if mask is None else allowed | ~mask).all(1))

    def counterfactual(self, base: Batch, source: Batch, variable: str, position: int) -> Sequences:
        """For `state` or `element`: the automaton takes the source's state there, and reads the base on."""
        if variable not in ("state", "element"):
            raise InputError("only `state` and `element` decide an automaton's later answers")
        real = paired_at(base, source, position)
        since = torch.arange(base.tokens.shape[1], device=real.device) - position % base.tokens.shape[1]
        symbols = base.tokens.where(since > 0, source.tokens)[:, :: self.stride]
        targets = self.label(symbols).targets.where(since >= 0, base.targets)
        if self.scratchpad:
            # The base's next written state overrules the swap.
            real = real & (since < 2)
        if self.automaton.legal_only:
            states = walk(self.automaton, symbols).repeat_interleave(self.stride, 1)
            real = real & ((since < 0) | (states != self.automaton.sink))
        return targets.where(real & (base.targets != UNSCORED), UNSCORED)

    def annotate(self, batch: Batch) -> dict[str, Tensor]:
        automaton, symbols = self.automaton, batch.tokens[:, :: self.stride]
        states, (abelian, semigroup) = walk(automaton, symbols), _algebra(automaton)
        latents = {"state": states, "abelian": states.new_tensor(abelian)[states]}
        if automaton.n_symbols <= MAX_COUNTED_SYMBOLS:
            latents["counts"] = F.embedding(
                symbols, torch.eye(automaton.n_symbols).to(symbols.device)
            ).cumsum(1)
        if semigroup is not None:
            latents["element"] = states.new_tensor(semigroup.prefixes(symbols))
        return {name: latent.repeat_interleave(self.stride, 1) for name, latent in latents.items()}

    def answer(self, model: nn.Module, batch: Batch) -> Int[Tensor, "batch out"]:
        if not self.scratchpad:
            return super().answer(model, batch)
        tokens = batch.tokens.clone()
        tokens[:, 1::2] = GENERATE
        return self.complete(model, tokens).repeat_interleave(2, 1)

    def complete(self, model: nn.Module, tokens: Int[Tensor, "batch token"]) -> Sequences:
        """The states on a scratchpad, once the model has written those that `tokens` marks as `GENERATE`."""
        offset = self.automaton.n_symbols
        if isinstance(model, HookedTransformer):
            notes = offset + torch.arange(self.n_classes)
            return generate(model, tokens[:, :1], given=tokens[:, 1:], class_tokens=notes)[:, ::2] - offset
        tokens = tokens.clone()
        for place in range(1, tokens.shape[1], 2):
            read = Batch(tokens[:, :place], tokens[:, :place])
            # A model may have spare classes, and there is no token to write them as.
            written = offset + super().answer(model, read)[:, -1].clamp(max=self.n_classes - 1)
            tokens[:, place] = written.where(tokens[:, place] == GENERATE, tokens[:, place])
        return tokens[:, 1::2] - offset

    def vary(self, **changes: Any) -> Self:
        varied = super().vary(**changes)
        if (len(varied.vocab), varied.n_classes) != (len(self.vocab), self.n_classes):
            raise InputError(f"changing {', '.join(changes)} changes the tokens or classes of the model")
        return varied

    def shifts(self) -> dict[str, Task]:
        """One symbol made rare or common, with the others in their old proportions; then longer inputs."""
        names, old = self.automaton.symbols, np.array(self.symbol_probabilities)
        shifts: dict[str, Task] = {}
        for symbol in [1] if len(old) == 2 else range(min(len(old), _MOST_SKEWED)):
            others = np.where(np.arange(len(old)) == symbol, 0, old)
            for share in SKEWS if others.any() else ():
                new = others / others.sum() * (1 - share)
                new[symbol] = share
                shifts[f"Pr({names[symbol]}) = {share}"] = self.vary(probabilities=new.tolist())
        lengths = [n * self.length for n in STRETCHES if n * self.length <= _LONGEST_STRETCH]
        return shifts | {f"length {length}": self.vary(length=length) for length in lengths}

    def for_training(self) -> "Simulation":
        return self if self.label_probability == 1 else _SparselyLabelled(**dict(self))

    def model_shape(self) -> dict[str, int]:
        return super().model_shape() | {"n_ctx": self.length * self.stride}

    def default_model(self) -> dict[str, Any]:
        model = {"kind": "transformer", "n_layers": 3, "d_model": 48, "n_heads": 4, "d_mlp": 128}
        recency = {"n_layers": 1, "positions": "alibi", "alibi_slope": 1.0}
        return model | {"act_fn": "gelu"} | (recency if self.scratchpad else {})

    def default_recipe(self) -> dict[str, Any]:
        steps = 1000 if self.scratchpad else max(2000, 125 * self.length)
        return {"steps": steps, "batch_size": 32, "optimizer": "muon", "weight_decay": 0.1}

    def quick_recipe(self) -> dict[str, Any]:
        # A scratchpad is trained on the true states, which overrates a model that must read its own.
        if self.scratchpad:
            return {}
        limit = {"stop_at": 0.995, "steps": max(2500, 160 * self.length), "block_steps": 10}
        return limit | {"warmup": 20, "weight_decay": 0.3, "grow_at": 0.9}

    @property
    def _answers_by_logits(self) -> bool:
        return not self.scratchpad and type(self).answer is Simulation.answer

    def _batch(self, symbols: Sequences, states: Sequences) -> Batch:
        if self.scratchpad:
            tokens = torch.stack([symbols, states + self.automaton.n_symbols], -1).flatten(1)
            return Batch(tokens, torch.stack([states, torch.full_like(states, UNSCORED)], -1).flatten(1))
        targets = states if self.labels == "state" else states.new_tensor(self.classes)[states]
        return Batch(symbols.contiguous(), targets.contiguous())


class _SparselyLabelled(Simulation):
    """What training draws from when it is shown only some of the labels."""

    def draw(self, n: int, generator: torch.Generator) -> Batch:
        batch = super().draw(n, generator)
        chance = torch.rand(batch.targets.shape, generator=generator, device=generator.device)
        return replace(batch, targets=batch.targets.where(chance < self.label_probability, UNSCORED))


_classes = lru_cache(maxsize=64)(class_of_state)


@lru_cache(maxsize=16)
def _algebra(automaton: Automaton) -> tuple[np.ndarray, Semigroup | None]:
    try:
        return abelian_classes(automaton), transition_semigroup(automaton, limit=MAX_NUMBERED_ELEMENTS)
    except TooLarge:
        return abelian_classes(automaton), None


TASK = Simulation
