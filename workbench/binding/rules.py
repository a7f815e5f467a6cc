"""The two update rules of Yedetore and Kim, each tried in place of one step of a GRU's encoder."""

from dataclasses import dataclass

import pandas as pd
import plotly.graph_objects as go
import torch
from jaxtyping import Float
from torch import Tensor, nn

from probes import Result, fit_tensor_product, theme
from workbench.binding.bars import accuracy_bars
from workbench.binding.splits import real, with_interval
from workbench.binding.states import EncoderStates
from workbench.task import Task

BIND_NEXT, SHIFT, NO_UPDATE = "bind the next role", "shift, and bind the first", "no update"
Steps = Float[Tensor, "batch step d_model"]


@dataclass(frozen=True, eq=False)
class UpdateRules(Result):
    """A row of `table` for each rule and step, and of `overall` for each rule. `accuracy` is that of whole
    test sequences with that one step taken by the rule. `error` is the rule's squared miss, over the
    squared length of the true step."""

    overall: pd.DataFrame
    table: pd.DataFrame

    @property
    def bind_next(self) -> float:
        """The accuracy of the rule for copying."""
        return self._accuracy(BIND_NEXT)

    @property
    def shift(self) -> float:
        """The accuracy of the rule for reversal."""
        return self._accuracy(SHIFT)

    def _accuracy(self, rule: str) -> float:
        return float(self.overall.set_index("rule").loc[rule, "accuracy"])

    def summary(self) -> str:
        return (
            f"Binding the next role stands in for a step {self.bind_next:.0%} of the time, "
            f"and shifting the roles {self.shift:.0%}"
        )

    def plot(self) -> go.Figure:
        figure = accuracy_bars(self.table, "step", "rule", {NO_UPDATE: theme.GREY})
        return theme.style(figure, self.summary(), "the digit at which the rule is used", "sequences right")


def try_update_rules(model: nn.Module, task: Task) -> UpdateRules:
    """Predict each state from the true one before it, from the second digit on, and decode from there."""
    seen = EncoderStates(model, task)
    test, states = seen.test, seen.states[seen.held_out]
    before, after, taken = states[:, :-1], states[:, 1:], real(test)[:, 1:]
    predictions = {BIND_NEXT: _bind_next(seen), SHIFT: _shift_and_bind(seen), NO_UPDATE: before}
    rows = []
    for rule, predicted in predictions.items():
        for step, reached in enumerate(taken.T):
            guess, true = predicted[reached, step], after[reached, step]
            right = seen.right_from(test[reached], guess, step + 1)
            error = float((guess - true).square().sum() / (before[reached, step] - true).square().sum())
            rows.append(
                {"rule": rule, "step": step + 2, "n": len(right), **with_interval(right), "error": error}
            )
    table = pd.DataFrame(rows)
    totals = table[["accuracy", "error"]].mul(table["n"], axis=0).groupby(table["rule"], sort=False).sum()
    return UpdateRules((totals / int(taken.sum())).reset_index(), table)


def _bind_next(seen: EncoderStates) -> Steps:
    """h + x ⊗ rᵢ. The bindings are fitted to the steps themselves: the best that this rule can do."""
    digits, taken = seen.batch.tokens[:, 1:], seen.mask[:, 1:]
    places = torch.arange(digits.shape[1]).expand_as(digits)
    fit = fit_tensor_product(
        seen.states.diff(dim=1)[taken],
        digits[taken][:, None],
        places[taken][:, None],
        held_out=seen.held_out[:, None].expand_as(taken)[taken],
    )
    test = seen.held_out
    steps = fit.encode(digits[test].reshape(-1, 1), roles=places[test].reshape(-1, 1))
    return seen.states[test, :-1] + steps.unflatten(0, digits[test].shape)


def _shift_and_bind(seen: EncoderStates) -> Steps:
    """P(h) + x ⊗ r₁, where P unbinds every right-to-left role and binds its filler to the next."""
    (fit,) = seen.fits(["right-to-left"])
    bindings, held = fit.bindings, fit.unbind(seen.states[seen.held_out, :-1])
    shifted = torch.einsum("bsrf,frd->bsd", held[:, :, :-1], bindings[:, 1:])
    return fit.bias + shifted + bindings[seen.batch.tokens[seen.held_out, 1:], 0]
