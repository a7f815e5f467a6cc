"""The training loop."""

import math
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager
from pathlib import Path

import torch
from tqdm.auto import tqdm

from workbench.devices import Device, describe_device, resolve_device
from workbench.errors import InputError
from workbench.models.base import ModelConfig
from workbench.task import Task, accuracy
from workbench.training.graphs import own_stream
from workbench.training.learner import Learner
from workbench.training.open_run import OpenRun
from workbench.training.planning import ModelSettings, RecipeSettings, plan
from workbench.training.recipe import Recipe
from workbench.training.runs import Run, describe, load_run

SECONDS_BETWEEN_SAVES = 20
DIVERGED_LOSS = 1e6


class Diverged(InputError):
    """The loss blew up, or stopped being a number."""


def train(
    task: Task,
    model: ModelSettings = None,
    recipe: RecipeSettings = None,
    *,
    seed: int = 0,
    out: str | Path | None = None,
    device: Device = "auto",
    progress: bool = True,
    command: str | None = None,
) -> Run:
    """Train a model. A dict for `model` or `recipe` changes some of the task's defaults.

    With `out`, the run is saved there as it goes, and the same call resumes it or returns it finished.
    `command` is recorded as the way to make the run again.
    """
    folders = {seed: None if out is None else Path(out)}
    outcome = train_together(task, *plan(task, model, recipe), folders, device, progress, command)[seed]
    if isinstance(outcome, Diverged):
        raise outcome
    return outcome


def train_together(
    task: Task,
    config: ModelConfig,
    recipe: Recipe,
    folders: Mapping[int, Path | None],
    device: Device = "auto",
    progress: bool = False,
    command: str | None = None,
) -> dict[int, Run | Diverged]:
    """Train the seeds in `folders` as one batched model. One that diverges does not disturb the others."""
    if len(folders) > 1 and recipe.curriculum == "adaptive":
        raise InputError('seeds can train together only if the curriculum is "fixed" or "none"')
    if min(folders) < 0 or max(folders) >= 2**32:
        raise InputError("a seed must be a whole number from 0 to 2³² − 1")
    device = resolve_device(device, getattr(torch, config.dtype))
    record = describe(task, config, recipe, command=command, hardware=describe_device(device))
    outcomes: dict[int, Run | Diverged] = {}
    with ExitStack() as stack:
        opened = {
            seed: stack.enter_context(closing(OpenRun(folder, record.replace(seed=seed))))
            for seed, folder in folders.items()
        }
        stack.enter_context(own_stream(device))
        pending = {seed: run for seed, run in opened.items() if not run.finished}
        # A kill can fall between two seeds' saves, and leave them at different steps.
        for step in sorted({run.step for run in pending.values()}, reverse=True):
            level = {seed: run for seed, run in pending.items() if run.step == step and seed not in outcomes}
            learner = Learner(task, config, recipe, list(level), device)
            stack.callback(learner.release)
            with _flushing_denormals():
                _fit(learner, list(level.values()), progress)
            for (seed, run), weights in zip(level.items(), learner.weights(), strict=True):
                outcomes[seed] = _conclude(run, task, config.replace(device=str(device)), weights)
    for seed, folder in folders.items():
        if seed not in outcomes and folder:
            outcomes[seed] = load_run(folder, task, device)
    return outcomes


def _fit(learner: Learner, runs: Sequence[OpenRun], show: bool) -> None:
    recipe, task, state = learner.recipe, learner.task, learner.optimizer.state
    last = runs[0].metrics[-1] if runs[0].metrics else [0] * 5
    step, length, score, seconds = int(last[0]), int(last[1]), last[3], last[4]
    if step:
        learner.optimizer.steps_taken.fill_(step)
        for name, tensor in state.items():
            tensor.copy_(torch.stack([run.state[name] for run in runs]))
    started, saved = time.monotonic() - seconds, -math.inf
    with tqdm(total=recipe.steps, initial=step, unit="step", disable=not show) as bar:
        while recipe.progress(step, seconds) < 1:
            steps = range(step, min(step + recipe.block_steps, recipe.steps))
            # Under a time cap, the block is expected to take as long as the average one so far.
            ending = recipe.progress(steps.stop, seconds * steps.stop / max(step, 1))
            length = recipe.length(ending, length, score, task.shortest_length(), task.length)
            rates = [recipe.rate(number, recipe.progress(number, seconds), length) for number in steps]
            metrics = learner.learn(learner.draw(step, len(steps), length), rates).tolist()
            step, score, seconds = steps.stop, metrics[0][1], time.monotonic() - started
            for run, (loss, right) in zip(runs, metrics, strict=True):
                run.metrics.append([step, length, loss, right, round(seconds, 2)])
            bar.set_postfix(length=length, accuracy=f"{max(row[1] for row in metrics):.1%}", refresh=False)
            bar.update(len(steps))
            if not any(loss < DIVERGED_LOSS for loss, _ in metrics):
                return
            if step in recipe.checkpoint_steps():
                for run, weights in zip(runs, learner.weights(), strict=True):
                    run.snapshot(weights)
            if runs[0].folder and seconds - saved >= SECONDS_BETWEEN_SAVES:
                saved = seconds
                for number, (run, weights) in enumerate(zip(runs, learner.weights(), strict=True)):
                    run.save(weights, {name: tensor[number] for name, tensor in state.items()})


def _conclude(
    run: OpenRun, task: Task, config: ModelConfig, weights: dict[str, torch.Tensor]
) -> Run | Diverged:
    broken = [int(row[0]) for row in run.metrics if not row[2] < DIVERGED_LOSS]
    if broken or not all(weight.isfinite().all() for weight in weights.values()):
        return Diverged(f"training diverged by step {min(broken, default=run.step)}: try a lower rate")
    model = config.build(weights=weights).eval()
    run.finish(weights, accuracy(model, task))
    return Run(model, task, run.record, run.table(), run.folder)


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Sharp softmaxes make numbers near 1e-40, on which a CPU is many times slower."""
    flushing = bool(torch.tensor(1e-40) * 1 == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushing)
