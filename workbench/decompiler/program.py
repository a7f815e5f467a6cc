"""What `decompile` returns."""

import html
import math
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, Self

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Int
from torch import Tensor, nn

from probes import Result
from probes.hooks.limits import require_tokens
from workbench.decompiler.cases import Cases, Frame, logits_of
from workbench.decompiler.code import DISTANCE, INDICES, Code
from workbench.decompiler.notes import notes_on
from workbench.decompiler.printing import ProgramText, percent
from workbench.decompiler.running import Execution
from workbench.decompiler.saving import save
from workbench.decompiler.verifying import Verification, verified
from workbench.errors import InputError
from workbench.models.stack import as_tokens
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task
from workbench.threads import free_threads

_NOTED_PAIRS = 2**21
MOST_TERMS = 60
"""A longer program is not called short, and is listed only on request."""


@dataclass(frozen=True, eq=False)
class Program(Result):
    """One of several programs. `ladder` has a row for each, measured on inputs that none was fitted to.

    Its columns are terms, numbers, named, agreement (the share of sequences on which all answers are the
    model's), mistakes_matched (the share of the model's wrong answers that the program gives too) and
    mistakes_real (the share of the program's wrong answers that are the model's).
    """

    ladder: pd.DataFrame
    inputs: int
    """How many fresh sequences the agreement was measured on."""
    mistakes: int
    """How many of the model's wrong answers the shares of mistakes were measured on."""
    doubt: str | None
    """Why no short program was found, or None if one was."""
    _row: int = field(repr=False)
    _codes: tuple[Code, ...] = field(repr=False)
    _frame: Frame = field(repr=False)
    _sample: Cases = field(repr=False)

    @property
    def terms(self) -> int:
        """Query-key products, aggregated variables, projections, and inputs to maps and scales."""
        return self._code.terms

    @property
    def numbers(self) -> int:
        """How many numbers a reader would have to look up."""
        return int(self.ladder["numbers"][self._row])

    @property
    def named(self) -> bool:
        """Whether every table has a name, so that the listing is the whole program."""
        return bool(self.ladder["named"][self._row])

    @property
    def agreement(self) -> float:
        return float(self.ladder["agreement"][self._row])

    @property
    def mistakes_matched(self) -> float:
        """NaN if the model made no mistake."""
        return float(self.ladder["mistakes_matched"][self._row])

    @property
    def selects(self) -> int:
        return len(self._code.of_kind("select"))

    def rung(self, row: int) -> Self:
        """The program in a row of `ladder`. Row 0 is the shortest, and row -1 the whole model."""
        if not isinstance(row, int) or not -len(self._codes) <= row < len(self._codes):
            raise InputError(f"the ladder has rows 0 to {len(self._codes) - 1}, not {row!r}")
        return replace(self, _row=row % len(self._codes), doubt=None)

    def summary(self) -> str:
        size = f"{self.terms:,} term{'s' * (self.terms != 1)}"
        tables = "fully named" if self.named else f"with {self.numbers:,} numbers in tables"
        text = (
            f"A program of {size}, {tables}, gives all the model's answers on "
            f"{percent(self.agreement)} of {self.inputs:,} fresh sequences."
        )
        if self.mistakes:
            text += (
                f" Of {self.mistakes:,} wrong answers that a search found, it gives "
                f"{percent(self.mistakes_matched)}."
            )
        return f"No short program found: {self.doubt}. {text}" if self.doubt else text

    def listing(self) -> str:
        """The program in RASP's notation. A comment names the part of the model that each line comes from."""
        selects = self._code.of_kind("select").values()
        sight = [
            "# Selects see no later position." + " Those of prompts see all." * bool(self._frame.prompts)
        ]
        sight *= any(line.causal for line in selects)
        sight += {f"# Selects see keys under {x.window} places away." for x in selects if x.window}
        return "\n".join([*sight, *self._listing.lines()])

    def __str__(self) -> str:
        if self.doubt or self.terms > MOST_TERMS:
            return f"{self.summary()}\n\n{self.shown_ladder().to_string()}"
        return f"{self.summary()}\n\n{self.listing()}"

    def __repr__(self) -> str:
        return f"Program(terms={self.terms}, numbers={self.numbers}, agreement={self.agreement:.4g})"

    def _repr_html_(self) -> str:
        summary, _, rest = str(self).partition("\n\n")
        return f"<p><strong>{html.escape(summary)}</strong></p><pre>{html.escape(rest)}</pre>"

    def shown_ladder(self) -> pd.DataFrame:
        """The ladder as text, without the columns on mistakes if the model made none."""
        shown = self.ladder.assign(named=self.ladder["named"].map({True: "yes", False: "no"}))
        shown = shown if self.mistakes else shown.drop(columns=["mistakes_matched", "mistakes_real"])
        shown = shown.map(
            lambda x: percent(x) if isinstance(x, float) else x if isinstance(x, str) else f"{x:,}"
        )
        return shown.rename(columns=lambda name: name.replace("_", " "))

    def plot(self, what: str = "tables") -> go.Figure:
        """Draw "tables" as heat maps, one of them by its name, such as "T2", or the "ladder"."""
        from workbench.decompiler import figures

        if what == "ladder" or (what == "tables" and not self._listing.tables):
            return figures.ladder(self.ladder, self._row)
        return figures.heat_maps(self._listing, what)

    def _numbers(self, what: str = "tables", **options: Any) -> pd.DataFrame:
        from workbench.decompiler import figures

        is_ladder = what == "ladder" or not self._listing.tables
        return self.ladder if is_ladder else figures.entries(self._listing, what)

    @torch.no_grad()
    def predict(self, tokens: Any, mask: Any = None) -> Int[Tensor, "batch out"]:
        """The program's answers, lined up with the task's targets, and -100 on padding."""
        tokens, mask = (tokens.tokens, tokens.mask) if isinstance(tokens, Batch) else (tokens, mask)
        try:
            given = torch.as_tensor(tokens)
        except (TypeError, ValueError, RuntimeError):
            raise InputError(
                "tokens must be integers of shape [batch, pos]; task.encode reads text"
            ) from None
        tokens = as_tokens(given).cpu()
        real = (
            torch.ones_like(tokens).bool()
            if mask is None
            else torch.atleast_2d(torch.as_tensor(mask)).bool().cpu()
        )
        if real.shape != tokens.shape or not real.any(1).all():
            raise InputError(f"the mask must have shape {list(tokens.shape)}, and keep a token in each row")
        require_tokens(tokens[real], len(self._frame.task.vocab), InputError)
        self._require_length(int(real.sum(1).max()))
        outputs = self._frame.outputs
        asked = real if outputs is None else real.new_ones(len(tokens), outputs)
        answers = torch.where(asked, 0, UNSCORED)
        inputs, columns = self._frame.inputs(Batch(tokens, answers, mask=real))
        found = logits_of(self._code, inputs).argmax(-1).where(inputs.scored, UNSCORED)
        return answers.scatter(1, columns, found).to(given.device)

    def save(self, folder: str | Path) -> None:
        """Write `program.py`, which defines `run(tokens)` and needs only NumPy, and its `tables.npz`."""
        save(self._listing, f"{self.summary()}\n\n{self.listing()}", self._longest, Path(folder).expanduser())

    def verify(self, model: nn.Module, task: Task, seed: int = 0, effort: float = 1.0) -> Verification:
        """Compare the program with a model, on the task or a variant of it, as fully as is feasible."""
        with free_threads(), torch.no_grad():
            subject: Subject[Task] = Subject.of(model, task, seed, effort)
            if (tuple(task.vocab), task.n_classes) != (
                tuple(self._frame.task.vocab),
                self._frame.task.n_classes,
            ):
                raise InputError(
                    "the task's tokens or classes are not the program's: pass its task, or a `vary`"
                )
            self._require_length(subject.width)
            return verified(self._code, replace(self._frame, task=task), subject)

    @property
    def _code(self) -> Code:
        return self._codes[self._row]

    @cached_property
    def _listing(self) -> ProgramText:
        rows = max(2, _NOTED_PAIRS // self._frame.width**2)
        plain, run = (
            ProgramText(self._code, self._frame, {}),
            Execution(self._code, self._sample.inputs[:rows]),
        )
        return replace(plain, notes=notes_on(run, self._frame, plain.names))

    @property
    def _longest(self) -> float:
        is_limited = any({INDICES, DISTANCE} & set(line.reads) for line in self._code.lines.values())
        return self._code.sizes[INDICES] if is_limited else math.inf

    def _require_length(self, length: int) -> None:
        if length > (most := self._longest - self._frame.prefix):
            raise InputError(
                f"the input has {length} tokens, and the program's tables cover {most}; shorten it"
            )
