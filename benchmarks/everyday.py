"""Time what a researcher waits for at a notebook: a click in the explorer, and a comparison of seeds."""

import sys
import time

import workbench as wb

UPDATE_SECONDS, COMPARE_SECONDS = 0.3, 60
STEPS = [10, 25, 50, 75, 100, 125, 150, 200, 250, 300, 400, 500, 600, 700]


def slowest_update() -> float:
    run = wb.load("counting-64-robust", device="cpu")
    explorer, seconds = wb.explore(run.model, run.task), []
    for button in list(explorer.buttons.values()):
        started = time.perf_counter()
        button.value = True
        seconds.append(time.perf_counter() - started)
    return max(seconds)


def comparison() -> float:
    """With step 0 and the last, each run has 16 checkpoints."""
    task, recipe = wb.automata.Simulation(automaton="C3", length=32), {"steps": 800, "checkpoints": STEPS}
    runs = [wb.train(task, {"n_layers": 2}, recipe, seed=seed, device="cpu") for seed in range(3)]
    started = time.perf_counter()
    found = wb.compare(runs, checkpoints=True)
    seconds = time.perf_counter() - started
    print(found.onsets.to_string(index=False))
    return seconds


if __name__ == "__main__":
    update, compared = slowest_update(), comparison()
    print(f"The slowest update of the explorer: {update:.2f} s, of {UPDATE_SECONDS} allowed")
    print(f"3 seeds × 16 checkpoints: {compared:.0f} s, of {COMPARE_SECONDS} allowed")
    sys.exit(update > UPDATE_SECONDS or compared > COMPARE_SECONDS)
