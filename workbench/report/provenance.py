"""The section that tells a reader what a run is, and how to make it again."""

import json
from typing import Any

import pandas as pd

from workbench.findings import Figure, Section, Table
from workbench.training.runs import Run

_LONGEST_VALUE = 60


def provenance_section(run: Run) -> Section:
    record = run.record
    size = sum(weight.numel() for weight in run.model.parameters())
    facts = [f"`{run.name}` has {size:,} parameters."]
    if len(run.metrics):
        steps = int(run.metrics["step"].iloc[-1])
        facts.append(f"It was trained for {steps:,} steps from seed {record.seed}, on {record.hardware}.")
    facts.append(run.caveat or f"Its test accuracy is {record.accuracy:.2%}.")
    groups = {"task": record.task, "model": record.model, "recipe": record.recipe or {}}
    settings = [(group, _listed(values)) for group, values in groups.items() if values]
    items: list[str | Figure | Table] = [" ".join([*facts, record.note])]
    if record.command:
        items.append(f"Made by `{record.command}`.")
    recorded_by = record.command or "workbench.train"
    table = pd.DataFrame(settings, columns=["part", "settings"])
    items.append(Table("settings", table, "Unset ones are left out.", recorded_by))
    if len(run.metrics):
        caption = "Accuracy is on the training batches, at the curriculum's length."
        if "test_accuracy" in run.metrics:
            caption = "Test accuracy is on the inputs that were held out of training."
        items.append(Figure("training-curve", run.plot(), run.metrics, caption, recorded_by))
    return Section("The model and its training", tuple(items))


def _listed(settings: dict[str, Any]) -> str:
    return ", ".join(f"{name} = {_short(value)}" for name, value in settings.items() if value is not None)


def _short(value: Any) -> str:
    # An automaton is stored with its whole table.
    named = value.get("name", value) if isinstance(value, dict) else value
    text = named if isinstance(named, str) else json.dumps(named)
    return text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"
