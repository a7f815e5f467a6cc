"""Any RASP program as a task, with its variables as latents."""

import zlib
from dataclasses import replace
from functools import lru_cache
from typing import Annotated, Any, ClassVar, Self

import torch
from jaxtyping import Bool, Float, Int
from pydantic import (
    Field,
    NonNegativeFloat,
    PositiveInt,
    WrapValidator,
    field_serializer,
    field_validator,
    model_validator,
)
from torch import Tensor, nn
from torch.nn.functional import pad

from workbench.errors import InputError
from workbench.rasp.batched import Batched, BatchValues, ideal_pattern
from workbench.rasp.brackets import draw_brackets
from workbench.rasp.language import SOp
from workbench.rasp.library import BRACKETS, PROGRAMS, library_name
from workbench.rasp.tables import MAX_LENGTH, Tables
from workbench.rasp.values import vocabulary
from workbench.task import UNSCORED, Batch, Task, scored_only

BOS = "BoS"
LETTERS = "abcdefgh"
_OWN = "own program "
_PATTERNS = "patterns.ideal"


class _OwnProgram(str):
    """The name under which a user's program is recorded. It carries the program, which no file can."""

    definition: SOp

    def __eq__(self, other: object) -> bool:
        return getattr(other, "definition", None) is self.definition

    def __hash__(self) -> int:
        return hash(self.definition)


def _program(given: Any, as_text: Any) -> str:
    if isinstance(given, _OwnProgram):
        return given
    if isinstance(given, SOp):
        if PROGRAMS.get(str(given.name)) is given:
            return str(given.name)
        own = _OwnProgram(f"{_OWN}{given.layout.names[given]}")
        own.definition = given
        return own
    if as_text(given).startswith(_OWN):
        raise InputError(f"a run folder cannot hold your {given}: pass its task as load(run, task=...)")
    return library_name(given)


@lru_cache(maxsize=32)
def _evaluator(
    program: SOp, symbols: tuple[Any, ...], spelling: str, max_length: int, causal: bool
) -> Batched:
    """Cached, since training varies the length often. `spelling` keeps the symbols 1 and 1.0 apart."""
    return Batched(Tables(program, symbols, max_length, causal))


class Rasp(Task):
    """Predict a program's output at every position: `Rasp(program="sort")`, or `Rasp(program=my_program)`.

    A sequence is BoS and then up to `length` symbols, padded and masked. Class c stands for `classes[c]`.
    Each variable is a latent, in which code c stands for `values(name)[c]`, and -100 for BoS and padding.
    A sequence on which the program is undefined is not scored.
    """

    kind: ClassVar[str] = "rasp"
    argument: ClassVar[str | None] = "program"

    program: Annotated[str, WrapValidator(_program)]
    """reverse, histogram, double_histogram, sort, most_frequent, dyck1 or dyck2."""
    length: int = Field(default=12, ge=1, le=MAX_LENGTH)
    """Length of the longest sequence, not counting BoS."""
    min_length: PositiveInt = 1
    """Length of the shortest. Lengths are uniform between the two."""
    max_length: int = Field(ge=1, le=MAX_LENGTH, default_factory=lambda given: given.get("length", 1))
    """Longest sequence that the model has positions and classes for; `length` unless given."""
    symbols: str | tuple[str | int | float | bool, ...] = Field(
        default_factory=lambda given: BRACKETS.get(given.get("program", ""), LETTERS)
    )
    """The input tokens, one per character; eight letters, or the Dyck language's brackets, unless given."""
    causal: bool = False
    """Whether the program and the default model see only the positions so far."""
    supervision: NonNegativeFloat = 0.0
    """Weight of a loss that pulls attention towards the program's selectors."""

    @field_validator("symbols", mode="before")
    @classmethod
    def _ordered(cls, given: Any) -> Any:
        return given if isinstance(given, str) else vocabulary(given)

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.length > self.max_length:
            raise ValueError(f"length {self.length} is more than the max_length of {self.max_length}")
        if self.min_length > self.length:
            raise ValueError(f"min_length {self.min_length} is more than the length of {self.length}")
        if len(set(self.vocab)) < len(self.vocab):
            raise ValueError(f"the symbols must be spelled differently from each other and from {BOS}")
        return self

    @field_serializer("program")
    def _recorded(self, program: str) -> str:
        """A user's program goes by a digest of its tables, so that a changed one does not resume its run."""
        if not isinstance(program, _OwnProgram):
            return program
        tables = self.evaluator.tables
        arrays = [array.tolist() for array in (*tables.maps.values(), *tables.selected.values())]
        return (
            f"{program} {zlib.crc32(repr((self.definition, [*tables.values.values()], arrays)).encode()):08x}"
        )

    @property
    def definition(self) -> SOp:
        """The program itself."""
        return self.program.definition if isinstance(self.program, _OwnProgram) else PROGRAMS[self.program]

    @property
    def evaluator(self) -> Batched:
        return _evaluator(
            self.definition, tuple(self.symbols), repr(self.symbols), self.max_length, self.causal
        )

    @property
    def vocab(self) -> tuple[str, ...]:
        return (*map(str, self.evaluator.tables.vocab), BOS)

    @property
    def classes(self) -> tuple[Any, ...]:
        """The output value that each class stands for."""
        return self.evaluator.tables.classes

    @property
    def n_classes(self) -> int:
        return len(self.classes)

    def values(self, variable: str) -> tuple[Any, ...]:
        """The value that each code of a latent stands for."""
        return self.evaluator.tables.values[self.evaluator.layout.variable(variable)]

    def draw(self, n: int, generator: torch.Generator) -> Batch:
        device, bos = generator.device, len(self.vocab) - 1
        if self.vocab[:bos] in map(tuple, BRACKETS.values()):
            symbols = draw_brackets(n, self.length, bos // 2, generator)
        else:
            symbols = torch.randint(bos, (n, self.length), generator=generator, device=device)
        lengths = torch.randint(self.min_length, self.length + 1, (n, 1), generator=generator, device=device)
        mask = torch.arange(self.length + 1, device=device) <= lengths
        # Our own `label` would only add checks, which wait for the device.
        label = self._labelled if type(self).label is Rasp.label else self.label
        return label(pad(symbols, (1, 0), value=bos) * mask, mask)

    def label(self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None) -> Batch:
        bos = len(self.vocab) - 1
        if tokens.shape[1] - 1 > self.max_length:
            raise InputError(
                f"the input has {tokens.shape[1] - 1} tokens; the task's max_length is {self.max_length}"
            )
        stray = (tokens[:, 1:] < 0) | (tokens[:, 1:] >= bos)
        capturing = tokens.is_cuda and torch.cuda.is_current_stream_capturing()
        if not capturing and (stray.any() or (tokens[:, 0] != bos).any()):
            raise InputError(f"a sequence must be {BOS} (token {bos}) and then tokens from 0 to {bos - 1}")
        return self._labelled(tokens, mask)

    def relabel(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None
    ) -> Batch:
        bos = len(self.vocab) - 1
        stray = (tokens[:, 1:] < 0) | (tokens[:, 1:] >= bos)
        sound = pad(tokens[:, 1:].masked_fill(stray, 0), (1, 0), value=bos)
        stray = stray if mask is None else stray & mask[:, 1:].bool()
        return scored_only(self.label(sound, mask), ~stray.any(1) & (tokens[:, 0] == bos))

    def trace(self, batch: Batch) -> BatchValues:
        """Every variable and selector of the program on a batch, without the BoS position."""
        mask = torch.ones_like(batch.tokens, dtype=torch.bool) if batch.mask is None else batch.mask
        return self.evaluator(batch.tokens[:, 1:], mask[:, 1:])

    def _labelled(self, tokens: Tensor, mask: Tensor | None) -> Batch:
        trace = self.trace(Batch(tokens, tokens, mask=mask))
        answers = trace.codes[self.definition]
        undefined = answers < 0 if mask is None else (answers < 0) & mask[:, 1:]
        targets = as_labels(answers.masked_fill(undefined.any(1, keepdim=True), -1))
        patterns = [
            ideal_pattern(head, trace.selected[head.ops[0]])
            for head in self.definition.layout.heads
            if self.supervision
        ]
        return Batch(tokens, targets, {_PATTERNS: torch.stack(patterns, 1)} if patterns else {}, mask)

    def annotate(self, batch: Batch) -> dict[str, Tensor]:
        names = self.evaluator.layout.names
        return {names[op]: as_labels(codes) for op, codes in self.trace(batch).codes.items()}

    def tokenize(self, text: str) -> list[int]:
        bos, typed = len(self.vocab) - 1, super().tokenize(text)
        typed = typed[1:] if typed[:1] == [bos] else typed
        return [bos, *typed] if typed else []

    def name_class(self, number: int) -> str:
        return str(self.classes[number] if number < self.n_classes else number)

    def vary(self, **changes: Any) -> Self:
        varied = super().vary(**changes)
        if (varied.vocab, varied.classes) != (self.vocab, self.classes):
            raise InputError(f"varying {', '.join(changes)} would change the model's tokens or classes")
        return varied

    def shifts(self) -> dict[str, Task]:
        """One length at a time, since a mixture would hide a failure at either end."""
        lengths = {1, (self.length + 1) // 2, self.length, min(2 * self.length, self.max_length)}
        return {f"length {n}": self.vary(length=n, min_length=n) for n in sorted(lengths)}

    def shortest_length(self) -> int:
        return self.min_length

    def model_shape(self) -> dict[str, int]:
        return super().model_shape() | {"n_ctx": self.max_length + 1}

    def default_model(self) -> dict[str, Any]:
        layout = self.definition.layout
        sizes = {"n_layers": layout.n_layers, "n_heads": max(1, layout.n_heads), "d_model": 32, "d_mlp": 64}
        return {"kind": "transformer", "causal": self.causal, **sizes}

    def default_recipe(self) -> dict[str, Any]:
        rates = {"optimizer": "muon", "muon_lr": 0.02, "lr": 0.01, "warmup": 50}
        return {"steps": max(1200, 150 * self.length), "curriculum": "none", **rates}

    def forward(
        self, model: nn.Module, batch: Batch
    ) -> tuple[Float[Tensor, "batch out classes"], Tensor | float]:
        if _PATTERNS not in batch.latents:
            return super().forward(model, batch)
        hooked: Any = model
        layout, patterns = self.definition.layout, {}
        sites = {head: f"blocks.{head.layer}.attn.hook_pattern" for head in layout.heads}
        if set(sites.values()) - set(getattr(model, "hook_dict", ())) or hooked.cfg.n_heads < layout.n_heads:
            if not torch.is_grad_enabled():
                return super().forward(model, batch)
            needs = f"{layout.n_layers} layers and {layout.n_heads} heads"
            raise InputError(f"attention supervision needs a transformer of the program's size: {needs}")

        def keep(pattern: Tensor, hook: Any) -> None:
            patterns[hook.name] = pattern

        with hooked.hooks([(site, keep) for site in set(sites.values())]):
            logits, _ = super().forward(model, batch)
        actual = torch.stack([patterns[site][:, head.number, 1:] for head, site in sites.items()], 1)
        ideal, scored = batch.latents[_PATTERNS], batch.targets[:, 1:] != UNSCORED
        divergence = (ideal * ((ideal + 1e-9).log() - (actual + 1e-9).log())).sum(-1).mean(1)
        return logits, self.supervision * (divergence * scored).sum() / scored.sum().clamp(min=1)

    def answer(self, model: nn.Module, batch: Batch) -> Int[Tensor, "batch out"]:
        latents = {name: latent for name, latent in batch.latents.items() if name != _PATTERNS}
        return super().answer(model, replace(batch, latents=latents))


def as_labels(codes: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos_and_bos"]:
    """A variable's codes, lined up with a batch's tokens."""
    return pad(codes.masked_fill(codes < 0, UNSCORED), (1, 0), value=UNSCORED)


TASK = Rasp
