"""Whether the model needs a variable: its accuracy once no linear probe can read it."""

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

import probes
from workbench.diagnosis.evidence.components import MATTERS, _for_the_layers
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch

_MOST_TESTS, _MOST_SITES, _PRESENT = 12, 3, 0.25
COLUMNS = ["variable", "site", "intact", "erased", "random", "hurts"]


def erase_variables(
    subject: Subject, batch: Batch, labels: dict[str, dict[str, Tensor]], probed: pd.DataFrame
) -> pd.DataFrame:
    """LEACE at the few sites where each variable reads best. `labels` are by metric, and then by variable."""
    blind = probed["majority"].clip(lower=0)
    # Where a variable is absent, the eraser would remove only the noise of its own fit.
    present = probed[probed["low"] > blind + _PRESENT * (1 - blind)]
    if present.empty:
        return pd.DataFrame(columns=COLUMNS)
    ranked = present.sort_values("score", ascending=False, kind="stable", key=lambda x: x.round(2))
    each = min(_MOST_SITES, max(1, _MOST_TESTS // present["variable"].nunique()))
    tests = ranked.drop_duplicates(["variable", "site"]).groupby("variable").head(each).sort_index()
    n = min(len(batch), subject.rows(0.15, 2 * subject.width * len(tests), least=64, most=1024))
    rows = torch.linspace(0, len(batch) - 1, n).round().long()
    inside, sites, found = _for_the_layers(subject, batch[rows]), dict(subject.anatomy.streams), []
    for test in tests.itertuples():
        own = labels[test.metric][test.variable][rows]
        own = pad(own.movedim(1, -1), (inside.tokens.shape[1] - own.shape[1], 0), value=UNSCORED).movedim(-1, 1)
        try:
            effect = probes.erase(
                subject.anatomy.model, inside, sites[test.site], own, output=None, n_controls=1, seed=subject.seed
            )  # fmt: skip
        except ValueError:
            # A rare variable may be constant on the half that the eraser is fitted to.
            continue
        intact, erased, random = effect.table.itertuples()
        hurts = erased.high < min(intact.score, random.score) - MATTERS / 2
        hurts &= erased.score <= min(intact.score, random.score) - MATTERS
        found.append((test.variable, test.site, intact.score, erased.score, random.score, hurts))
    return pd.DataFrame(found, columns=COLUMNS)
