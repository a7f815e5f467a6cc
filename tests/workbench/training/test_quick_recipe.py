"""Runs that end once they have learned: the schedule, the defaults, resuming, and the advice."""

import json

import pandas as pd
import pytest
import torch

import workbench as wb
from benchmarks.learning import released
from workbench.commands import flags
from workbench.training import loop, pace
from workbench.training.advice import advice
from workbench.training.pace import Pace
from workbench.training.planning import plan
from workbench.training.runs import describe

TINY = {"n_layers": 1, "d_model": 16, "n_heads": 1, "d_mlp": 16}


class Echo(wb.Task):
    """Each token is its own answer. With `noise`, that share of the answers is random."""

    length: int = 6
    noise: float = 0
    vocab = ("a", "b", "c")
    n_classes = 3

    def draw(self, n, generator):
        tokens, other = torch.randint(3, (2, n, self.length), generator=generator)
        return wb.Batch(
            tokens, other.where(torch.rand(tokens.shape, generator=generator) < self.noise, tokens)
        )


def course(accuracy, length=lambda step: 8, steps=4000, may_restart=True):
    """The steps at which a run with these accuracies begins anew and ends, and its rate at each block."""
    schedule = Pace(wb.Recipe(steps=steps, stop_at=0.99, block_steps=10), 8, 0, may_restart)
    restarts, rates = [], {}
    for step in range(10, steps + 1, 10):
        rates[step] = schedule.share(step - 1)
        schedule.observe(step, length(step), accuracy(step))
        restarts += [step] * (schedule.begun == step)
        if schedule.reached:
            break
    return restarts, step, rates


def test_a_run_ends_after_a_decay_that_starts_when_the_full_length_is_passed():
    restarts, end, rates = course(lambda step: 0.5 if step < 500 else 1)
    assert (restarts, end) == ([], 700)
    assert rates[500] == 1 and rates[600] == pytest.approx(0.5, abs=0.01) and rates[700] < 0.01


def test_accuracy_on_short_inputs_or_in_one_lucky_block_ends_nothing():
    assert course(lambda step: 1, length=lambda step: 4, may_restart=False)[1] == 4000
    assert course(lambda step: 1 if step % 30 == 0 else 0.97)[1] == 4000


def test_a_run_that_falls_short_gets_its_rate_back():
    _, end, rates = course(lambda step: 0.5 if step < 500 else 0.985 if step < 800 else 1)
    assert end == 980 and rates[710] == pytest.approx(0.5, abs=0.02)


def test_only_an_early_stall_after_some_learning_starts_again():
    stuck = {"accuracy": lambda step: 0.85, "length": lambda step: 4}
    assert course(**stuck)[0] == [400, 800]
    assert course(**stuck, may_restart=False)[0] == []
    assert course(lambda step: 0.5, length=lambda step: 4)[0] == []
    assert course(lambda step: 0.85, length=lambda step: 2 + step // 300)[0] == []


def test_a_default_run_ends_early_opens_and_can_be_trained_for_longer(tmp_path):
    run = wb.train(Echo(), TINY, out=tmp_path, progress=False)
    assert run.record.accuracy >= 0.999 and run.advice is None
    assert run.record.stopped_at == run.metrics.step.iloc[-1] < 500
    again = wb.train(Echo(), TINY, out=tmp_path, progress=False)
    assert len(again.metrics) == len(run.metrics) and again.record == run.record
    with pytest.raises(ValueError, match="another run"):
        wb.train(Echo(), TINY, {"steps": 20}, out=tmp_path, progress=False)
    steps = run.record.stopped_at + 30
    for _ in range(2):
        longer = wb.train(Echo(), TINY, {"steps": steps}, out=tmp_path, progress=False)
        assert longer.metrics.step.iloc[-1] == steps and longer.record.continued_from == steps - 30


@pytest.mark.parametrize("killed_at", [40, 60, 70])
def test_resuming_is_exact_around_a_restart(tmp_path, monkeypatch, killed_at):
    monkeypatch.setattr(pace, "PATIENCE", 30)
    monkeypatch.setattr(pace, "RESTART_WITHIN", 0.5)
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    task, recipe = (
        Echo(noise=0.2),
        {"steps": 120, "stop_at": 0.99, "full_length_share": 0.1, "start_length": 2},
    )
    whole = wb.train(task, TINY, recipe, progress=False)
    assert (whole.metrics.accuracy.diff() < -0.1).any()
    draw = loop.Learner.draw

    def killed(self, step, *rest):
        if step == killed_at:
            raise KeyboardInterrupt
        return draw(self, step, *rest)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(loop.Learner, "draw", killed)
        wb.train(task, TINY, recipe, out=tmp_path, progress=False)
    resumed = wb.train(task, TINY, recipe, out=tmp_path, progress=False)
    torch.testing.assert_close(resumed.model.state_dict(), whole.model.state_dict(), atol=0, rtol=0)


@pytest.mark.parametrize("task", [wb.counting.Counting(length=64), wb.automata.Simulation("C3", 32)])
def test_given_steps_and_saved_runs_keep_the_fixed_schedule(task):
    model, fixed = plan(task, *released(task))
    assert plan(task, {}, {"steps": fixed.steps}) == plan(task, {}, {"stop_at": None}) == (model, fixed)
    assert plan(task, {}, {"checkpoints": 3})[1].stop_at is None
    saved = fixed.model_dump(mode="json", exclude={"stop_at"})
    assert plan(task, {}, {}, saved)[1] == fixed != plan(task, {}, {})[1]


def test_rates_that_a_user_sets_are_not_mixed_with_ours():
    class Own(Echo):
        def default_recipe(self):
            return {"lr": 1e-4}

    for recipe in plan(Own(), {}, {})[1], plan(Echo(), {}, {"lr": 1e-4})[1]:
        assert (recipe.optimizer, recipe.lr, recipe.weight_decay, recipe.stop_at) == ("adamw", 1e-4, 0, 0.999)


def test_a_task_that_holds_inputs_out_is_not_ended_by_its_training_accuracy():
    class HeldOut(Echo):
        def for_training(self):
            return self.vary(noise=0.1)

    assert plan(HeldOut(), {}, {})[1] == wb.Recipe()


def test_a_sweep_begun_on_fixed_schedules_keeps_its_runs(tmp_path):
    from workbench.training.sweeps.plan import read_plan
    from workbench.training.sweeps.reuse import reusing

    (tmp_path / "grid.toml").write_text("seeds = [0, 1]\n")
    (old := tmp_path / "runs" / "old").mkdir(parents=True)
    describe(Echo(), *plan(Echo(), {}, {"stop_at": None}), seed=0).write(old)
    (cell,) = reusing(read_plan(tmp_path / "grid.toml", None, Echo), tmp_path / "runs").cells
    assert cell.run_name(0) == "old" and cell.recipe.stop_at is None


@pytest.mark.parametrize(
    ("columns", "words"),
    [
        ({"accuracy": 1.0}, "on its training batches"),
        ({"length": [4] * 8 + [6] * 8, "accuracy": [0.99] * 8 + [0.6] * 8}, "lengths up to 4"),
        ({"loss": [1 / n for n in range(1, 17)]}, "still falling"),
        ({}, "stopped falling"),
    ],
)
def test_a_run_that_has_not_learned_says_what_to_try(columns, words):
    metrics = pd.DataFrame({"step": range(1, 17), "length": 6, "loss": 1.0, "accuracy": 0.6} | columns)
    record = describe(Echo(), *plan(Echo(), {}, {}), accuracy=0.6)
    assert words in advice(record, metrics) and advice(record.replace(accuracy=1), metrics) is None


def test_the_saved_flags_are_those_of_the_settings():
    saved = json.loads(flags.SAVED.read_text("utf-8"))
    assert saved == flags.built_in(), "run python -m workbench.commands.flags"
