"""Memory and time of capturing and probing more activations than the budget: `python -m benchmarks.store`."""

import argparse
import json
import sys
import tempfile
import time

import pandas as pd
import psutil
import torch
from torch import nn

import probes

LENGTH, WIDTH, VOCABULARY = 128, 128, 16


def peak_gigabytes() -> float:
    if sys.platform == "win32":
        return psutil.Process().memory_info().peak_wset / 1e9
    import resource

    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / (
        1e9 if sys.platform == "darwin" else 1e9 / 1024
    )


def capture_and_probe(gigabytes: float, store: probes.Store) -> dict[str, float]:
    """The model is as cheap as can be, so that the time is the store's and the probe's."""
    model = nn.Sequential(nn.Embedding(VOCABULARY, WIDTH), nn.Linear(WIDTH, WIDTH))
    tokens = torch.randint(VOCABULARY, (round(gigabytes * 1e9 / (4 * LENGTH * WIDTH)), LENGTH))
    wall, cpu = time.perf_counter(), time.process_time()
    activations = probes.capture(model, tokens, "1", store=store, key="benchmark")
    probe = probes.probe_all(activations, {"label": tokens % 4})["1", "label"]
    seconds = {"seconds": time.perf_counter() - wall, "cpu_seconds": time.process_time() - cpu}
    store.clear()
    return {"gigabytes": gigabytes, **seconds, "accuracy": probe.accuracy}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--gigabytes", type=float, nargs="+", default=[0.4, 4.0], help="sizes, smallest first"
    )
    parser.add_argument("--budget", type=float, default=500e6, help="bytes")
    parser.add_argument("--folder", default=".", help="on a real disk; the files are deleted afterwards")
    parser.add_argument("--json", action="store_true")
    arguments = parser.parse_args()
    torch.manual_seed(0)
    with tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        store = probes.Store(folder, budget=arguments.budget)
        capture_and_probe(0.001, store)
        before = peak_gigabytes()
        rows = [
            capture_and_probe(size, store) | {"added_gigabytes": peak_gigabytes() - before}
            for size in arguments.gigabytes
        ]
    print(json.dumps(rows) if arguments.json else pd.DataFrame(rows).round(2).to_string(index=False))


if __name__ == "__main__":
    main()
