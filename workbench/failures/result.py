"""`find_failures`, and what it returns."""

import html
import textwrap
from dataclasses import asdict, dataclass, field, replace
from itertools import groupby
from typing import Self

import pandas as pd
import plotly.graph_objects as go
from torch import Tensor, nn

from probes import Result, theme
from probes.result import error_bars
from workbench.errors import InputError
from workbench.failures.editing import why_no_edits
from workbench.failures.examples import examples_of
from workbench.failures.features import Features
from workbench.failures.predictor import Predictor
from workbench.failures.rarity import Rate, failure_rate
from workbench.failures.rules import Rule, find_rules
from workbench.failures.search import NO_SHIFT, search
from workbench.failures.survey import Survey
from workbench.failures.trials import has_flat_targets
from workbench.subject import Subject
from workbench.task import Batch, Task
from workbench.threads import free_threads

_LINE, _LONGEST_SHOWN, _LONG_RUN = 96, 64, 6


@dataclass(frozen=True, eq=False, repr=False)
class Failures(Result):
    """The inputs that a model gets wrong. `table` describes `examples` row by row, with one mistake of each.

    `searched` says, for the task and each shift, how many inputs were `sampled`, how many of those `failed`,
    and how many more failures were found by editing.
    """

    rate: Rate
    rules: tuple[Rule, ...] = field(repr=False)
    examples: Batch = field(repr=False)
    table: pd.DataFrame
    searched: pd.DataFrame
    method: str
    _predictor: Predictor | str = field(repr=False)

    @classmethod
    def of(cls, subject: Subject, survey: Survey) -> Self:
        features, searched = Features.of(subject), search(subject, survey)
        own, rules = searched[0], find_rules(subject, features, searched)
        rows = [(x.name, len(x.sampled), int(x.sampled.fails.sum()), x.found_by_editing) for x in searched]
        if why := None if own.edits else why_no_edits(subject, subject.task):
            method = f"Inputs were only sampled, and not edited or shrunk, because {why}."
            predictor: Predictor | str = why
        else:
            predictor = Predictor.of(subject, [one.sampled for one in searched], features)
            method = "Inputs were sampled, and the nearest misses were edited to make them fail."
            if own.is_exhaustive:
                method = (
                    f"All {len(own.edited):,} allowed inputs of the sampled length and tokens were tried."
                )
        examples, table = examples_of(subject, features, rules, searched)
        if has_flat_targets(subject.task):
            examples = replace(examples, targets=examples.targets[:, 0])
        return cls(
            failure_rate(subject, own.sampled, not why and len(own.failures) > 0),
            rules,
            examples,
            table,
            pd.DataFrame(rows, columns=["shift", "sampled", "failed", "edited"]),
            method,
            predictor,
        )

    def predict(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """The model's answers, wrong ones included, lined up with a batch's targets. The model is not run."""
        return self.predictor(tokens, mask)

    @property
    def predictor(self) -> Predictor:
        """Its `match` says how well `predict` does on inputs that it was not fitted to."""
        if isinstance(self._predictor, str):
            raise InputError(f"there is no forecast of single answers, because {self._predictor}")
        return self._predictor

    def summary(self) -> str:
        shifts = self.searched.iloc[1:]
        told = f"The share of the task's sequences with a wrong answer is {self.rate!r}."
        if shifts["failed"].any():
            shares = shifts["failed"] / shifts["sampled"]
            told += f" Under `{shifts['shift'][shares.idxmax()]}`, {shares.max():.1%} of sequences have one."
        if edited := self.searched["edited"].sum():
            told += (
                f" Editing inputs found {edited:,} {'more ' * bool(self.searched['failed'].any())}that fail."
            )
        return told if len(self.table) else f"No failure was found. {told}"

    @property
    def simplest(self) -> pd.DataFrame:
        """The first example of each cause, in the task's own inputs and in shifted ones."""
        order = {rule.text: number for number, rule in enumerate(self.rules)}
        keys = {"shifted": self.table["shift"] != NO_SHIFT, "cause": self.table["cause"].map(order)}
        return self.table.loc[pd.DataFrame(keys).drop_duplicates().sort_values(list(keys)).index]

    def lines(self, examples: int = 3) -> list[str]:
        return [*map(str, self.rules), *self.told_examples(examples), self.method]

    def told_examples(self, examples: int) -> list[str]:
        return [
            f"On `{textwrap.shorten(with_runs(x.input), _LONGEST_SHOWN, placeholder=' …')}`, the answer at "
            f"position {x.position} is `{x.right}`, and the model says "
            f"`{x.answer}`{'' if x.shift == NO_SHIFT else f' (shift: {x.shift})'}."
            for x in self.simplest[:examples].itertuples()
        ]

    def _numbers(self, **options: object) -> pd.DataFrame:
        rules = pd.DataFrame(map(asdict, self.rules))
        return rules.drop(columns="conditions") if self.rules else self.searched

    def plot(self) -> go.Figure:
        """How often answers are wrong under each rule; with no rule, how often each shift's inputs fail."""
        table, figure = self._numbers(), go.Figure()
        if not self.rules:
            shares = table["failed"] / table["sampled"]
            figure.add_bar(x=table["shift"].map(theme.text), y=shares, marker_color=theme.BLUE)
            figure.update_xaxes(type="category").update_yaxes(tickformat=".0%", range=[0, 1.04])
            title = (
                f"Up to {shares.max():.1%} of sampled sequences fail" if shares.any() else "No sample fails"
            )
            return theme.style(figure, title, "shift", "sequences with a wrong answer")
        names = [f"rule {number}" for number in range(1, len(table) + 1)]
        look = {"error_y": error_bars(table, "rate"), "hovertext": table["text"].map(theme.text)}
        figure.add_bar(x=names, y=table["rate"], name="the rule is met", marker_color=theme.BLUE, **look)
        figure.add_bar(x=names, y=table["otherwise"], name="it is not", marker_color=theme.LIGHT_GREY)
        figure.update_yaxes(tickformat=".0%", range=[0, 1.04])
        title = f"Where a rule is met, up to {table['rate'].max():.0%} of answers are wrong"
        return theme.style(figure, title, "", "wrong answers")

    def __str__(self) -> str:
        indented = textwrap.TextWrapper(_LINE, initial_indent="  ", subsequent_indent="    ")
        return "\n".join([textwrap.fill(self.summary(), _LINE), *map(indented.fill, self.lines())])

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"


def with_runs(text: str) -> str:
    """If the text is long, with each long run of one token written as `0×25`."""
    if len(text) <= _LONGEST_SHOWN:
        return text
    runs = [(name, len(list(run))) for name, run in groupby(text.split())]
    return " ".join(f"{name}×{n}" if n >= _LONG_RUN else " ".join([name] * n) for name, n in runs)


def find_failures(model: nn.Module, task: Task, seed: int = 0, effort: float = 1.0) -> Failures:
    """Search the task and its shifts for inputs that the model gets wrong, and say what they share.

    Inputs are edited only if the task has `label`. `effort` scales the number of inputs that are tried.
    """
    with free_threads():
        subject: Subject[Task] = Subject.of(model, task, seed, effort)
        return Failures.of(subject, Survey.of(subject))
