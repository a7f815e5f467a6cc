"""Whether giving a variable another sequence's values changes the answers as the program says.

A site's activations are regressed on the program's variables. The swap moves them by what that fit predicts
for the change, and the program, run with the same swap, says what the answers should become.
"""

from collections.abc import Mapping, Sequence

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor
from torch.nn.functional import pad

import probes
from workbench.rasp.diagnosis.subject import Subject, share_right
from workbench.rasp.language import Attend, SOp
from workbench.rasp.values import is_number
from workbench.task import UNSCORED

FOLLOWED = 0.8
FEWEST_OUTPUTS = 10
COMMONEST_VALUES = 256
COLUMNS = ["variable", "site", "followed", "random", "intact", "outputs", "passed"]


def swap_variables(subject: Subject) -> pd.DataFrame:
    """A row for each variable that a head computes, scored on the outputs that its swap should change.

    Half of the sequences fit the code, an eighth choose the site, and the rest give the score.
    """
    model, layout, n = subject.model, subject.layout, len(subject.batch)
    fit, choose, score = slice(n // 2), slice(n // 2, 5 * n // 8), slice(5 * n // 8, n)
    attention = [f"blocks.{layer}.hook_attn_out" for layer in range(model.cfg.n_layers)]
    # After the last MLP only the unembedding is left, and writing the answer there would show nothing.
    stream = [f"blocks.{layer}.hook_resid_post" for layer in range(model.cfg.n_layers - 1)]
    activations, rows = subject.capture(model, attention + stream), []
    for op in layout.clauses:
        swapped, targets = _counterfactual(subject, op)
        if min(int((targets[part] != UNSCORED).sum()) for part in (choose, score)) < FEWEST_OUTPUTS:
            continue
        stage = layout.stage[op]
        siblings = [each for each in layout.clauses if layout.stage[each] == stage]
        known = [
            each for each in layout.variables if layout.stage[each] <= stage and each is not layout.program
        ]
        shifts = _shifts(subject, siblings, swapped, {site: activations[site] for site in attention}, fit)
        shifts |= _shifts(subject, [*known, op], swapped, {site: activations[site] for site in stream}, fit)
        trial = {site: _followed(subject, site, shift, targets, choose) for site, shift in shifts.items()}
        site = max(trial, key=trial.__getitem__)
        batch = subject.batch[score]
        effect = probes.steer(
            model,
            batch.tokens,
            site,
            shifts[site][score],
            targets[score],
            mask=batch.mask,
            n_controls=1,
            seed=subject.seed,
        )
        scores = effect["edited"], effect["random"], effect["intact"]
        outputs = int((targets[score] != UNSCORED).sum())
        rows.append((layout.names[op], site, *scores, outputs, effect["edited"] >= FOLLOWED))
    return pd.DataFrame(rows, columns=COLUMNS)


def _counterfactual(subject: Subject, op: Attend) -> tuple[dict[SOp, Tensor], Tensor]:
    """All variables after the swap, and the answers that it changes. A shorter donor is repeated."""
    real = subject.real
    places = torch.arange(real.shape[1]) % real.sum(1, keepdim=True)
    donated = subject.trace.codes[op].gather(1, places).roll(1, 0)
    swapped = subject.theory.evaluator(subject.batch.tokens[:, 1:], real, {op: donated}).codes
    before, after = subject.expected(subject.trace.codes), subject.expected(swapped)
    # A trained model cannot give an answer that never occurs, such as a default that no input reaches.
    return swapped, after.where((after != before) & torch.isin(after, before), UNSCORED)


def _shifts(
    subject: Subject,
    ops: Sequence[SOp],
    swapped: Mapping[SOp, Tensor],
    sites: Mapping[str, Tensor],
    fit: slice,
) -> dict[str, Float[Tensor, "batch pos d_model"]]:
    if not sites:
        return {}
    codes, real = subject.trace.codes, subject.real
    features = {op: _features(subject.values[op], codes[op][fit][real[fit]]) for op in ops}
    design = pad(
        torch.cat([table[codes[op][fit][real[fit]]] for op, table in features.items()], 1), (0, 1), value=1
    )
    solver = torch.linalg.pinv(design, rtol=1e-10)[:-1]
    shifts = {}
    for site, activations in sites.items():
        weights = (solver @ activations[fit, 1:][real[fit]].double()).split(
            [x.shape[1] for x in features.values()]
        )
        shift = torch.zeros_like(activations, dtype=torch.float64)
        for (op, table), weight in zip(features.items(), weights, strict=True):
            vectors, changed = table @ weight, (swapped[op] >= 0) & (swapped[op] != codes[op])
            shift[:, 1:][changed] += vectors[swapped[op][changed]] - vectors[codes[op][changed]]
        shifts[site] = shift
    return shifts


def _features(values: Sequence[object], seen: Tensor) -> Float[Tensor, "value feature"]:
    """A flag for each common value, and the value itself, which carries the fit over to rare numbers."""
    counts = seen.bincount(minlength=len(values))
    common = counts.argsort(descending=True, stable=True)[: min(COMMONEST_VALUES, int((counts > 0).sum()))]
    numbers = torch.tensor([float(v) if is_number(v) else 0.0 for v in values], dtype=torch.float64)  # type: ignore[arg-type]
    # Where both would do, the solution of least norm leans on the larger feature.
    numbers *= 1000 / numbers.abs().max().clamp(min=1e-300)
    return torch.cat([torch.arange(len(values))[:, None] == common, numbers[:, None]], 1)


@torch.no_grad()
def _followed(subject: Subject, site: str, shift: Tensor, targets: Tensor, rows: slice) -> float:
    with probes.edit(subject.model, site, lambda x: x + shift[rows].to(x)):
        return share_right(subject.task.answer(subject.model, subject.batch[rows]).cpu(), targets[rows])
