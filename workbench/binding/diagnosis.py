"""Which roles a model binds its digits to."""

import json
from dataclasses import dataclass, field
from typing import Any

import plotly.graph_objects as go
import torch
from jaxtyping import Bool, Int
from torch import Tensor, nn

from probes import Result, SchemeComparison
from workbench.binding.decomposition import Bottleneck, decompose
from workbench.binding.gate import rebuild_gate
from workbench.binding.rules import try_update_rules
from workbench.binding.surgery import swap_filler
from workbench.errors import InputError
from workbench.models.gru import GRUEncoderDecoder
from workbench.models.stack import as_tokens
from workbench.task import UNSCORED, Task

SUFFICIENT = 0.9
UNDETERMINED = "undetermined"
FORMAT_VERSION = 1


@dataclass(frozen=True, eq=False)
class Diagnosis(Result):
    """`mechanism` is the scheme with the fewest parameters whose substitution accuracy is 90% or more."""

    mechanism: str
    evidence: SchemeComparison
    _bottleneck: Bottleneck = field(repr=False)
    _length: int = field(repr=False)

    def summary(self) -> str:
        if self.mechanism == UNDETERMINED:
            return f"Undetermined: no role scheme reaches a substitution accuracy of {SUFFICIENT:.0%}"
        return f"At {self._bottleneck.site}, {self.evidence[self.mechanism].summary()}"

    def plot(self) -> go.Figure:
        return self.evidence.plot()

    def predict(
        self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None
    ) -> Int[Tensor, "batch pos"]:
        """The outputs to expect, decoded from the tensor product alone. They are -100 on padding."""
        if self.mechanism == UNDETERMINED:
            raise InputError("there is no forecast, since no role scheme accounts for the model")
        tokens = as_tokens(tokens)
        mask = torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask.to(tokens.device)
        if mask[..., self._length :].any():
            raise InputError(f"the roles were fitted on up to {self._length} digits, and cover no more")
        vectors = self.evidence[self.mechanism].encode(tokens, mask)
        padded = [
            nn.functional.pad(x, (0, self._length - x.shape[1])).to(vectors.device) for x in (tokens, mask)
        ]
        classes = self._bottleneck.logits(vectors, *padded).argmax(-1).to(tokens.device)
        return nn.functional.pad(classes, (0, tokens.shape[1] - self._length)).where(mask, UNSCORED)

    def to_json(self) -> dict[str, Any]:
        """What `diagnose --json` prints."""
        return {
            "format_version": FORMAT_VERSION,
            "study": "binding",
            "mechanism": self.mechanism,
            "site": self._bottleneck.site,
            "schemes": json.loads(self.evidence.table.to_json(orient="records")),
        }


def diagnose(model: nn.Module, task: Task) -> Diagnosis:
    """Compare every built-in role scheme, and name the simplest that can stand in for the model's own."""
    evidence = decompose(model, task)
    # Where most sequences have one length, counting from either end nearly works: the better fit wins.
    ranked = evidence.table.sort_values(["n_parameters", "error"])
    mechanism = next(iter(ranked["scheme"][ranked["substitution_accuracy"] >= SUFFICIENT]), UNDETERMINED)
    return Diagnosis(mechanism, evidence, Bottleneck.of(model), task.length)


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


def examine(subject):  # type: ignore  # noqa
    return diagnose(subject.model, subject.task)
