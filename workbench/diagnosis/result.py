"""The base of every diagnosis."""

import html
import math
import textwrap
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import pandas as pd
import plotly.graph_objects as go
from torch import Tensor

from probes import Result
from workbench.diagnosis.gathering import Results, plain
from workbench.diagnosis.printing import Brief, bullet, opening
from workbench.diagnosis.scoring import clearly_learned
from workbench.diagnosis.wording import LINE, listed
from workbench.errors import InputError
from workbench.files import write_file
from workbench.findings import Chapter, Figure, Listing, Section
from workbench.subject import Subject
from workbench.task import Task

UNDETERMINED = "undetermined"
FORMAT_VERSION = 1
QUESTION = "What does this model compute, and where does it fail?"
_OPENING = ("shifts", "circuit", "variables")
_OUTCOMES = ("accuracy", "shifts", "failures")
_NO_STUDY = "none of the built-in studies covers this task"


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(Result):
    """What was measured of a model on a task. A study's result extends it with a verdict of its own.

    A study redeclares `mechanism`, `reason` or `accuracy`, and overrides `summary`, `plot`, `predict`, and
    the methods at the end.
    """

    subject: Subject | None = field(default=None, kw_only=True, repr=False)
    refusal: str | None = field(default=None, kw_only=True, repr=False)
    """Why the task's study could not read the model."""

    @cached_property
    def mechanism(self) -> str:
        return UNDETERMINED

    @cached_property
    def reason(self) -> str:
        return self.warning or f"No algorithm is named, because {self.refusal or _NO_STUDY}."

    @cached_property
    def accuracy(self) -> float:
        """The share of scored outputs that are right, on fresh sequences."""
        return float(self.results["accuracy"].accuracy)

    @cached_property
    def results(self) -> Results:
        """The general evidence by name. Each kind is gathered on first use."""
        if self.subject is None:
            raise InputError("this result was made without a model, so it has no further evidence")
        return Results(self.subject, self._forecast_on)

    @property
    def left_out(self) -> dict[str, str]:
        """The evidence that this model or task cannot give, each with the reason."""
        return self.results.left_out()

    @property
    def shifts(self) -> pd.DataFrame:
        """A row per shift: the `measured` accuracy, the `forecast` (or NaN) and its `status`."""
        found = self.results.get("shifts")
        return (
            pd.DataFrame(columns=["shift", "measured", "forecast", "status"])
            if found is None
            else found.table
        )

    @cached_property
    def warning(self) -> str | None:
        """What must be said before anything else: that the model does no better than guessing."""
        if self.subject is None or clearly_learned(self.subject.as_it_was()):
            return None
        return self.results["accuracy"].warning  # type: ignore[no-any-return]

    def summary(self) -> str:
        return self.warning or f"{self.results['accuracy'].summary()} {self.reason}"

    def plot(self) -> go.Figure:
        return self.results["accuracy"].plot()

    def predict(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        """The classes that the model is expected to output, right or wrong. It is not run on them."""
        return self.results["failures"].predict(tokens, mask)  # type: ignore[no-any-return]

    def to_json(self) -> dict[str, Any]:
        """What `diagnose --json` prints."""
        facts = {name: plain(getattr(self, name)) for name in ("mechanism", "reason", "accuracy", "warning")}
        if self.subject is not None:
            facts["results"] = {name: found.to_json() for name, found in self.results.items()}
            facts |= {"shifts": plain(self.shifts), "left_out": self.left_out}
        return {"format_version": FORMAT_VERSION, **facts, **self._study_json()}

    def chapter(self, title: str | None = None) -> Chapter:
        """The content of the page: what was found, then the evidence."""
        subject, found, study = self.results.subject, self.results.values(), self._study_brief()
        sections = [Section(one.title, (one.summary(), *one.items())) for one in found]
        answer = study.answer if study else Diagnosis.summary(self)
        told = [
            answer,
            *(one.summary() for one in found if one.name in _OPENING + ("accuracy",) * bool(study)),
        ]
        if study:
            evidence = (Listing(item) if "\n" in item else item for item in study.evidence)
            sections.insert(0, Section("The algorithm", (*self._study_figures(), *evidence)))
        if self.left_out:
            sections.append(Section("What is left out", tuple(self._absent())))
        size = sum(weight.numel() for weight in subject.model.parameters())
        shown = (name for name, field in type(subject.task).model_fields.items() if field.repr)
        values = {name: getattr(subject.task, name) for name in shown}
        settings = ", ".join(f"{name} = {value!s:.60}" for name, value in values.items() if value is not None)
        facts = (
            f"The model has {size:,} parameters. The task is `{type(subject.task).__name__}`, with "
            f"{settings}. The sequences were drawn with seed {subject.seed} and effort {subject.effort:g}. "
            f"Intervals are 95% ones. Positions count from 0{', except in section 1' * bool(study)}."
        )
        sections.append(Section("The model and the task", (facts,)))
        title = title or f"Diagnosis of a model on {type(subject.task).__name__}"
        return Chapter(
            "diagnosis", title, self.warning or "\n\n".join(told), tuple(sections), question=QUESTION
        )

    def write_html(self, path: str | Path, title: str | None = None) -> None:
        """Write one page that opens offline, with the numbers behind each figure inside it."""
        from workbench.pages import standalone

        path = Path(path)
        if path.is_dir():
            raise InputError(f"{path} is a folder; name a file, such as {path / 'page.html'}")
        path.parent.mkdir(parents=True, exist_ok=True)
        write_file(path, standalone(self.chapter(title)))

    def details(self) -> str:
        """Every kind of evidence in full, as text. Printing the diagnosis shows one screen of it."""
        study = self._study_brief()
        lead = self.warning if study else self.reason
        first = [textwrap.fill(lead, LINE)] if lead else []
        blocks = [
            "\n".join([found.title, textwrap.fill(found.summary(), LINE), *map(bullet, found.lines())])
            for found in self.results.values()
        ]
        absent = ["\n".join(["Left out", *map(bullet, self._absent())])] * bool(self.left_out)
        return "\n\n".join([*first, *(study.blocks() if study else ()), *blocks, *absent])

    def __str__(self) -> str:
        if (study := self._study_brief()) is None:
            return str(self._general_brief())
        if not study.failures and self.subject and (shifts := self.results.get("shifts")):
            study = replace(study, failures=[shifts.summary(), *shifts.worst()])
        return f"{textwrap.fill(self.warning, LINE)}\n\n{study}" if self.warning else str(study)

    def _general_brief(self) -> Brief:
        found = dict(self.results.items())
        evidence = [opening(one.summary()) for name, one in found.items() if name not in _OUTCOMES]
        failures = [opening(found[name].summary()) for name in _OUTCOMES[1:] if name in found]
        if "failures" in found:
            failures += [*map(str, found["failures"].rules[:1]), *found["failures"].told_examples(1)]
        absent = [f"Left out. {told}" for told in self._absent()]
        if len(absent) > 2:
            absent = [f"Left out: {listed(self.left_out)}. The reasons are in the details."]
        return Brief(Diagnosis.summary(self), evidence + absent, failures)

    def _absent(self) -> list[str]:
        return [f"{self.results.title(name)}: {reason}." for name, reason in self.left_out.items()]

    def __repr__(self) -> str:
        return str(self)

    def _repr_html_(self) -> str:
        return f"<pre>{html.escape(str(self))}</pre>"

    def _study_figures(self) -> tuple[Figure, ...]:
        plot = self.plot()
        points = [
            (trace.name, x, y)
            for trace in plot.data
            if trace.y is not None
            for x, y in zip(range(len(trace.y)) if trace.x is None else trace.x, trace.y, strict=False)
        ]
        table = pd.DataFrame(points, columns=["series", "x", "y"])
        return (Figure("verdict", plot, table, "The evidence for the answer above."),)

    def _study_brief(self) -> Brief | None:
        """What a study prints in place of the general evidence."""
        return None

    def _study_json(self) -> dict[str, Any]:
        return {}

    def _forecast_on(self, name: str, task: Task) -> float:
        """The accuracy expected on a shift, without running the model on it."""
        return math.nan
