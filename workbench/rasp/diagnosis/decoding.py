"""Where in the residual stream each of the program's variables can be read."""

import pandas as pd
import torch
from torch import Tensor

import probes
from workbench.rasp.compiler.weights import ONE_HOT_VALUES
from workbench.rasp.diagnosis.sites import TransformerSites
from workbench.rasp.diagnosis.tracing import TracedSample
from workbench.rasp.graph import Attend, Op
from workbench.rasp.values import is_number

DECODED = 0.95
CONTROLS = ["majority", "shuffled", "token_only", "position_only", "untrained"]
COLUMNS = ["variable", "program_layer", "site", "metric", "score", *CONTROLS, "control", "passed"]


def decode_variables(sites: TransformerSites, sample: TracedSample) -> pd.DataFrame:
    """A row per variable and site."""
    layout, batch = sample.layout, sample.batch
    touched = {each for op in layout.clauses for each in layout.operands(op)}
    variables = {
        layout.names[op]: op
        for op in layout.variables
        if layout.stage[op] > 0
        and (isinstance(op, Attend) or op in touched or len(sample.values[op]) <= ONE_HOT_VALUES)
        and _varies(sample, op)
    }
    if not variables:
        return pd.DataFrame(columns=COLUMNS)
    trained, blind = (sites.read(batch, sites.streams, untrained) for untrained in (False, True))
    labels = {name: _labels(sample, op) for name, op in variables.items()}
    found = probes.probe_all(
        trained,
        labels,
        mask=sample.real,
        tokens=batch.tokens[:, 1:],
        untrained=blind,
        seed=sites.subject.seed,
    )
    table = found.table.rename(columns={"label": "variable"}).reindex(columns=COLUMNS)
    table["program_layer"] = [layout.stage[variables[name]] - 1 for name in table.variable]
    table["control"] = table[CONTROLS].max(axis=1)
    table["passed"] = decodes(table.score, table.control)
    return table


def decodes(score: pd.Series, control: pd.Series) -> pd.Series:
    """0.95 with half the control's error, or else 0.99: a token or position may leave no error to halve."""
    return (score >= DECODED) & (1 - score <= ((1 - control) / 2).clip(lower=0.01))


def _varies(sample: TracedSample, op: Op) -> bool:
    """Whether there is enough besides its commonest value to fit and score a probe on."""
    codes = sample.trace.codes[op]
    return int(((codes != codes[sample.real].mode().values) & sample.real).any(1).sum()) >= 20


def _labels(sample: TracedSample, op: Op) -> Tensor:
    """Numbers are regressed on, and anything else is classified."""
    codes, values = sample.trace.codes[op].clamp(min=0), sample.values[op]
    seen = codes[sample.real].unique().tolist()
    if len(seen) <= 2 or not all(is_number(values[code]) for code in seen):
        return codes
    return torch.tensor([float(value) if is_number(value) else 0.0 for value in values])[codes]
