"""CPU time and peak memory of analysing and compiling automata: `python -m benchmarks.algebra`."""

import time
from collections.abc import Callable
from contextlib import suppress

import numpy as np

from benchmarks.store import peak_gigabytes
from workbench.automata import Automaton, analyse, construct, from_table, load
from workbench.errors import InputError


def all_maps(n: int) -> Automaton:
    """A rotation, a swap and a merge generate all n^n maps of n states."""
    return from_table(np.array([[*range(1, n), 0], [1, 0, *range(2, n)], [0, 0, *range(2, n)]]).T)


def refuse_all_maps_of_twelve() -> None:
    with suppress(InputError):
        analyse(all_maps(12))


WORK: dict[str, Callable[[], object]] = {
    "analyse 46,656 elements (all maps of 6 states)": lambda: analyse(all_maps(6)),
    "analyse grid56, with its 55 levels": lambda: analyse(load("grid56")),
    "refuse 12^12 elements": refuse_all_maps_of_twelve,
    "krohn-rhodes, S4, length 256": lambda: construct(load("S4"), "krohn-rhodes", 256, "cpu"),
    "krohn-rhodes, all maps of 4 states, length 256": lambda: construct(
        all_maps(4), "krohn-rhodes", 256, "cpu"
    ),
    "scan, S5, length 100": lambda: construct(load("S5"), "scan", 100, "cpu"),
    "scan, C185, length 100 (near the limit)": lambda: construct(load("C185"), "scan", 100, "cpu"),
}


def main() -> None:
    for name, work in WORK.items():
        started = time.process_time()
        work()
        print(f"{name:<48} {time.process_time() - started:5.2f} s   peak so far {peak_gigabytes():.2f} GB")


if __name__ == "__main__":
    main()
