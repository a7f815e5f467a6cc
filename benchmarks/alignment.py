"""`python -m benchmarks.alignment`: `find_subspace` beside pyvene, on two variables of two-digit addition.

pyvene is no dependency of ours: `pip install pyvene` first. It is timed with hindsight: at the best of three
learning rates, and for just the steps that it needs to reach our accuracy. `find_subspace` always runs its
controls, so pyvene is timed both with the same two controls and without.
"""

import statistics
import sys
import time
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import cross_entropy, pad
from transformers import GPT2Config, GPT2LMHeadModel

import probes

PAIRS, BATCH, RATES, MOST_STEPS, SEEDS, REACH = 1000, 64, (0.01, 0.03, 0.1), 300, range(3), 3
# Each variable's rank, and the input columns that decide it.
VARIABLES = {"carry": (1, [1, 3]), "sum of the tens": (4, [0, 2])}


def sums(n: int) -> Tensor:
    """`a a b b =`, where 10 is the sign."""
    return pad(torch.randint(10, (n, 4)), (0, 1), value=10)


def tens(tokens: Tensor) -> Tensor:
    return (tokens[:, 0] + tokens[:, 2] + (tokens[:, 1] + tokens[:, 3] > 9)) % 10


def trained() -> Any:
    sizes = {"n_layer": 2, "n_embd": 48, "n_head": 4, "n_positions": 5, "initializer_range": 0.1}
    plain = {"embd_pdrop": 0, "resid_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    model = GPT2LMHeadModel(GPT2Config(vocab_size=11, use_cache=False, **sizes, **plain))
    optimiser = torch.optim.AdamW(model.parameters(), 3e-3, betas=(0.9, 0.98))
    schedule = torch.optim.lr_scheduler.LinearLR(optimiser, 1, 0.05, 1200)
    for _ in range(1200):
        tokens = sums(128)
        optimiser.zero_grad()
        cross_entropy(model(tokens).logits[:, -1], tens(tokens)).backward()
        optimiser.step()
        schedule.step()
    return model.eval().requires_grad_(False)


def with_pyvene(
    model: Any,
    source: Tensor,
    base: Tensor,
    targets: Tensor,
    rank: int,
    at: int,
    rate: float,
    steps: int,
    goal: float = 0,
) -> int | None:
    """Train on three quarters and score on the rest. With a `goal`, the first step that reaches it."""
    import pyvene

    torch.manual_seed(0)
    place = {"layer": 0, "component": "block_output", "low_rank_dimension": rank}
    peer = pyvene.IntervenableModel(
        pyvene.IntervenableConfig([place], pyvene.LowRankRotatedSpaceIntervention), model
    )
    optimiser = torch.optim.Adam(peer.get_trainable_parameters(), rate)
    test = torch.arange(3 * PAIRS // 4, PAIRS)
    changes = (targets != tens(base))[test]

    def logits(rows: Tensor) -> Tensor:
        inputs = {"input_ids": base[rows]}, [{"input_ids": source[rows]}]
        return peer(*inputs, {"sources->base": at})[1].logits[:, -1]

    for step in range(1, steps + 1):
        rows = torch.randint(3 * PAIRS // 4, (BATCH,))
        optimiser.zero_grad()
        cross_entropy(logits(rows), targets[rows]).backward()
        optimiser.step()
        if step == steps or (goal and step % 5 == 0):
            with torch.no_grad():
                accuracy = (logits(test).argmax(1) == targets[test])[changes].double().mean()
            if goal and accuracy >= goal:
                return step
    return None


def seconds(work: Callable[[], object]) -> float:
    def once() -> float:
        started = time.process_time()
        work()
        return time.process_time() - started

    return statistics.median(once() for _ in range(5))


def compared(
    model: Any, base: Tensor, source: Tensor, rank: int, columns: list[int]
) -> tuple[str, float] | None:
    """A row of the table and its ratio, if the variable is found after the first layer."""
    targets = tens(base.index_copy(1, torch.tensor(columns), source[:, columns]))
    at_the_end = pad(targets[:, None], (4, 0), value=-100)
    ours = partial(probes.find_subspace, model, base, source, "transformer.h.0", at_the_end, rank=rank)
    accuracy, at = max((ours(at).accuracy, at) for at in (3, 4))
    if not accuracy:
        return None
    # Two sets of held-out pairs differ by about a point.
    needed = {
        rate: with_pyvene(model, source, base, targets, rank, at, rate, MOST_STEPS, accuracy - 0.01)
        or MOST_STEPS
        for rate in RATES
    }
    rate = min(needed, key=needed.__getitem__)
    settings = base, targets, rank, at, rate, needed[rate]

    def with_controls() -> None:
        for one, sources in (
            (model, source),
            (model, source.roll(1, 0)),
            (probes.untrained_copy(model), source),
        ):
            with_pyvene(one, sources, *settings)

    own, whole = seconds(partial(ours, at)), seconds(with_controls)
    bare = seconds(partial(with_pyvene, model, source, *settings))
    cells = f"{accuracy:.1%} | {own:.2f} | {needed[rate]} | {whole / own:.1f}× | {bare / own:.1f}×"
    return cells, whole / own


def main() -> int:
    torch.set_num_threads(1)
    print("| Variable | Seed | Accuracy | Ours, CPU-s | pyvene's steps | Ratio | Ratio to its bare fit |")
    print("|---" * 7 + "|")
    ratios = []
    for seed in SEEDS:
        torch.manual_seed(seed)
        model, base, source = trained(), sums(PAIRS), sums(PAIRS)
        for name, variable in VARIABLES.items():
            row = compared(model, base, source, *variable)
            ratios += [row[1]] if row else []
            print(f"| {name} | {seed} | {row[0] if row else 'not found there | | | |'} |", flush=True)
    return int(not ratios or statistics.median(ratios) < REACH)


if __name__ == "__main__":
    sys.exit(main())
