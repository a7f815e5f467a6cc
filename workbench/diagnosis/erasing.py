"""Whether the model needs a variable: its accuracy once no linear probe can read it."""

from contextlib import suppress

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

import probes
from workbench.diagnosis.evidence.components import MATTERS, for_the_layers
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch

_MOST_TESTS, _MOST_SITES = 12, 3


def erase_variables(
    subject: Subject, batch: Batch, labels: dict[str, dict[str, Tensor]], present: pd.DataFrame
) -> pd.DataFrame:
    """LEACE at the best few of the probes that are `present`. `labels` are by metric, then by variable."""
    ranked = present.sort_values("score", ascending=False, kind="stable", key=lambda x: x.round(2))
    each = min(_MOST_SITES, _MOST_TESTS // (present["variable"].nunique() or 1) or 1)
    tests = ranked.drop_duplicates(["variable", "site"]).groupby("variable").head(each).sort_index()
    n = min(len(batch), subject.rows(0.15, 2 * subject.width * (len(tests) or 1), least=64, most=1024))
    rows, sites, found = (
        torch.linspace(0, len(batch) - 1, n).round().long(),
        dict(subject.anatomy.streams),
        [],
    )
    for test in tests.itertuples():
        # A rare variable may be constant on the half that the eraser is fitted to.
        with suppress(ValueError):
            inside, own = for_the_layers(subject, batch[rows]), labels[test.metric][test.variable][rows]
            before = (0, 0) * (own.ndim - 2) + (inside.tokens.shape[1] - own.shape[1], 0)
            intact, erased, random = probes.erase(
                subject.anatomy.model, inside, sites[test.site], pad(own, before, value=UNSCORED),
                output=None, n_controls=1, seed=subject.seed,
            ).table.itertuples()  # fmt: skip
            hurts = max(erased.high, erased.score + MATTERS) < min(intact.score, random.low)
            found.append((test.variable, test.site, intact.score, erased.score, random.score, hurts))
    columns = ["variable", "site", "intact", "erased", "random", "hurts"]
    return pd.DataFrame(found, columns=columns).astype({"hurts": bool})
