"""The inputs that the model gets wrong: `find_failures`, with a smaller budget."""

from dataclasses import dataclass, replace
from typing import Any, Self

import pandas as pd

from workbench.diagnosis.gathering import Evidence, Items, Results, plain
from workbench.failures import result
from workbench.findings import Figure, Table

_EFFORT = 0.4


@dataclass(frozen=True, eq=False, repr=False)
class Failures(result.Failures, Evidence):
    name, title, order = "failures", "Where it fails", 25

    @classmethod
    def gather(cls, results: Results) -> Self:
        return cls.of(replace(results.subject, effort=_EFFORT * results.subject.effort), results.survey)

    def lines(self, examples: int = 1) -> list[str]:
        return super().lines(examples)

    def to_json(self) -> dict[str, Any]:
        rate = {
            name: getattr(self.rate, name) for name in ("value", "low", "high", "method", "is_upper_bound")
        }
        rules = plain(self._numbers()) if self.rules else []
        return super().to_json() | {"rate": rate, "rules": rules, "table": plain(self.simplest)}

    def items(self) -> Items:
        if self.table.empty:
            return (self.method,)
        causes = {rule.text: f"rule {number}" for number, rule in enumerate(self.rules, 1)}
        shown = self.simplest
        examples = {
            "input": shown["input"].map(result.with_runs),
            "position": shown["position"],
            "right answer": shown["right"],
            "model's answer": shown["answer"],
            "cause": shown["cause"].replace(causes),
            "found in": shown["shift"],
        }
        caption = (
            "The simplest failure that was found of each cause, with one of its wrong answers. "
            "`0×8` stands for eight `0`s in a row."
        )
        return self.method, *self._rule_items(), Table("failures", pd.DataFrame(examples), caption)

    def _rule_items(self) -> Items:
        if not self.rules:
            return ("No simple condition on the input sets the wrong answers apart.",)
        caption = (
            "Each rule was found on some inputs and scored on others. A good one has a tall blue bar beside "
            "a low grey one."
        )
        rules = (f"Rule {number}. {rule}" for number, rule in enumerate(self.rules, 1))
        return *rules, Figure("failure-rules", self.plot(), self._numbers(), caption)
