"""`python -m benchmarks published FOLDER`: import or adapt other people's models, check them, diagnose them.

docs/diagnose.md says where the models come from. Each runs in a process of its own, which gives its memory.
"""

import math
import multiprocessing
import resource
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from contextlib import redirect_stdout
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from torch import Tensor, nn

import workbench as wb
from benchmarks import published_failures
from benchmarks.published_frequencies import FREQUENCIES, recovered_frequencies
from benchmarks.published_tasks import Addition, Pair, Palindromes, Prompted, RunningSum, Sorting
from benchmarks.wiring import Edge, kept_edges

MOST_SECONDS, MOST_BYTES, LARGEST_GAP = 30, 2e9, 1e-3
State = dict[str, Tensor]


@dataclass(frozen=True)
class Published:
    """`expected` is the share of whole sequences that are right, with no shift and then under each.

    `roles` and `edges` are what the authors found, and must be in the diagnosis's circuit.
    """

    task: wb.Task
    expected: tuple[float, ...]
    keywords: dict[str, Any] = field(default_factory=dict)
    roles: dict[str, str] = field(default_factory=dict)
    edges: tuple[Edge, ...] = ()


MODELS = {
    "arena/cumsum_model.pt": Published(
        RunningSum(),
        (1,),
        roles={"L0H0": "uniform mean"},
        edges=(("embed", "L0H0", "v"), ("L0H0", "L0MLP", "")),
    ),
    "arena/sorted_list_model.pt": Published(Sorting(), (0.989, 0)),
    "arena/palindrome_classifier.pt": Published(
        Palindromes(),
        (0.999,),
        roles={"L0H0": "mirror"},
        edges=(("L0H0", "L1H0", "k"), ("L0H0", "L1H0", "v"), ("L1H0", "logits", "")),
    ),
    "arena/sum_model.pt": Published(Addition(), (0.9998,)),
    "huang/majority": Published(Prompted(operation="majority"), (1, 1, 1), roles={"L0H0": "uniform mean"}),
    "huang/copy": Published(
        Prompted(operation="copy"),
        (1, 1, 0.99),
        roles={"L0H0": "previous token", "L1H0": "induction"},
        edges=(("embed", "L0H0", "v"), ("L0H0", "L1H0", "k"), ("L1H0", "logits", "")),
    ),
    "huang/copy-step-1100": Published(Prompted(operation="copy"), (0.26, 0, 0)),
    "huang/interleaved": Published(Prompted(operation="interleaved"), (1, 1, 0.92)),
    "huang/interleaved-brittle": Published(Prompted(operation="interleaved"), (1, 0.74, 0.19)),
    "gross/undertrained.safetensors": Published(Pair(values=64, operation="max"), (1 - 50 / 4096,)),
    "zhong/clock.pt": Published(Pair(values=59, operation="sum"), (1,), {"softmax": True}),
    "zhong/pizza.pt": Published(Pair(values=59, operation="sum"), (1,), {"softmax": False}),
}


class OneLayer(nn.Module):
    """Zhong et al.'s model, in no standard layout. Without `softmax`, every attention weight is 1."""

    def __init__(self, state: State, softmax: bool) -> None:
        super().__init__()
        self.softmax = softmax
        self.weights = nn.ParameterDict({name.rpartition(".")[2]: x for name, x in state.items()})

    def forward(self, tokens: Tensor) -> Tensor:
        w = self.weights
        x = w["W_E"].T[tokens] + w["W_pos"][: tokens.shape[1]]
        q, k, v = (x[:, None] @ w[f"W_{name}"].mT for name in "QKV")
        scores = q @ k.mT / q.shape[-1] ** 0.5
        z = (scores.softmax(-1) if self.softmax else torch.ones_like(scores)) @ v
        x = x + z.transpose(1, 2).flatten(2) @ w["W_O"].T
        x = x + ((x @ w["W_in"].T + w["b_in"]).relu() @ w["W_out"].T + w["b_out"])
        return x @ w["W_U"]


def classic_logits(state: State, tokens: Tensor, causal: bool = True, softmax: bool = True) -> Tensor:
    """A classic state dict's forward pass, written out head by head, with the norms unfolded."""
    state = {name: x.double() for name, x in state.items()}

    def norm(x: Tensor, name: str) -> Tensor:
        if f"{name}.w" not in state:
            return x
        return nn.functional.layer_norm(x, x.shape[-1:], state[f"{name}.w"], state[f"{name}.b"])

    length = tokens.shape[1]
    x = state["embed.W_E"][tokens] + state["pos_embed.W_pos"][:length]
    hidden = torch.full((length, length), -math.inf if causal else 0.0).triu(1)
    for block in dict.fromkeys(name[:9] for name in sorted(state) if name.startswith("blocks.")):
        w = {name.rpartition(".")[2]: x for name, x in state.items() if name.startswith(block)}
        read = norm(x, block + "ln1")
        for head in range(len(w["W_Q"])):
            q, k, v = (read @ w[f"W_{n}"][head] + (w[f"b_{n}"][head] if "b_Q" in w else 0) for n in "QKV")
            scores = q @ k.mT / q.shape[-1] ** 0.5 + hidden
            x = x + (scores.softmax(-1) if softmax else torch.ones_like(scores)) @ v @ w["W_O"][head]
        x = x + w.get("b_O", 0)
        if "W_in" in w:
            x = x + (norm(x, block + "ln2") @ w["W_in"] + w["b_in"]).relu() @ w["W_out"] + w["b_out"]
    return norm(x, "ln_final") @ state["unembed.W_U"] + state.get("unembed.b_U", 0)


def _reference(path: Path, case: Published, tokens: Tensor) -> Tensor:
    if path.is_dir():
        from transformers import GPT2LMHeadModel

        return GPT2LMHeadModel.from_pretrained(path).double().eval()(tokens).logits
    state = load_file(path) if path.suffix == ".safetensors" else torch.load(path, "cpu", weights_only=True)
    if not case.keywords:
        return classic_logits(state, tokens)
    turned = {
        name: x.mT if name.endswith(("_E", "_Q", "_K", "_V", "_O", "W_in", "W_out")) else x
        for name, x in state.items()
    }
    turned["blocks.0.attn.W_O"] = turned["blocks.0.attn.W_O"].unflatten(0, (4, -1))
    return classic_logits(turned, tokens, causal=False, **case.keywords)


def _circuit(diagnosis: wb.Diagnosis, case: Published) -> tuple[str, bool]:
    """The circuit in a few words, and whether it holds all that the authors found."""
    if (circuit := diagnosis.results.get("circuit")) is None:
        return "left out", not case.roles
    roles = {row.node: row.role for row in circuit.nodes.itertuples() if row.kept and row.role}
    words = ", ".join([f"{len(circuit.kept)} of {len(circuit.edges)} edges", *map(" ".join, roles.items())])
    return words, case.roles.items() <= roles.items() and set(case.edges) <= kept_edges(circuit)


def _row(folder: Path, name: str, pages: Path | None) -> tuple[str, bool]:
    path, case = folder / name, MODELS[name]
    with redirect_stdout(sys.stderr):
        if case.keywords:
            model: nn.Module = wb.adapt(OneLayer(torch.load(path, "cpu", weights_only=True), **case.keywords))
        else:
            model = wb.import_model(path, device="cpu")
    started = time.perf_counter()
    diagnosis = wb.diagnose(model, case.task)
    diagnosis.to_json()
    seconds = time.perf_counter() - started
    memory = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    if pages:
        diagnosis.write_html(pages / f"{path.stem}.html", name)

    tokens = case.task.sample(32, device="cpu").tokens
    with torch.no_grad():
        gap = float((model(tokens) - _reference(path, case, tokens)).abs().max())
    measured = [diagnosis.results["accuracy"].whole, *diagnosis.shifts.get("whole", [])][: len(case.expected)]
    # Three standard errors of 500 sequences, and a published figure's rounding.
    agree = all(
        abs(a - b) <= 3 * (b * (1 - b) / 500) ** 0.5 + 0.005
        for a, b in zip(measured, case.expected, strict=True)
    )
    shares = (" / ".join(f"{share:.1%}" for share in values) for values in (measured, case.expected))
    circuit, recovered = _circuit(diagnosis, case)
    if name in FREQUENCIES:
        shape, is_expected = recovered_frequencies(name, model)
        circuit, recovered = f"{circuit}. {shape}", recovered and is_expected
    started = time.perf_counter()
    found = wb.find_failures(model, case.task)
    searching = time.perf_counter() - started
    failures, are_found = published_failures.recovered_failures(name, found, model, case.task)
    costs = f"{seconds:.1f} | {memory / 1e9:.2f} | {failures} | {searching:.1f}"
    is_quick = seconds < MOST_SECONDS and searching < published_failures.MOST_SECONDS
    met = agree and recovered and are_found and gap <= LARGEST_GAP and is_quick and memory < MOST_BYTES
    return f"| `{name}` | {gap:.0e} | {' | '.join(shares)} | {circuit} | {costs} |", met


def run(folder: Path, pages: Path | None) -> int:
    if missing := [name for name in MODELS if not (folder / name).exists()]:
        print(f"error: {folder} has no {missing[0]}; docs/diagnose.md lists the models", file=sys.stderr)
        return 2
    columns = (
        "Largest logit gap | Whole sequences right | Published | Circuit | Seconds | GB | Failures | Seconds"
    )
    print(f"| Model | {columns} |\n{'|---' * 9}|")
    missed = False
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), max_tasks_per_child=1) as pool:
        for name in MODELS:
            line, met = pool.submit(_row, folder, name, pages).result()
            print(line + " missed" * (not met), flush=True)
            missed |= not met
    return int(missed)
