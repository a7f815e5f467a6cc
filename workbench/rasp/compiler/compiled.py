"""`compile`, and the compiled program that it returns."""

import random
from collections.abc import Iterable, Sequence
from typing import Any, cast

import pandas as pd
import torch
from jaxtyping import Bool, Int
from torch import Tensor
from torch.nn.utils.rnn import pad_sequence

from workbench.devices import Device
from workbench.errors import InputError
from workbench.rasp.compiler.weights import Assembly, TooManyWeights
from workbench.rasp.graph import Op
from workbench.rasp.language import SOp
from workbench.rasp.tables import FOLDED_CASES, Tables
from workbench.rasp.task import Rasp
from workbench.rasp.values import as_sequence, identity, numbering

SPOT_CHECKS = 16
ACTIVATIONS_AT_ONCE = 2**22


class Compiled:
    """A program as a transformer. Call it on a sequence, as you would the program.

    `model` reads BoS (token `len(vocab)`) and then token numbers, and its class c stands for `classes[c]`.
    `model.subspaces` says where each variable is in the residual stream.
    """

    def __init__(self, tables: Tables, device: Device) -> None:
        assembly = Assembly(tables)
        self.program, self.causal = cast(SOp, tables.layout.program), tables.causal
        self.vocab, self.max_length, self.classes = tables.vocab, tables.max_length, tables.classes
        self.model = assembly.model(device).eval()
        self._tables, self._numbers = tables, numbering(tables.vocab)
        self._codes = {op: assembly.clean.get(op) or assembly.raw[op] for op in tables.layout.variables}
        self._written_by_heads = {op: code.encoding for op, code in assembly.raw.items()}

    def __call__(self, sequence: Iterable[Any]) -> list[Any]:
        return self.run([sequence])[0]

    def run(self, sequences: Iterable[Iterable[Any]]) -> list[list[Any]]:
        """The model's answers to many sequences, of any lengths."""
        listed = _listed(sequences)
        widest = max(self.model.cfg.d_model, self.model.cfg.d_mlp, len(self.classes))
        rows = max(1, ACTIVATIONS_AT_ONCE // (widest * (self.max_length + 1)))
        answers = []
        for start in range(0, len(listed), rows):
            logits, mask, _ = self._forward(listed[start : start + rows])
            for classes, real in zip(logits.argmax(-1), mask, strict=True):
                answers.append([self.classes[number] for number in classes[real].tolist()])
        return answers

    def variables(self, sequence: Iterable[Any]) -> dict[str, list[Any]]:
        """Every variable, read out of its subspace of the residual stream."""
        names, values = self._tables.layout.names, self._tables.values
        codes = self._forward([sequence])[2]
        return {names[op]: [values[op][code] for code in codes[op][0].tolist()] for op in codes}

    def encode(
        self, sequences: Iterable[Iterable[Any]]
    ) -> tuple[Int[Tensor, "batch pos"], Bool[Tensor, "batch pos"]]:
        """Tokens for `model`, with BoS first, and a mask that is False on padding."""
        rows = [self._tokenize(sequence) for sequence in _listed(sequences)]
        if not rows:
            raise InputError("there are no sequences to encode")
        tokens = self.model.to_tokens(pad_sequence(rows, batch_first=True, padding_value=-1))
        return tokens.clamp(min=0), tokens >= 0

    @property
    def task(self) -> Rasp:
        """The program as a task, with this model's tokens and classes."""
        program: Any = self.program
        return Rasp(program=program, symbols=self.vocab, length=self.max_length, causal=self.causal)

    @property
    def encodings(self) -> pd.DataFrame:
        """A row per variable: the layer that writes it (-1 is the embedding), and its inferred encodings."""
        layout, rows = self._tables.layout, []
        for op, code in self._codes.items():
            span = self.model.subspaces[layout.names[op]]
            sizes = len(self._tables.values[op]), span.stop - span.start
            encodings = self._written_by_heads.get(op, ""), code.encoding
            rows.append((layout.names[op], layout.stage[op] - 1, *encodings, *sizes))
        table = pd.DataFrame(
            rows, columns=["variable", "layer", "head_writes", "encoding", "values", "dimensions"]
        )
        return table.sort_values("layer", kind="stable", ignore_index=True)

    def __repr__(self) -> str:
        cfg, name = self.model.cfg, self._tables.layout.names[self.program]
        return f"Compiled({name!r}, n_layers={cfg.n_layers}, n_heads={cfg.n_heads}, d_model={cfg.d_model})"

    def _tokenize(self, sequence: Iterable[Any]) -> Tensor:
        given = as_sequence(sequence)
        if len(given) > self.max_length:
            raise InputError(
                f"the input is too long: it has {len(given)} tokens, and max_length is {self.max_length}"
            )
        numbers = [len(self.vocab)]
        for token in given:
            try:
                numbers.append(self._numbers[identity(token)])
            except (KeyError, TypeError):
                raise InputError(
                    f"the token {token!r:.40} is not in the vocabulary {self.vocab!r:.80}"
                ) from None
        return torch.tensor(numbers)

    @torch.no_grad()
    def _forward(self, sequences: Sequence[Iterable[Any]]) -> tuple[Tensor, Tensor, dict[Op, Tensor]]:
        tokens, mask = self.encode(sequences)
        resid = self.model(tokens, mask, stop_at_layer=self.model.cfg.n_layers)[:, 1:]
        logits, resid, mask = self.model.unembed(resid).cpu(), resid.cpu().double(), mask[:, 1:].cpu()
        codes = {op: code.read(resid) for op, code in self._codes.items()}
        for op, found in codes.items():
            for row, position in ((found < 0) & mask).nonzero()[:1].tolist():
                typed = [self.vocab[number] for number in tokens[row, 1:].cpu()[mask[row]].tolist()]
                raise InputError(
                    f"{self._tables.layout.describe(op)} is undefined at position {position} of {typed!r:.80}"
                )
        return logits, mask, codes


def compile(
    program: SOp, vocab: Iterable[Any], max_length: int, *, causal: bool = False, device: Device = "auto"
) -> Compiled:
    """A transformer that equals the interpreter on every sequence of up to `max_length` tokens from `vocab`.

    If that cannot be done exactly, `Refused` names the operation and the reason.
    """
    tables = Tables(program, vocab, max_length, causal)
    try:
        compiled = Compiled(tables, device)
    except TooManyWeights:
        # One table for several maps saves a layer, but grows as the product of all their inputs.
        tables = Tables(program, tables.vocab, max_length, causal, FOLDED_CASES // 20)
        compiled = Compiled(tables, device)
    _spot_check(compiled, tables)
    return compiled


def _listed(sequences: Iterable[Iterable[Any]]) -> list[Iterable[Any]]:
    """A string is one sequence, and not one for each letter."""
    return [sequences] if isinstance(sequences, str) else list(sequences)


def _spot_check(compiled: Compiled, tables: Tables) -> None:
    """Tables cannot show that a user's function is random or keeps state, but a few runs usually do."""
    draws, expected = random.Random(0), []
    for _ in range(SPOT_CHECKS):
        sequence = draws.choices(compiled.vocab, k=draws.randint(1, min(compiled.max_length, 12)))
        try:
            expected.append((sequence, compiled.program(sequence, compiled.causal)))
        except InputError:
            continue
    for (sequence, wanted), got in zip(expected, compiled.run(pair[0] for pair in expected), strict=True):
        if list(map(identity, got)) != list(map(identity, wanted)):
            reason = (
                f"its model and the interpreter differ on {sequence!r:.60}; is one of its functions impure?"
            )
            raise tables.refusal(compiled.program, reason)
