"""The training loop."""

import math
import sys
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from itertools import pairwise
from pathlib import Path

import torch
from torch import nn
from tqdm.auto import tqdm

from workbench.devices import Device, describe_device, resolve_device
from workbench.errors import InputError
from workbench.models.base import ModelConfig, Weights
from workbench.task import Task, accuracy
from workbench.training.graphs import between_captures, own_stream
from workbench.training.learner import Learner
from workbench.training.modules import dtype_of, seeded, starting_point
from workbench.training.open_run import OpenRun
from workbench.training.pace import Pace
from workbench.training.planning import ModelSettings, RecipeSettings, plan, plan_copy
from workbench.training.recipe import Recipe
from workbench.training.record import Record
from workbench.training.run_files import metrics_table
from workbench.training.runs import Run, describe, load_run

SECONDS_BETWEEN_SAVES = 20
DIVERGED_LOSS = 1e6


class Diverged(InputError):
    """The loss blew up, or stopped being a number."""


def train(
    task: Task,
    model: ModelSettings | nn.Module = None,
    recipe: RecipeSettings = None,
    *,
    seed: int = 0,
    out: str | Path | None = None,
    device: Device = "auto",
    progress: bool = True,
    command: str | None = None,
) -> Run:
    """Train a model. A dict for `model` or `recipe` changes some of the task's defaults.

    Unless the recipe gives `steps`, the run ends once it has learned. If it does not, see `run.advice`.
    A `model` that is a module, ours or yours, is left as it is: a copy is trained, and is `run.model`.
    With `out`, the run is saved there as it goes. The same call resumes it or returns it finished, and
    one with more steps trains it for longer. `command` is recorded as the way to make the run again.
    """
    folders = {seed: None if out is None else Path(out)}
    if not isinstance(task, Task):
        raise InputError(
            f"the task must be an instance of a Task, such as Counting(length=16), not {task!r:.60}"
        )
    saved = None
    with suppress(InputError, OSError):
        saved = None if out is None else Record.read(Path(out)).recipe
    is_module = isinstance(model, nn.Module)
    planned = (plan_copy if is_module else plan)(task, model, recipe, saved)  # type: ignore[arg-type]
    outcome = train_together(task, planned[0], planned[1], folders, device, progress, command)[seed]
    if isinstance(outcome, Diverged):
        raise outcome
    if progress and outcome.advice:
        tqdm.write(outcome.advice, file=sys.stderr)
    return outcome


def train_together(
    task: Task,
    model: ModelConfig | nn.Module,
    recipe: Recipe,
    folders: Mapping[int, Path | None],
    device: Device = "auto",
    progress: bool = False,
    command: str | None = None,
) -> dict[int, Run | Diverged]:
    """Train the seeds in `folders` as one batched model. One that diverges does not disturb the others."""
    if len(folders) > 1 and recipe.follows_accuracy:
        raise InputError('seeds train together only with set steps, and a curriculum of "fixed" or "none"')
    if min(folders) < 0 or max(folders) >= 2**32:
        raise InputError("a seed must be a whole number from 0 to 2³² − 1")
    module = model if isinstance(model, nn.Module) else None
    device = resolve_device(device, getattr(torch, str(model.dtype)) if module is None else dtype_of(module))
    initial = None if module is None else starting_point(module)
    record = describe(
        task, model, recipe, command=command, hardware=describe_device(device), initial_weights=initial
    )
    outcomes: dict[int, Run | Diverged] = {}
    with ExitStack() as stack:
        opened = {
            seed: stack.enter_context(closing(OpenRun(folder, record.replace(seed=seed), task)))
            for seed, folder in folders.items()
        }
        stack.enter_context(own_stream(device))
        pending = {seed: run for seed, run in opened.items() if not run.finished}
        # A kill can fall between two seeds' saves, and leave them at different steps.
        places = {seed: (run.step, run.record.continued_from) for seed, run in pending.items()}
        for place in sorted(set(places.values()), reverse=True):
            level = {seed: run for seed, run in pending.items() if places[seed] == place}
            learner = Learner(task, model, recipe, list(level), device)
            stack.callback(learner.release)
            with _flushing_denormals():
                _fit(learner, list(level.values()), progress)
            learner.release()
            for (seed, run), weights in zip(level.items(), learner.weights(), strict=True):
                outcomes[seed] = _conclude(run, task, model, weights, device)
    for seed, folder in folders.items():
        if seed not in outcomes and folder:
            outcomes[seed] = load_run(folder, task, device, module)
    return outcomes


def _fit(learner: Learner, runs: Sequence[OpenRun], show: bool) -> None:
    recipe, task, first = learner.recipe, learner.task, runs[0]
    step, origin = first.step, first.record.continued_from
    last = first.metrics[-1] if first.metrics else [step, task.length if step else 0, 0, 0, 0]
    length, score, seconds = int(last[1]), last[3], last[4]
    # Weights that a run goes on from are the user's work, and are never thrown away.
    pace = Pace(recipe, task.length, origin, learner.can_restart and not origin)
    for row in first.metrics:
        if row[0] > origin:
            pace.observe(int(row[0]), int(row[1]), row[3])
    if first.state:
        learner.restore([run.state for run in runs], step - pace.begun)
    elif first.weights:
        learner.start_from([run.weights for run in runs])
    started, saved, snapshots = time.monotonic() - seconds, -math.inf, recipe.checkpoint_steps()
    if snapshots and not step:
        _keep(learner, runs, snapshot=0)
    with tqdm(total=recipe.steps, initial=step, unit="step", disable=not show) as bar:
        while recipe.progress(step, seconds) < 1 and not pace.reached:
            if step == pace.begun > origin:
                learner.restart(step)
                length, score = 0, 0
            steps = range(step, min(step + recipe.block_steps, recipe.steps))
            # Under a time cap, the block is expected to take as long as the average one so far.
            ending = recipe.progress(steps.stop, seconds * steps.stop / max(step, 1))
            # A run that was given more steps does not go back to shorter inputs.
            length = max(length, recipe.length(ending, length, score, task.shortest_length(), task.length))
            rates = [
                recipe.rate(number - pace.begun, recipe.progress(number, seconds), length)
                * pace.share(number)
                for number in steps
            ]
            data, parts = learner.draw(step, len(steps), length), []
            for start, stop in pairwise(sorted({step, steps.stop, *snapshots.intersection(steps)})):
                part = slice(start - step, stop - step)
                mean = learner.learn({name: x[part] for name, x in data.items()}, rates[part], start)
                parts.append(mean * ((stop - start) / len(steps)))
                if stop < steps.stop:
                    _keep(learner, runs, snapshot=stop)
            learned = torch.stack(parts).sum(0)
            full = learned[:, 1:] if length == task.length else learner.at_full_length(step, length)
            metrics = torch.cat([learned, full, *learner.held_out()], 1).tolist()
            step, score, seconds = steps.stop, metrics[0][1], time.monotonic() - started
            for run, (loss, right, *others) in zip(runs, metrics, strict=True):
                run.metrics.append([step, length, loss, right, round(seconds, 2), *others])
            pace.observe(step, length, score)
            bar.set_postfix(length=length, accuracy=f"{max(row[1] for row in metrics):.1%}", refresh=False)
            bar.update(len(steps))
            if not any(row[0] < DIVERGED_LOSS for row in metrics):
                return
            if save := seconds - saved >= SECONDS_BETWEEN_SAVES:
                saved = seconds
            _keep(learner, runs, step if step in snapshots else None, save)
        if pace.reached:
            bar.total, first.record = step, first.record.replace(stopped_at=step)
    # Saved before the final evaluation, which may fail.
    _keep(learner, runs, save=True)


def _keep(learner: Learner, runs: Sequence[OpenRun], snapshot: int | None = None, save: bool = False) -> None:
    """`snapshot` is the step under which to keep the weights as a checkpoint."""
    if snapshot is None and not (save and runs[0].folder):
        return
    state = learner.state()
    for number, (run, weights) in enumerate(zip(runs, learner.weights(), strict=True)):
        if _diverged_at(run, weights) is not None:
            continue
        if snapshot is not None:
            run.snapshot(weights, snapshot)
        if save:
            run.save(weights, {name: tensor[number] for name, tensor in state.items()})


def _diverged_at(run: OpenRun, weights: Weights) -> int | None:
    broken = [int(row[0]) for row in run.metrics if not row[2] < DIVERGED_LOSS]
    # A buffer may rightly hold infinities, as an attention mask does.
    if broken or any(weight.isnan().any() for weight in weights.values()):
        return min(broken, default=run.step)
    return None


def _conclude(
    run: OpenRun, task: Task, source: ModelConfig | nn.Module, weights: Weights, device: torch.device
) -> Run | Diverged:
    if (step := _diverged_at(run, weights)) is not None:
        run.end(diverged_at=step)
        return Diverged(f"training diverged by step {step}: try a lower rate")
    model = (
        source if isinstance(source, nn.Module) else source.replace(device=str(device)).build(weights=weights)
    )
    model.eval()
    try:
        with between_captures, seeded(0):
            score = accuracy(model, task)
    except Exception as error:
        if run.folder:
            error.add_note(f"the trained weights are saved in {run.folder}, and the same call scores them")
            raise
        # Raising would lose the only copy of the model.
        warnings.warn(
            f"the final evaluation failed ({error!r:.200}), so the run has no accuracy", stacklevel=4
        )
    else:
        run.end(accuracy=score)
    return Run(model, task, run.record, metrics_table(run.metrics), run.folder, run.snapshots)


@contextmanager
def _flushing_denormals() -> Iterator[None]:
    """Sharp softmaxes make numbers near 1e-40, on which a CPU is many times slower."""
    flushing = bool(torch.tensor(1e-40) * 1 == 0)
    torch.set_flush_denormal(True)
    try:
        yield
    finally:
        torch.set_flush_denormal(flushing)
