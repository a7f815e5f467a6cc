"""`python -m benchmarks programs FOLDER`: decompile every shipped transformer and published model.

Each runs in a process of its own, which gives its memory. The table goes to `data/programs/`.
"""

import json
import multiprocessing
import re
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
    "arena/cumsum": 5,
    "arena/palindrome": 40,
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
EXACTLY = "gross/undertrained"


def _short(name: str) -> str:
    return re.sub(r"(_model|_classifier)?\.\w+$", "", name)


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
    name = _short(name)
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
    row |= _also(name, program, model, task, agreement)
    if program.doubt:
        return row | {"reason": program.doubt}
    return row | {
        "listing": program.listing(),
        "verified": program.verify(model, task, effort=0.25).summary(),
    }


def _also(name: str, program: wb.Program, model: nn.Module, task: wb.Task, asked: float) -> dict[str, Any]:
    """What else is expected of one model's program, and whether it holds."""
    if name in ("arena/cumsum", "huang/majority"):
        return {"also": "fully named", "holds": program.named}
    if name == "huang/copy":
        batch = task.sample(200, seed=1, device="cpu")
        compiled = wb.rasp.compile(wb.rasp.from_program(program), task.vocab, 102, device="cpu")
        given = compiled.run(text.split() for text in task.decode(batch))
        pairs = (
            pair
            for row in zip(given, batch.targets.tolist(), strict=True)
            for pair in zip(*row, strict=False)
        )
        holds = all(answer == str(target) for answer, target in pairs if target >= 0)
        return {"also": "compiled again, it copies 200 fresh sequences exactly", "holds": holds}
    if name == "arena/palindrome":
        ignored = "".join(re.findall(r"hardly depends on the tokens at positions (.*)", program.listing()))
        holds = program.mistakes_matched >= 0.9 and {"17", "19"} <= set(ignored.split(", "))
        return {"also": "matches 90% of mistakes, and ignores positions 17 and 19", "holds": holds}
    if name == "parity-100":
        shifts = [shift for shift in task.shifts().values() if shift.length == task.length]
        checks = [program.verify(model, shift, effort=0.1) for shift in shifts]
        least = min(check.mistakes_matched / check.mistakes for check in checks)
        return {"also": f"matches at least {least:.1%} of mistakes under each shift", "holds": least >= 0.9}
    if name == "counting-64-brackets":
        study: Any = wb.diagnose(model, task)
        bias = study.bias.table.query("is_bias")["token"].tolist()
        shown = re.findall(r"prompt \d attends to '(.)'", program.listing())
        return {
            "also": f"the prompts attend most to the bias tokens {' '.join(bias)}",
            "holds": shown == bias,
        }
    if name == EXACTLY and asked == 1:
        check = program.verify(model, task)
        holds = (check.inputs, check.disagreements, check.mistakes_matched) == (4096, 0, 50)
        return {"also": "all 4,096 inputs, with all 50 mistakes", "holds": holds}
    return {}


def _misses(row: dict[str, Any]) -> bool:
    if row["outcome"] == "refused":
        return bool(row["most_terms"])
    if not row.get("holds", True):
        return True
    is_long = row["terms"] > (row["most_terms"] or row["terms"])
    return (
        is_long
        or row["agreement"] < row["asked"]
        or row["seconds"] > MOST_SECONDS
        or row["bytes"] > MOST_BYTES
    )


def run(folder: Path, out: Path | None, only: list[str] | None) -> int:
    """The file is written after each model. With `only`, its other rows stay."""
    if missing := [name for name in MODELS if not (folder / name).exists()]:
        print(f"error: {folder} has no {missing[0]}; docs/diagnose.md lists the models", file=sys.stderr)
        return 2
    shipped = wb.zoo().query("model in ['transformer', 'encoder-decoder']")["name"]
    names, out, missed = {_short(name): name for name in (*MODELS, *shipped)}, out or RECORDED, False
    if strangers := set(only or ()) - set(names):
        print(f"error: unknown model {strangers.pop()!r}; choose from: {', '.join(names)}", file=sys.stderr)
        return 2
    earlier = json.loads(out.read_bytes())["rows"] if only and out.exists() else []
    rows = {(row["model"], row["asked"]): row for row in earlier}
    facts = {
        "command": "python -m benchmarks programs FOLDER",
        "hardware": describe_device(torch.device("cpu")),
        "threads": torch.get_num_threads(),
    }
    out.parent.mkdir(parents=True, exist_ok=True)
    asked = [(name, share) for name in only or names for share in (0.99, 1.0)[: 1 + (name == EXACTLY)]]
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name, agreement in asked:
            row = pool.submit(_row, folder, names[name], agreement).result()
            shown = (f"{key} {row[key]}" for key in ("terms", "agreement", "seconds") if key in row)
            print(name, row["outcome"], *shown, *["missed"] * _misses(row), sep=", ", flush=True)
            missed |= _misses(row)
            rows[name, agreement] = {key: value for key, value in row.items() if not pd.isna(value)}
            write_json(out, facts | {"rows": list(rows.values())})
    return int(missed)
