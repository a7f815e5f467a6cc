"""The model as a short program, where a brief search can find one."""

from dataclasses import dataclass, fields, replace
from typing import Any, Self

from workbench.decompiler.passes import BUDGET, decompiled
from workbench.decompiler.program import Program
from workbench.decompiler.sampling import least_work
from workbench.decompiler.showing import program_items
from workbench.diagnosis.gathering import Evidence, Items, Results, plain
from workbench.errors import Unsupported
from workbench.subject import Subject

_SHARE, _AGREEMENT, _MOST_PRINTED = 0.04, 0.99, 10


@dataclass(frozen=True, eq=False, repr=False)
class Decompiled(Program, Evidence):
    """`wb.decompile` with a small part of its effort."""

    name, title, order = "program", "The program", 70

    @classmethod
    def missing(cls, subject: Subject) -> str | None:
        try:
            work = least_work(subject)
        except Unsupported as refusal:
            return str(refusal).rpartition(": ")[0]
        if work > _SHARE * subject.effort * BUDGET:
            return "the model is too large for a quick search; call wb.decompile"
        return None

    @classmethod
    def gather(cls, results: Results) -> Self:
        found = decompiled(replace(results.subject, effort=_SHARE * results.subject.effort), _AGREEMENT)
        return cls(*(getattr(found, field.name) for field in fields(found)))

    def summary(self) -> str:
        return super().summary() + " wb.decompile may find a shorter one." * (not self.named)

    def lines(self) -> list[str]:
        return [] if self.doubt or self.terms > _MOST_PRINTED else self.listing().splitlines()

    def to_json(self) -> dict[str, Any]:
        facts = {name: plain(getattr(self, name)) for name in ("terms", "numbers", "named", "agreement")}
        return super().to_json() | facts | {"listing": None if self.doubt else self.listing()}

    def items(self) -> Items:
        return program_items(self, "program")
