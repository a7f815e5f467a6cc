"""`python -m benchmarks [GROUP ...] [--device D] [--threads N]` prints the table of docs/performance.md.

`python -m benchmarks published FOLDER` prints that of docs/diagnose.md, and `python -m benchmarks busy` the
times on a busy machine; `learning` times the default recipes.
`ioi` and `wiring` give the figures of docs/circuits.md, `predictions` and
`forecasts` those of docs/failures.md, and `programs FOLDER` the table of docs/decompiler.md.
"""

import argparse
import sys
import traceback
from collections.abc import Callable, Iterable
from importlib.metadata import version
from pathlib import Path

import torch

from benchmarks import (
    busy,
    circuits,
    decoding,
    forecasts,
    instruments,
    ioi,
    learning,
    programs,
    published,
    recurrent,
    training,
    wiring,
)
from benchmarks.comparison import Comparison, timer
from workbench.devices import describe_device, keep_freed_memory, resolve_device
from workbench.training.graphs import own_stream

GROUPS: dict[str, Callable[[torch.device], Iterable[Comparison]]] = {
    "seeds": training.many_seeds,
    "training": training.comparisons,
    "instruments": instruments.comparisons,
    "circuits": circuits.comparisons,
    "recurrent": recurrent.comparisons,
    "decoding": decoding.comparisons,
}


def matrix_multiply_rate(device: torch.device) -> float:
    """The best of a few timings of a large float32 product, in operations a second."""
    size = 8192 if device.type == "cuda" else 1536
    a, b = torch.randn(2, size, size, device=device)
    time_it = timer(lambda: a @ b, device)
    return 2 * size**3 / min(time_it() for _ in range(5))


def reaches_target(case: Comparison, device: torch.device, rate: float, quick: bool) -> bool:
    """Time a case and print its row. Only a CPU has targets."""
    ours, peer = case.seconds(device, rounds=3 if quick else 7)
    reach = case.reach if device.type == "cpu" and not quick else 0
    target = f"{reach:g}×" if reach else ""
    share = f"{case.flops / ours / rate:.0%}" if case.flops else ""
    times = f"{ours * 1e3:.1f} | {peer * 1e3:.1f} | {peer / ours:.2f}×"
    print(f"| {case.work} | {case.peer_name} | {times} | {target} | {share} |", flush=True)
    return peer / ours >= reach


def main() -> int:
    if sys.argv[1:2] == ["busy"]:
        del sys.argv[1]
        return busy.main()
    if sys.argv[1:] == ["learning"]:
        return learning.run(workers=2)
    if sys.argv[1:] == ["ioi"]:
        return ioi.run()
    if sys.argv[1:2] == ["wiring"]:
        parser = argparse.ArgumentParser(prog="python -m benchmarks wiring")
        parser.add_argument("--out", required=True, type=Path, help="the JSON file to write")
        return wiring.run(parser.parse_args(sys.argv[2:]).out)
    if sys.argv[1:] == ["predictions"]:
        return forecasts.predictions()
    if sys.argv[1:2] == ["forecasts"]:
        parser = argparse.ArgumentParser(prog="python -m benchmarks forecasts")
        parser.add_argument("sweeps", nargs="+", type=Path, help="the folders that the sweeps wrote")
        parser.add_argument("--out", required=True, type=Path, help="the JSON file to write")
        return forecasts.audit(**vars(parser.parse_args(sys.argv[2:])))
    if sys.argv[1:2] == ["published"]:
        parser = argparse.ArgumentParser(prog="python -m benchmarks published")
        parser.add_argument("folder", type=Path, help="holds arena/, huang/, gross/ and zhong/")
        parser.add_argument("--pages", type=Path, metavar="DIR", help="also write each model's page there")
        return published.run(**vars(parser.parse_args(sys.argv[2:])))
    if sys.argv[1:2] == ["programs"]:
        parser = argparse.ArgumentParser(prog="python -m benchmarks programs")
        parser.add_argument("folder", type=Path, help="holds arena/, huang/, gross/ and zhong/")
        parser.add_argument("--out", type=Path, help="the JSON file to write; default: the shipped one")
        parser.add_argument("--only", nargs="+", metavar="MODEL", help="record just these rows again")
        return programs.run(**vars(parser.parse_args(sys.argv[2:])))
    parser = argparse.ArgumentParser(prog="python -m benchmarks")
    parser.add_argument("groups", nargs="*", metavar="GROUP", help=f"any of {', '.join(GROUPS)}")
    parser.add_argument("--device", default="auto")
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--quick", action="store_true", help="three rounds, and no targets")
    given = parser.parse_args()
    if strangers := set(given.groups) - set(GROUPS):
        parser.error(f"unknown group {strangers.pop()!r}")
    device = resolve_device(given.device)
    on_cpu = device.type == "cpu"
    # Set before the thread pool starts, so that every thread of both sides inherits it.
    torch.set_flush_denormal(True)
    keep_freed_memory()
    torch.set_num_threads(given.threads)
    # The peer's GRU would otherwise compute less precisely than ours.
    torch.backends.cudnn.allow_tf32 = False

    rate, missed = matrix_multiply_rate(device), False
    print(
        f"{describe_device(device)}, {given.threads} threads, {rate / 1e9:,.0f} GFLOP/s in float32; ", end=""
    )
    print(f"torch {torch.__version__}, transformer-lens {version('transformer-lens')}\n")
    print("| Work | Peer | Ours, ms | Peer, ms | Ratio | Target | Share of peak |\n" + "|---" * 7 + "|")
    with own_stream(device):
        for group in given.groups or [name for name in GROUPS if name != "seeds" or not on_cpu]:
            try:
                for case in GROUPS[group](device):
                    missed |= not reaches_target(case, device, rate, given.quick)
            except Exception:
                traceback.print_exc()
                missed = True
    return int(missed)


if __name__ == "__main__":
    sys.exit(main())
