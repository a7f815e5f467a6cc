"""Which roles a model binds its digits to."""

from dataclasses import dataclass, field, replace
from typing import Any

import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from probes import ROLE_SCHEMES, SchemeComparison, theme
from workbench import diagnosis as general
from workbench.binding.bottleneck import Bottleneck
from workbench.binding.decomposition import compare_at
from workbench.binding.gate import rebuild_gate
from workbench.binding.rules import try_update_rules
from workbench.binding.splits import binding_subject, require_splits
from workbench.binding.surgery import swap_filler
from workbench.binding.task import Binding
from workbench.diagnosis import UNDETERMINED
from workbench.diagnosis.gathering import plain
from workbench.diagnosis.printing import Brief
from workbench.diagnosis.wording import listed
from workbench.errors import InputError
from workbench.findings import Figure
from workbench.models.gru import GRUEncoderDecoder
from workbench.models.stack import as_tokens
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task

SUFFICIENT = 0.9
_PLACES = {
    **dict.fromkeys(["left-to-right", "recursive-left-to-right"], "the distance from the start."),
    **dict.fromkeys(["right-to-left", "recursive-right-to-left"], "the distance from the end."),
    **dict.fromkeys(["bidirectional", "summed", "multiplied"], "the distances from both ends."),
    "wickel": "the digit's two neighbours.",
    "bag-of-words": "the same for all: it keeps which digits it read, and not their order.",
}
CAPTION = (
    "Each scheme is fitted on training sequences. Substitution accuracy is the share of unseen ones that the "
    "model gets entirely right with the fitted vector in place of its own."
)


@dataclass(frozen=True, eq=False, repr=False)
class Diagnosis(general.Diagnosis):
    """`mechanism` is the scheme with the fewest parameters whose substitution accuracy is 90% or more."""

    mechanism: str = field()
    evidence: SchemeComparison
    _bottleneck: Bottleneck = field(repr=False)

    @property
    def reason(self) -> str:
        return f"{self.summary()}."

    def summary(self) -> str:
        if self.mechanism == UNDETERMINED:
            return f"Undetermined: no role scheme reaches a substitution accuracy of {SUFFICIENT:.0%}"
        return f"At {self._bottleneck.name}, {self.evidence[self.mechanism].summary()}"

    def plot(self) -> go.Figure:
        return theme.style(self.evidence.plot(), theme.text(self.summary()))

    def predict(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None
    ) -> Int[Tensor, "batch pos"]:
        """The outputs to expect, decoded from the tensor product alone. They are -100 on padding."""
        if self.mechanism == UNDETERMINED:
            raise InputError("there is no forecast, since no role scheme accounts for the model")
        tokens, subject = as_tokens(tokens), self._bottleneck.subject.as_it_was()
        mask = (
            torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask.to(tokens.device, torch.bool)
        )
        if mask.sum(1).max() > subject.width:
            raise InputError(f"the roles were fitted on up to {subject.width} digits, and cover no more")
        # The digits go to the front, as they were in the fit.
        real = torch.arange(subject.width) < mask.sum(1, keepdim=True).cpu()
        digits = torch.zeros(real.shape, dtype=torch.long).masked_scatter(real, tokens[mask].cpu().long())
        vectors, batch = self.evidence[self.mechanism].encode(digits, real), Batch(digits, digits, mask=real)
        classes = replace(self._bottleneck, subject=subject).answers(batch, vectors)[real].to(tokens.device)
        return classes.new_full(tokens.shape, UNSCORED).masked_scatter(mask, classes)

    def _study_brief(self) -> Brief:
        table = self.evidence.table.sort_values("substitution_accuracy", ascending=False)
        kept = [f"{row.scheme} {row.substitution_accuracy:.1%}" for row in table.itertuples()]
        answer = f"{self.mechanism}: the model holds its input as a sum of digit ⊗ place, where a place is "
        evidence = [
            self.reason,
            f"Sequences still right with each scheme's fit as the state: {listed(kept)}.",
        ]
        return Brief(answer + _PLACES[self.mechanism] if self.mechanism in _PLACES else self.reason, evidence)

    def _study_figures(self) -> tuple[Figure, ...]:
        return (Figure("schemes", self.plot(), self.evidence.table, CAPTION),)

    def _study_json(self) -> dict[str, Any]:
        return {"study": "binding", "site": self._bottleneck.name, "schemes": plain(self.evidence.table)}


def examine(subject: Subject[Binding]) -> Diagnosis:
    """Compare every built-in role scheme, and name the simplest that can stand in for the model's own."""
    require_splits(subject.task)
    bottleneck = Bottleneck.of(subject)
    evidence = compare_at(bottleneck, ROLE_SCHEMES)
    # Where most sequences have one length, counting from either end nearly works: the better fit wins.
    ranked = evidence.table.sort_values(["n_parameters", "error"])
    mechanism = next(iter(ranked["scheme"][ranked["substitution_accuracy"] >= SUFFICIENT]), UNDETERMINED)
    return Diagnosis(mechanism, evidence, bottleneck, subject=subject)


def diagnose(model: nn.Module, task: Task) -> Diagnosis:
    return examine(binding_subject(model, task))


def measure(model: nn.Module, task: Task) -> dict[str, Any]:
    """Columns for a sweep: each scheme's substitution accuracy, and a GRU's causal tests."""
    diagnosis = diagnose(model, task)
    columns: dict[str, Any] = {"mechanism": diagnosis.mechanism}
    columns |= {fit.scheme.replace("-", "_"): fit.substitution_accuracy for fit in diagnosis.evidence.fits}
    if isinstance(model, GRUEncoderDecoder):
        rules, gate = try_update_rules(model, task), rebuild_gate(model, task, ["multiplied"]).table.iloc[0]
        columns |= {
            "surgery": swap_filler(model, task).success,
            "bind_next": rules.bind_next,
            "shift": rules.shift,
        }
        columns |= {"gate": float(gate["accuracy"]), "gate_control": float(gate["control"])}
    return columns
