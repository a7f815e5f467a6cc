"""Time to a trained model: the default recipe, beside the first release's and plain AdamW."""

import time
from collections.abc import Iterator
from typing import Any

import pandas as pd
import torch
import torch.nn.functional as F
from joblib import Parallel, delayed

import workbench as wb
from workbench.devices import keep_freed_memory
from workbench.models.conversion import to_upstream
from workbench.models.kinds import config_for
from workbench.training.loop import train

SEEDS = (0, 1, 2)
AUTOMATA = ("parity", "C3", "flipflop", "grid9", "dyck", "D8")
ROWS = {
    "Counting, length 512": ([("counting", 512)], 0.95, 2, 120),
    "Six automata, length 32": ([(name, 32) for name in AUTOMATA], 0.99, 3, 30),
    "Counting, length 64": ([("counting", 64)], 0.99, 2, 30),
}
"""The tasks, the accuracy, the ratio to reach, and the peer's seconds for each task."""
_SHARED = {
    "stop_at": None, "optimizer": "muon", "lr": 3e-3, "muon_lr": 0.01, "beta2": 0.98, "clip": 1.0,
    "warmup": 100, "curriculum": "adaptive", "full_length_share": 0.4, "block_steps": 25,
}  # fmt: skip


def released(task: wb.Task) -> tuple[dict[str, Any], dict[str, Any]]:
    """The model and recipe that were the defaults at fd8a854."""
    if task.kind == "counting":
        model = {"n_layers": 1, "d_model": 32, "n_heads": 1, "d_mlp": 64, "decoder_d_mlp": 64}
        return model | {"kind": "encoder-decoder", "positions": "none", "act_fn": "relu"}, _SHARED | {
            "steps": max(3000, 48 * task.length), "batch_size": 64, "weight_decay": 0, "start_length": 16,
            "growth": 1 / 16, "grow_at": 0.9, "full_rate_length": 48, "readout": "cumulative",
        }  # fmt: skip
    model = {"n_layers": 3, "d_model": 48, "n_heads": 4, "d_mlp": 128}
    return model | {"kind": "transformer", "positions": "learned", "act_fn": "gelu"}, _SHARED | {
        "steps": max(2000, 125 * task.length), "batch_size": 32, "weight_decay": 0.1, "start_length": 4,
        "growth": 0.125, "grow_at": 0.95, "full_rate_length": None, "readout": "plain",
    }  # fmt: skip


def plain_adamw(task: wb.Task, target: float, seconds: float) -> torch.nn.Module:
    """What a researcher would write: one rate, full length, until the batches are right or time is up."""
    model = to_upstream(config_for(task, {"device": "cpu"}).build(seed=0)).train()
    optimizer = torch.optim.AdamW([w for w in model.parameters() if w.requires_grad], 1e-3, fused=True)
    generator, started, recent = torch.Generator().manual_seed(0), time.process_time(), 0.0
    while recent < (1 + target) / 2 and time.process_time() - started < seconds:
        batch = task.draw(32, generator)
        logits, scored = model(batch.tokens), batch.targets >= 0
        optimizer.zero_grad()
        F.cross_entropy(logits[scored], batch.targets[scored]).backward()
        optimizer.step()
        recent += 0.1 * (float((logits.argmax(-1) == batch.targets)[scored].float().mean()) - recent)
    return model


def timed(row: str, side: str, name: str, length: int, seed: int) -> dict[str, Any]:
    torch.set_num_threads(1)
    torch.set_flush_denormal(True)
    keep_freed_memory()
    task = wb.counting.Counting(length=length) if name == "counting" else wb.automata.Simulation(name, length)
    settings, started = released(task) if side == "released" else (None, None), time.process_time()
    if side == "peer":
        # TransformerLens has no encoder-decoder, so it answers at each closing bracket.
        task = task.replace(answers_at="brackets") if name == "counting" else task
        model = plain_adamw(task, ROWS[row][1], ROWS[row][3])
    else:
        model = train(task, *settings, seed=seed, device="cpu", progress=False).model
    seconds = time.process_time() - started
    score = wb.accuracy(model, task, 2000, seed=1234)
    return {"row": row, "side": side, "task": name, "seed": seed, "seconds": seconds, "accuracy": score}


def _jobs() -> Iterator[tuple[str, str, str, int, int]]:
    for row, (tasks, *_) in ROWS.items():
        for name, length in tasks:
            yield from ((row, side, name, length, seed) for seed in SEEDS for side in ("released", "ours"))
            yield row, "peer", name, length, 0


def run(workers: int) -> int:
    """Each run has one thread. The exit status is 1 if a ratio or one of our runs is under its target."""
    results = []
    for result in Parallel(workers, return_as="generator_unordered", batch_size=1)(
        delayed(timed)(*job) for job in _jobs()
    ):
        print(
            "{row}: {side} {task} seed {seed}, {seconds:.1f} s, {accuracy:.2%}".format(**result), flush=True
        )
        results.append(result)
    return table(results)


def table(results: list[dict[str, Any]]) -> int:
    print(
        "\n| Task | Accuracy | Default | First release | Ratio | Target | Plain AdamW |\n" + "|---" * 7 + "|"
    )
    missed = False
    for row, runs in pd.DataFrame(results).groupby("row", sort=False):
        _, target, reach, _ = ROWS[row]
        ours, old, peer = (runs[runs.side == side] for side in ("ours", "released", "peer"))
        ratio = old.seconds.mean() / ours.seconds.mean()
        cells = [
            f"{side.seconds.mean():.0f} s, {(side.accuracy >= target).sum()} of {len(side)}"
            for side in (ours, old, peer)
        ]
        cells[2:] = [f"{ratio:.1f}×", f"{reach}×", f"{cells[2]}, lowest {peer.accuracy.min():.0%}"]
        print(f"| {row} | {target:.0%} | {' | '.join(cells)} |")
        missed |= ratio < reach or ours.accuracy.min() < target
    return int(missed)
