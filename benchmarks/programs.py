"""`python -m benchmarks programs FOLDER`: decompile every shipped transformer and published model.

Each runs in a process of its own, which gives its memory. The table goes to `data/programs/`.
"""

import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import pandas as pd
import torch
from torch import nn

import workbench as wb
from benchmarks.published import MODELS, OneLayer
from workbench.decompiler.chapter import RECORDED
from workbench.devices import describe_device
from workbench.errors import Unsupported
from workbench.files import write_json

MOST_SECONDS, MOST_BYTES = 120, 4e9
MOST_TERMS = {
    "arena/cumsum_model.pt": 5,
    "arena/palindrome_classifier.pt": 40,
    "huang/majority": 5,
    "huang/copy": 8,
    "huang/interleaved": 50,
    "parity-100": 12,
    "counting-64-brackets": 20,
}
HUANG = {
    "huang/majority": "a program",
    "huang/copy": "a program",
    "huang/copy-step-1100": "none",
    "huang/interleaved": "a program",
    "huang/interleaved-brittle": "none",
}
# Its inputs are few enough to ask for every answer.
EXACTLY = "gross/undertrained.safetensors"


def _opened(folder: Path, name: str) -> tuple[nn.Module, wb.Task]:
    if name not in MODELS:
        run = wb.load(name, device="cpu")
        return run.model, run.task
    case = MODELS[name]
    if case.keywords:
        return wb.adapt(
            OneLayer(torch.load(folder / name, "cpu", weights_only=True), **case.keywords)
        ), case.task
    return wb.import_model(folder / name, device="cpu"), case.task


def _row(folder: Path, name: str, agreement: float) -> dict[str, Any]:
    with redirect_stdout(sys.stderr):
        model, task = _opened(folder, name)
    row = {"model": name, "asked": agreement, "huang": HUANG.get(name), "most_terms": MOST_TERMS.get(name)}
    started = time.process_time()
    try:
        program = wb.decompile(model, task, agreement)
    except Unsupported as refusal:
        return row | {"outcome": "refused", "reason": str(refusal)}
    row["seconds"] = round(time.process_time() - started, 1)
    row["bytes"] = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (
        1 if sys.platform == "darwin" else 1024
    )
    row |= {name: getattr(program, name) for name in ("terms", "numbers", "agreement", "inputs", "mistakes")}
    row |= {
        "outcome": "none short" if program.doubt else "fully named" if program.named else "with tables",
        "unpruned": int(program.ladder["terms"].iloc[-1]),
        "mistakes_matched": program.mistakes_matched,
        "mistakes_real": float(program.ladder["mistakes_real"][program._row]),
    }
    if program.doubt:
        return row | {"reason": program.doubt}
    return row | {
        "listing": program.listing(),
        "verified": program.verify(model, task, effort=0.25).summary(),
    }


def _misses(row: dict[str, Any]) -> bool:
    if row["outcome"] == "refused":
        return bool(row["most_terms"])
    is_long = row["terms"] > (row["most_terms"] or row["terms"])
    return (
        is_long
        or row["agreement"] < row["asked"]
        or row["seconds"] > MOST_SECONDS
        or row["bytes"] > MOST_BYTES
    )


def run(folder: Path, out: Path | None) -> int:
    if missing := [name for name in MODELS if not (folder / name).exists()]:
        print(f"error: {folder} has no {missing[0]}; docs/diagnose.md lists the models", file=sys.stderr)
        return 2
    shipped = wb.zoo().query("model in ['transformer', 'encoder-decoder']")["name"]
    asked = [(name, share) for name in (*MODELS, *shipped) for share in (0.99, 1.0)[: 1 + (name == EXACTLY)]]
    rows = []
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, agreement in asked:
            rows.append(row := pool.submit(_row, folder, name, agreement).result())
            shown = (f"{key} {row[key]}" for key in ("terms", "agreement", "seconds") if key in row)
            print(name, row["outcome"], *shown, *["missed"] * _misses(row), sep=", ", flush=True)
    facts = {
        "command": "python -m benchmarks programs FOLDER",
        "hardware": f"{describe_device(torch.device('cpu'))}, torch limited to {torch.get_num_threads()} thread(s)",
        "rows": [{key: value for key, value in row.items() if not pd.isna(value)} for row in rows],
    }
    (out or RECORDED).parent.mkdir(parents=True, exist_ok=True)
    write_json(out or RECORDED, facts)
    return int(any(map(_misses, rows)))
