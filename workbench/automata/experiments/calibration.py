"""Diagnose models of known mechanism, and record what each was called.

python -m workbench.automata.experiments.calibration --out data/automata/calibration.json
"""

import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pandas as pd
from torch import nn
from tqdm.auto import tqdm

from workbench.arguments import Parser, command_line, exit_status
from workbench.automata.algebra.quotients import abelian_classes
from workbench.automata.constructions import construct
from workbench.automata.diagnosis import diagnose
from workbench.automata.experiments.planted import on_quotient, random_automaton, rotated, side_by_side
from workbench.automata.loading import load
from workbench.automata.task import Simulation
from workbench.files import read_versioned, write_json
from workbench.models.kinds import config_for
from workbench.shipped import DATA
from workbench.training.loop import train

FORMAT_VERSION = 1
RECORDED = DATA / "automata" / "calibration.json"
MODULE = "workbench.automata.experiments.calibration"

_SCANS = {
    "parity": 100,
    "C5": 32,
    "C2^3": 16,
    "flipflop": 64,
    "grid5": 32,
    "D8": 32,
    "Q8": 24,
    "S4": 16,
    "A5": 16,
}
_CASCADES = {"parity": 100, "C5": 32, "C2^3": 16, "flipflop": 64, "grid5": 32, "D8": 32, "Q8": 24, "S4": 16}
_CASCADES |= {"A4": 32, "dyck2-2": 16}
# The thresholds were set on the random automata with seeds below 100.
_RANDOM_SEEDS = range(100, 110)
_RECURRENT = (
    {"kind": "gru", "d_model": 32},
    {"steps": 400, "optimizer": "adamw", "lr": 0.01, "weight_decay": 0},
)


@dataclass(frozen=True)
class KnownModel:
    made: str
    truth: str
    model: nn.Module
    task: Simulation


def cases() -> Iterator[KnownModel]:
    """Every construction has its residual stream rotated."""
    plans = [(load(name), "scan", length) for name, length in _SCANS.items()]
    plans += [(load(name), "krohn-rhodes", length) for name, length in _CASCADES.items()]
    plans += [(load("grid9"), "gridworld", 100), (load("grid4"), "gridworld", 16)]
    plans += [(random_automaton(seed), m, 16) for seed in _RANDOM_SEEDS for m in ("scan", "krohn-rhodes")]
    for seed, (automaton, method, length) in enumerate(plans):
        model = rotated(construct(automaton, method, length, "cpu"), seed)
        yield KnownModel(method, "scan" if method == "scan" else "flat", model, Simulation(automaton, length))

    for seed, (a, b) in enumerate([("C2", "C3"), ("C3", "C2"), ("flipflop", "C2"), ("C2", "S3")]):
        halves = construct(load(a), "krohn-rhodes", 16, "cpu"), construct(load(b), "scan", 16, "cpu")
        model = rotated(side_by_side(*halves), seed)
        yield KnownModel("krohn-rhodes beside a scan", "mixed", model, Simulation(f"{a}x{b}", 16))

    quotients = {name: abelian_classes(load(name)) for name in ("S3-all", "D8", "Q8", "A4", "S5")}
    quotients |= {"C6": np.arange(6) % 3, "grid4xC2": np.arange(8) // 2}
    for seed, (name, classes) in enumerate(quotients.items()):
        method = ("krohn-rhodes", "scan")[seed % 2]
        model = rotated(on_quotient(load(name), classes, method, 32), seed)
        yield KnownModel(f"{method} of a quotient", "quotient", model, Simulation(name, 32))

    for name, layers in [("parity", 1), ("C3", 2), ("flipflop", 1), ("grid5", 1), ("D8", 1), ("S3", 2)]:
        task, settings = Simulation(name, 24), _RECURRENT[0] | {"n_layers": layers}
        run = train(task, settings, _RECURRENT[1], device="cpu", progress=False)
        yield KnownModel("trained GRU", "sequential", run.model, task)

    for seed, name in enumerate(["parity", "flipflop", "grid9", "D8", "A5", "dyck"]):
        task, kind = Simulation(name, 32), "gru" if seed % 3 == 2 else "transformer"
        model = config_for(task, {"kind": kind, "device": "cpu"}).build(seed)
        yield KnownModel(f"untrained {kind}", "undetermined", model, task)


def read_calibration(path: Path = RECORDED) -> tuple[pd.DataFrame, str]:
    """A row per model, and the command that recorded them."""
    saved = read_versioned(path, "a calibration", FORMAT_VERSION)
    return pd.DataFrame(saved["models"]), saved["command"]


def main(arguments: list[str]) -> None:
    parser = Parser(prog=f"python -m {MODULE}", description="Diagnose models of known mechanism.")
    parser.add_argument("--out", required=True, type=Path, help="the JSON file to write")
    out, rows = parser.parse_args(arguments).out, []
    if out.exists():
        read_calibration(out)
    out.parent.mkdir(parents=True, exist_ok=True)
    for case in tqdm(cases(), unit="model"):
        found = diagnose(case.model, case.task, effort=0.25)
        rows.append(
            {"automaton": case.task.automaton.name, "length": case.task.length, "made": case.made}
            | {"accuracy": round(found.accuracy, 4), "truth": case.truth, "diagnosis": found.mechanism}
        )
    command = command_line(*arguments).replace("workbench", MODULE, 1)
    write_json(out, {"format_version": FORMAT_VERSION, "command": command, "models": rows})
    table = pd.DataFrame(rows)
    print(pd.crosstab(table["truth"], table["diagnosis"]))


if __name__ == "__main__":
    sys.exit(exit_status(main, sys.argv[1:]))
