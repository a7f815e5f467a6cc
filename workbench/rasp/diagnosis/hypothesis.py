"""The verdict on whether a model runs a program, and its evidence."""

import json
from dataclasses import dataclass, field
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from jaxtyping import Bool, Int
from plotly.subplots import make_subplots
from torch import Tensor, nn

from probes import theme
from probes.result import Result
from workbench.errors import InputError
from workbench.models.conversion import as_workbench
from workbench.models.transformer import HookedTransformer
from workbench.rasp.diagnosis.decoding import DECODED, decode_variables
from workbench.rasp.diagnosis.heads import MATCH, match_heads
from workbench.rasp.diagnosis.subject import Subject, as_classes, share_right
from workbench.rasp.diagnosis.swaps import FOLLOWED, swap_variables
from workbench.rasp.language import SOp
from workbench.rasp.task import Rasp
from workbench.task import answers

AGREES = 0.95
FEWEST_SEQUENCES = 200


@dataclass(frozen=True, eq=False)
class Hypothesis(Result):
    """The evidence that a model runs a program.

    `accuracy` is on the model's own task, and `agreement` is the share of answers that are the program's.
    `heads`, `decoding` and `swaps` have a row for each selector or variable: its best head or site, the
    score, the controls and whether it `passed`. `all_heads` and `all_sites` hold all that were tried.
    """

    program: str
    accuracy: float
    agreement: float
    heads: pd.DataFrame
    decoding: pd.DataFrame
    swaps: pd.DataFrame
    all_heads: pd.DataFrame = field(repr=False)
    all_sites: pd.DataFrame = field(repr=False)
    task: Rasp = field(repr=False)
    theory: Rasp = field(repr=False)

    @property
    def accepted(self) -> bool:
        """Whether the answers agree, and every selector, probe and swap passes."""
        return self.agreement >= AGREES and all(table.passed.all() for table in self._evidence().values())

    @property
    def mechanism(self) -> str:
        """One of "the program", "part of the program", "not the program" and "undetermined".

        Part means that the answers agree and a head matches a selector that even attention would not.
        A model that neither gives the program's answers nor solves its own task is undetermined.
        """
        if self.accepted:
            return "the program"
        if self.agreement >= AGREES and (self.heads.passed & (self.heads.uniform < MATCH)).any():
            return "part of the program"
        return "not the program" if max(self.agreement, self.accuracy) >= AGREES else "undetermined"

    def predict(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None
    ) -> Tensor:
        """The classes that the model outputs if it runs the program, with -100 on BoS and padding."""
        return as_classes(self.theory.label(tokens, mask).targets[:, 1:], self.theory, self.task)

    def summary(self) -> str:
        heads, decoding, swaps = (
            f"{table.passed.sum()} of {len(table)}" for table in self._evidence().values()
        )
        return (
            f"{self.program} is {'accepted' if self.accepted else 'rejected'}: "
            f"{self.agreement:.1%} of answers agree, "
            f"{heads} selectors have a head, {decoding} variables decode, and {swaps} swaps work"
        )

    def to_json(self) -> dict[str, Any]:
        tables = {
            name: json.loads(table.to_json(orient="records")) for name, table in self._evidence().items()
        }
        verdict = {"mechanism": self.mechanism, "program": self.program, "accepted": self.accepted}
        return {**verdict, "accuracy": self.accuracy, "agreement": self.agreement, **tables}

    def _evidence(self) -> dict[str, pd.DataFrame]:
        return {"heads": self.heads, "decoding": self.decoding, "swaps": self.swaps}

    @property
    def scores(self) -> pd.DataFrame:
        """All three tests in one table: test, name, score, the best control, the bar to clear, and passed."""
        heads, decoding, swaps = self._evidence().values()
        tests = {
            "attention overlap": (heads, "selector", "overlap", ["uniform", "untrained"], MATCH),
            "probe accuracy or R²": (decoding, "variable", "score", ["control"], DECODED),
            "swaps followed": (swaps, "variable", "followed", ["random", "intact"], FOLLOWED),
        }
        rows = [
            (test, row[name], row[score], max(row[control] for control in controls), bar, row["passed"])
            for test, (table, name, score, controls, bar) in tests.items()
            for row in table.to_dict("records")
        ]
        return pd.DataFrame(rows, columns=["test", "name", "score", "control", "bar", "passed"])

    def plot(self) -> go.Figure:
        """Each selector's and variable's score, with its best control and the bar that it must clear."""
        tests = dict(list(self.scores.groupby("test", sort=False)))
        figure = make_subplots(cols=max(1, len(tests)), shared_yaxes=True, horizontal_spacing=0.03)
        for column, (test, rows) in enumerate(tests.items(), 1):
            names, first = rows.name.map(theme.text), {"showlegend": column == 1, "orientation": "h"}
            bars = go.Bar(
                x=rows.score.clip(lower=0), y=names, name="model", marker_color=theme.colour("model"), **first
            )
            marks = {"symbol": "diamond", "size": 10, "color": theme.LIGHT_GREY, "line": {"width": 1}}
            controls = go.Scatter(
                x=rows.control, y=names, name="best control", mode="markers", marker=marks, **first
            )
            figure.add_traces([bars, controls], rows=1, cols=column)
            figure.add_vline(
                rows.bar.iloc[0], line={"dash": "dash", "width": 1, "color": theme.INK}, col=column
            )
            figure.update_xaxes(title_text=test, range=[-0.04, 1.04], col=column)
        order = [theme.text(name) for name in dict.fromkeys([*self.decoding.variable, *self.scores.name])]
        figure.update_yaxes(type="category", categoryorder="array", categoryarray=order, autorange="reversed")
        return theme.style(figure, theme.text(self.summary()), y="variable", height=190 + 34 * len(order))


def check(
    model: nn.Module, task: Rasp, program: SOp | str | None = None, *, n: int = 1000, seed: int = 0
) -> Hypothesis:
    """Test whether a transformer made for `task` runs `program` (by default the task's), on n sequences."""
    if not isinstance(task, Rasp):
        raise InputError(f"the task must be a rasp.Rasp, not a {type(task).__name__}")
    model = as_workbench(model)
    if not isinstance(model, HookedTransformer):
        raise InputError(
            f"a RASP program describes a transformer, and this model is a {type(model).__name__}"
        )
    if (model.cfg.d_vocab, model.cfg.d_vocab_out) != (len(task.vocab), task.n_classes):
        raise InputError(
            f"the model has {model.cfg.d_vocab} tokens and {model.cfg.d_vocab_out} classes, and the task "
            f"{len(task.vocab)} and {task.n_classes}: pass the model's own task"
        )
    if n < FEWEST_SEQUENCES:
        raise InputError(f"the test needs {FEWEST_SEQUENCES} sequences or more, not {n}")
    theory = task if program is None else task.replace(program=program)
    subject = Subject(model, task, theory, n, seed)
    heads, sites = match_heads(subject), decode_variables(subject)
    given = answers(model, task, subject.batch)
    return Hypothesis(
        program=subject.layout.names[theory.definition],
        accuracy=share_right(given, subject.batch.targets),
        agreement=share_right(given, subject.expected(subject.trace.codes)),
        heads=_best(heads, "selector", heads.overlap - 1e-3 * (heads.layer - heads.program_layer).abs()),
        decoding=_best(sites, "variable", sites.score.astype(float).fillna(-1).round(3) + sites.passed),
        swaps=swap_variables(subject),
        all_heads=heads,
        all_sites=sites,
        task=task,
        theory=theory,
    )


def _best(table: pd.DataFrame, name: str, merit: pd.Series) -> pd.DataFrame:
    """Each name's row of the highest merit, or the first of several."""
    rows = merit.astype(float).groupby(table[name], sort=False).idxmax()
    return table.loc[rows].reset_index(drop=True)


def diagnose(model: nn.Module, task: Rasp) -> Hypothesis:
    return check(model, task)


def measure(model: nn.Module, task: Rasp) -> dict[str, Any]:
    """A sweep's columns: each test's mean score, its controls and the share that passed."""
    if not isinstance(model, HookedTransformer):
        return {}
    found = check(model, task)
    heads, decoding, swaps = found.heads, found.decoding, found.swaps
    columns = {
        "overlap": heads.overlap,
        "overlap_uniform": heads.uniform,
        "overlap_untrained": heads.untrained,
        "selectors_matched": heads.passed,
        "decoding": decoding.score,
        "decoding_control": decoding.control,
        "variables_decoded": decoding.passed,
        "swaps_followed": swaps.followed,
        "swaps_random": swaps.random,
        "swaps_passed": swaps.passed,
    }
    return {"mechanism": found.mechanism} | {
        name: float(x.astype(float).mean()) for name, x in columns.items()
    }
