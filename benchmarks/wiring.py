"""`python -m benchmarks wiring --out FILE`: find the circuits of models whose wiring is known.

Each model is set by hand, given heads that write and are never read, and rotated. Its true edges come from
its weights before the rotation, with no patching.
"""

from collections.abc import Iterator
from pathlib import Path

import pandas as pd
import torch
from torch import Tensor
from torch.nn.functional import pad

import probes
import workbench as wb
from workbench.automata.experiments.planted import axes_of, rotated
from workbench.files import write_json
from workbench.rasp.library import PROGRAMS

Edge = tuple[str, str, str]
PAIRS, TARGET = 512, 0.95
_CONSTRUCTIONS = {
    "scan": ("parity", "C3", "C5", "flipflop", "grid4", "S3", "D8", "Q8"),
    "krohn-rhodes": ("parity", "C5", "C2^3", "flipflop", "grid3", "S3", "D8", "Q8", "A4"),
    "gridworld": ("grid3", "grid4", "grid5"),
}


def constructed() -> Iterator[tuple[str, str, wb.HookedTransformer, wb.Task]]:
    for length in (6, 10):
        for name, program in PROGRAMS.items():
            task = wb.rasp.Rasp(program=name, length=length)
            yield "RASP", name, wb.rasp.compile(program, task.symbols, length, device="cpu").model, task
    for method, names in _CONSTRUCTIONS.items():
        for name in names:
            simulation = wb.automata.Simulation(name, 16)
            yield method, name, wb.automata.construct(simulation.automaton, method, 16, "cpu"), simulation


def with_unread_heads(model: wb.HookedTransformer, seed: int, room: int = 8) -> wb.HookedTransformer:
    """One more head a layer. It reads the whole stream at random, and writes to dimensions of its own."""
    generator, cfg, weights = torch.Generator().manual_seed(seed), model.cfg, {}
    for name, weight in model.state_dict().items():
        growth = [n for axis in reversed(axes_of(name)) for n in (0, {"m": room, "h": 1}.get(axis, 0))]
        weights[name] = weight = pad(weight.double(), growth)
        if name.endswith(("W_Q", "W_K", "W_V", "W_O")):
            own = weight[-1, :, -room:] if name.endswith("W_O") else weight[-1, :-room]
            own.normal_(std=len(own) ** -0.5, generator=generator)
    sizes = {"d_model": cfg.d_model + room, "n_heads": cfg.n_heads + 1}
    return cfg.replace(**sizes, dtype="float64").build(weights=weights).eval()


@torch.no_grad()
def true_edges(model: wb.HookedTransformer, base: wb.Batch, source: wb.Batch) -> set[Edge]:
    """Go back from the logits, through the weights that are not zero.

    An edge is true if its sender's output differs between base and source in a dimension that its receiver
    reads, by a weight that leads on to the logits.
    """
    sites = ["hook_embed", "blocks.*.attn.hook_result", *["blocks.*.hook_mlp_out"] * bool(model.cfg.d_mlp)]
    ours, theirs = (probes.capture(model, batch, sites, store=False) for batch in (base, source))
    varies = {site: (ours[site] - theirs[site]).abs().amax((0, 1)) > 1e-6 for site in ours}
    readers, edges = {("logits", ""): (model.W_U != 0).any(1)}, set[Edge]()

    def read_from(sender: str, written: Tensor) -> Tensor:
        edges.update((sender, *reader) for reader, reads in readers.items() if (reads & written).any())
        return torch.stack(list(readers.values())).any(0) & written

    for layer, block in reversed(list(enumerate(model.blocks))):
        if model.cfg.d_mlp:
            units = block.mlp.W_out[:, read_from(f"L{layer}MLP", varies[f"blocks.{layer}.hook_mlp_out"])].any(
                1
            )
            readers[f"L{layer}MLP", ""] = block.mlp.W_in[:, units].any(1)
        attention, found = block.attn, dict[tuple[str, str], Tensor]()
        for head, written in enumerate(varies[f"blocks.{layer}.attn.hook_result"]):
            if (
                values := attention.W_O[head][:, read_from(name := f"L{layer}H{head}", written)].any(1)
            ).any():
                found |= {(name, "q"): attention.W_Q[head].any(1), (name, "k"): attention.W_K[head].any(1)}
                found[name, "v"] = attention.W_V[head][:, values].any(1)
        readers |= found
    read_from("embed", varies["hook_embed"])
    return edges


def pairs_of(task: wb.Task, n: int, seed: int) -> tuple[wb.Batch, wb.Batch]:
    """Inputs of the task's full length."""
    pool = task.sample(8 * n * task.length, seed, "cpu")
    pool = pool if pool.mask is None else pool[pool.mask.all(1)]
    return pool[:n], pool[n : 2 * n]


def kept_edges(circuit: probes.Circuit) -> set[Edge]:
    return set(circuit.kept[["sender", "receiver", "input"]].itertuples(index=False, name=None))


def run(out: Path) -> int:
    rows = []
    for seed, (made, name, model, task) in enumerate(constructed()):
        model, (base, source) = with_unread_heads(model, seed), pairs_of(task, PAIRS, seed)
        circuit, truth = (
            probes.find_circuit(rotated(model, seed), base, source),
            true_edges(model, base, source),
        )
        kept, untrained = kept_edges(circuit), probes.find_circuit(model.cfg.build(seed), base, source)
        rows.append(
            {
                "made": made,
                "task": name,
                "length": task.length,
                "edges": len(circuit.edges),
                "true": len(truth),
            }
            | {"kept": len(kept), "right": len(kept & truth), "faithfulness": round(circuit.faithfulness, 4)}
            | {"kept_untrained": len(untrained.kept)}
        )
        print(*rows[-1].values(), "missed:", sorted(truth - kept), "extra:", sorted(kept - truth), flush=True)
    command = f"python -m benchmarks wiring --out {out.as_posix()}"
    out.parent.mkdir(parents=True, exist_ok=True)
    write_json(out, {"format_version": 1, "command": command, "pairs": PAIRS, "models": rows})
    total = pd.DataFrame(rows).sum(numeric_only=True)
    precision, recall = total["right"] / total["kept"], total["right"] / total["true"]
    print(f"{len(rows)} models: precision {precision:.1%}, recall {recall:.1%}")
    return int(min(precision, recall) < TARGET or total["kept_untrained"] > 0)
