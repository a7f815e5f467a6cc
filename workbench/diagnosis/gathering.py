"""What a kind of evidence is, and the mapping that gathers each on first use."""

import dataclasses
import json
import math
import pkgutil
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property
from importlib import import_module
from typing import Any, ClassVar, Self

import pandas as pd

from probes import Result
from workbench.diagnosis import evidence
from workbench.errors import is_refusal
from workbench.failures.survey import Survey
from workbench.findings import Figure, Listing, Table
from workbench.subject import Subject
from workbench.task import Task
from workbench.threads import free_threads

Items = tuple[str | Figure | Listing | Table, ...]


class Evidence(Result):
    """Subclass this as a frozen dataclass. It then appears in every diagnosis's text, JSON and page."""

    name: ClassVar[str]
    """Its key in `results`."""
    title: ClassVar[str]
    order: ClassVar[int]
    """Its place among the kinds."""

    @classmethod
    def missing(cls, subject: Subject) -> str | None:
        """Why this model or task cannot give it, if that is quick to see."""
        return None

    @classmethod
    @abstractmethod
    def gather(cls, results: "Results") -> Self:
        """Measure it on `results.subject`, or raise `Unsupported` with the reason."""

    @abstractmethod
    def items(self) -> Items:
        """Its section of the page, after its summary."""

    def lines(self) -> list[str]:
        """What is printed under its summary."""
        return []

    def to_json(self) -> dict[str, Any]:
        fields = dataclasses.fields(self)  # type: ignore[arg-type]
        return {"summary": self.summary()} | {f.name: plain(getattr(self, f.name)) for f in fields if f.repr}


def plain(value: Any) -> Any:
    """A table as a list of rows, and NaN as None."""
    if isinstance(value, pd.DataFrame):
        return json.loads(value.to_json(orient="records"))
    return None if isinstance(value, float) and not math.isfinite(value) else value


@cache
def _kinds() -> dict[str, type[Evidence]]:
    for module in pkgutil.iter_modules(evidence.__path__):
        import_module(f"{evidence.__name__}.{module.name}")
    return {kind.name: kind for kind in sorted(Evidence.__subclasses__(), key=lambda kind: kind.order)}


class Results(Mapping[str, Any]):
    """The evidence by name, each kind gathered on first use. `forecast` is a study's, for a named shift."""

    def __init__(self, subject: Subject, forecast: Callable[[str, Task], float]) -> None:
        self.subject, self.forecast = subject, forecast
        self._gathered: dict[str, Evidence] = {}
        self._reasons: dict[str, str | None] = {}

    @cached_property
    def survey(self) -> Survey:
        """The model's answers on the task's shifts, which several kinds of evidence share."""
        with free_threads():
            return Survey.of(self.subject.as_it_was())

    def _reason(self, name: str) -> str | None:
        if name not in self._reasons:
            self._reasons[name] = _kinds()[name].missing(self.subject)
        return self._reasons[name]

    def __getitem__(self, name: str) -> Any:
        if name not in _kinds():
            raise KeyError(f"there is no evidence called {name!r}; choose from: {', '.join(self)}")
        if name not in self._gathered and self._reason(name) is None:
            self.subject = self.subject.as_it_was()
            try:
                with free_threads():
                    self._gathered[name] = _kinds()[name].gather(self)
            except ValueError as refusal:
                if not is_refusal(refusal):
                    raise
                self._reasons[name] = str(refusal)
        if name not in self._gathered:
            raise KeyError(f"{name!r} is left out: {self._reasons[name]}")
        return self._gathered[name]

    def __contains__(self, name: object) -> bool:
        return name in _kinds() and self._reason(str(name)) is None

    def __iter__(self) -> Iterator[str]:
        return (name for name in _kinds() if name in self)

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return f"Results({', '.join(self)})"

    def items(self) -> Any:
        """Gathers every kind, and passes over any that turns out to be beyond the model."""
        return {name: found for name in _kinds() if (found := self.get(name)) is not None}.items()

    def values(self) -> Any:
        return dict(self.items()).values()

    def left_out(self) -> dict[str, str]:
        self.items()
        return {name: reason for name in _kinds() if (reason := self._reasons[name])}

    @staticmethod
    def title(name: str) -> str:
        return _kinds()[name].title
