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

from probes.causal.subspaces import random_subspace
from workbench.diagnosis.editing import answers_with
from workbench.rasp.diagnosis.sites import TransformerSites
from workbench.rasp.diagnosis.tracing import TracedSample, share_right
from workbench.rasp.graph import Attend, Op
from workbench.rasp.values import is_number
from workbench.task import UNSCORED

FOLLOWED = 0.8
FEWEST_OUTPUTS = 10
COMMONEST_VALUES = 256
COLUMNS = ["variable", "site", "followed", "random", "intact", "outputs", "passed"]


def swap_variables(sites: TransformerSites, sample: TracedSample) -> pd.DataFrame:
    """A row for each variable that a head computes, scored on the outputs that its swap should change.

    Half of the sequences fit the code, an eighth choose the site, and the rest give the score.
    """
    batch, layout, n = sample.batch, sample.layout, len(sample.batch)
    fit, choose, score = slice(n // 2), slice(n // 2, 5 * n // 8), slice(5 * n // 8, n)
    sums = sites.attention | sites.inputs
    # Moving one term of a sum moves the sum.
    edited, whole = {name: terms[:1] for name, terms in sums.items()}, sites.read(batch, sums)
    attention, stream = ({name: whole[name] for name in own} for own in (sites.attention, sites.inputs))
    activations = whole | sites.read(batch, {name: edited[name] for name in sums if len(sums[name]) > 1})
    intact, rows = sites.subject.answers(batch[score]), []

    def followed(name: str, shift: Tensor, targets: Tensor, part: slice) -> float:
        moved = activations[name][part] + shift[part].to(activations[name])
        return share_right(answers_with(sites.subject, batch[part], edited[name], moved), targets[part])

    for op in layout.clauses:
        swapped, targets = _counterfactual(sample, op)
        if min(int((targets[part] != UNSCORED).sum()) for part in (choose, score)) < FEWEST_OUTPUTS:
            continue
        stage = layout.stage[op]
        siblings = [each for each in layout.clauses if layout.stage[each] == stage]
        known = [
            each for each in layout.variables if layout.stage[each] <= stage and each is not layout.program
        ]
        shifts = _shifts(sample, siblings, swapped, attention, fit)
        shifts |= _shifts(sample, [*known, op], swapped, stream, fit)
        tried = {name: followed(name, shift, targets, choose) for name, shift in shifts.items()}
        site = max(tried, key=tried.__getitem__)
        shift, width = shifts[site], shifts[site].shape[-1]
        turned = shift @ random_subspace(width, width, sites.subject.seed)
        scores = [followed(site, each, targets, score) for each in (shift, turned)]
        scores.append(share_right(intact, targets[score]))
        outputs = int((targets[score] != UNSCORED).sum())
        rows.append((layout.names[op], site, *scores, outputs, scores[0] >= FOLLOWED))
    return pd.DataFrame(rows, columns=COLUMNS)


def _counterfactual(sample: TracedSample, op: Attend) -> tuple[dict[Op, Tensor], Tensor]:
    """All variables after the swap, and the answers that it changes. A shorter donor is repeated."""
    real = sample.real
    places = torch.arange(real.shape[1]) % real.sum(1, keepdim=True)
    donated = sample.trace.codes[op].gather(1, places).roll(1, 0)
    swapped = sample.program_task.evaluator(sample.batch.tokens[:, 1:], real, {op: donated}).codes
    before, after = sample.expected(sample.trace.codes), sample.expected(swapped)
    # A trained model cannot give an answer that never occurs, such as a default that no input reaches.
    return swapped, after.where((after != before) & torch.isin(after, before), UNSCORED)


def _shifts(
    sample: TracedSample,
    ops: Sequence[Op],
    swapped: Mapping[Op, Tensor],
    sites: Mapping[str, Tensor],
    fit: slice,
) -> dict[str, Float[Tensor, "batch pos d_model"]]:
    if not sites:
        return {}
    codes, real = sample.trace.codes, sample.real
    features = {op: _features(sample.values[op], codes[op][fit][real[fit]]) for op in ops}
    design = pad(
        torch.cat([table[codes[op][fit][real[fit]]] for op, table in features.items()], 1), (0, 1), value=1
    )
    solver = torch.linalg.pinv(design, rtol=1e-10)[:-1]
    shifts = {}
    for site, activations in sites.items():
        weights = (solver @ activations[fit][real[fit]].double()).split(
            [x.shape[1] for x in features.values()]
        )
        shift = torch.zeros_like(activations, dtype=torch.float64)
        for (op, table), weight in zip(features.items(), weights, strict=True):
            vectors, changed = table @ weight, (swapped[op] >= 0) & (swapped[op] != codes[op])
            shift[changed] += vectors[swapped[op][changed]] - vectors[codes[op][changed]]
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
