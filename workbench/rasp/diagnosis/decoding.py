"""Where in the residual stream each of the program's variables can be read."""

import pandas as pd
import torch
from torch import Tensor

import probes
from workbench.rasp.compiler.weights import ONE_HOT_VALUES
from workbench.rasp.diagnosis.subject import Subject
from workbench.rasp.language import Attend, SOp
from workbench.rasp.values import is_number

DECODED = 0.95
CONTROLS = ["majority", "shuffled", "token_only", "position_only", "untrained"]
COLUMNS = ["variable", "program_layer", "site", "metric", "score", *CONTROLS, "control", "passed"]


def decode_variables(subject: Subject) -> pd.DataFrame:
    """A row per variable and site."""
    layout, model = subject.layout, subject.model
    touched = {each for op in layout.clauses for each in layout.operands(op)}
    variables = {
        layout.names[op]: op
        for op in layout.variables
        if layout.stage[op] > 0
        and (isinstance(op, Attend) or op in touched or len(subject.values[op]) <= ONE_HOT_VALUES)
        and _varies(subject, op)
    }
    if not variables:
        return pd.DataFrame(columns=COLUMNS)
    sites = [site for site in model.hook_dict if site.endswith(("hook_resid_mid", "hook_resid_post"))]
    trained, blind = (
        {site: x[:, 1:] for site, x in subject.capture(each, sites).items()}
        for each in (model, subject.untrained)
    )
    labels = {name: _labels(subject, op) for name, op in variables.items()}
    tokens = subject.batch.tokens[:, 1:]
    found = probes.probe_all(
        trained, labels, mask=subject.real, tokens=tokens, untrained=blind, seed=subject.seed
    )
    table = found.table.rename(columns={"label": "variable"}).reindex(columns=COLUMNS)
    table["program_layer"] = [layout.stage[variables[name]] - 1 for name in table.variable]
    table["control"] = table[CONTROLS].max(axis=1)
    table["passed"] = decodes(table.score, table.control)
    return table


def decodes(score: pd.Series, control: pd.Series) -> pd.Series:
    """0.95 with half the control's error, or else 0.99: a token or position may leave no error to halve."""
    return (score >= DECODED) & (1 - score <= ((1 - control) / 2).clip(lower=0.01))


def _varies(subject: Subject, op: SOp) -> bool:
    """Whether there is enough besides its commonest value to fit and score a probe on."""
    codes = subject.trace.codes[op]
    return int(((codes != codes[subject.real].mode().values) & subject.real).any(1).sum()) >= 20


def _labels(subject: Subject, op: SOp) -> Tensor:
    """Numbers are regressed on, and anything else is classified."""
    codes, values = subject.trace.codes[op].clamp(min=0), subject.values[op]
    seen = codes[subject.real].unique().tolist()
    if len(seen) <= 2 or not all(is_number(values[code]) for code in seen):
        return codes
    return torch.tensor([float(value) if is_number(value) else 0.0 for value in values])[codes]
