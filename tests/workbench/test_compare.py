"""Runs side by side, and through their checkpoints."""

import copy
import dataclasses
import math

import pandas as pd
import pytest
import torch

import workbench as wb
from workbench.__main__ import main
from workbench.diagnosis.comparison import onset

TASK = wb.automata.Simulation(automaton="parity", length=8)
MODEL = {"n_layers": 1, "d_model": 16, "n_heads": 2, "d_mlp": 16}
RECIPE = {"steps": 40, "block_steps": 10, "curriculum": "fixed", "stages": 2, "checkpoints": [7, 20]}


def train(seed=0, out=None, **changes):
    return wb.train(TASK, MODEL, RECIPE | changes, seed=seed, out=out, device="cpu", progress=False)


def same(one, other):
    return all(x.equal(y) for x, y in zip(one.parameters(), other.parameters(), strict=True))


@pytest.fixture(scope="module")
def runs():
    return [train(seed) for seed in range(2)]


def test_listed_steps_and_step_0_are_kept_and_change_no_weight(runs, tmp_path):
    kept, saved = runs[0].checkpoints(), train(out=tmp_path, checkpoints="7,20").checkpoints()
    assert list(kept) == list(saved) == [0, 7, 20] and all(same(kept[n], saved[n]) for n in kept)
    assert same(kept[0], runs[0].model.cfg.build(0)) and not same(kept[0], kept[7])
    assert same(train(checkpoints=0).model, runs[0].model)
    with pytest.raises(wb.InputError, match="step 41 is past the 40 steps"):
        train(checkpoints=[41])


def test_full_length_accuracy_is_logged_during_the_curriculum():
    run = train(batch_size=128, checkpoints=[10])
    first = run.metrics.iloc[0]
    batch = TASK.draw(128, torch.Generator().manual_seed(0))
    right = run.checkpoints()[10](batch.tokens).argmax(-1) == batch.targets
    assert first.length < 8 and first.accuracy_full == pytest.approx(float(right.float().mean()))


def test_each_checkpoint_is_measured_at_its_own_length_and_at_the_full_one(runs):
    def measure(model, task):
        return {"seen": task.length, "bias": model.b_U[0]}

    table = wb.compare(runs, measure, checkpoints=True).table
    assert table[["run", "step"]].values.tolist() == [
        [f"seed {s}", n] for s in range(2) for n in (0, 7, 20, 40)
    ]
    assert table.length.tolist() == table.seen.tolist() == [4, 4, 6, 8] * 2 and (table.seen_full == 8).all()
    model = runs[1].checkpoints()[20]
    assert table.bias[6] == model.b_U[0].item()
    assert table.accuracy[6] == wb.accuracy(model, TASK.vary(length=6), 1000)
    assert table.accuracy_full[6] == wb.accuracy(model, TASK, 1000)


def test_an_algorithm_is_dated_by_the_training_length_and_not_by_the_curriculum(runs, monkeypatch):
    task = wb.automata.Simulation(automaton="C3", length=32)
    exact = wb.automata.construct(task.automaton, "scan", 32, "cpu")
    short, untrained = copy.deepcopy(exact), exact.cfg.build(0)
    short.W_pos.data[16:] = 0
    metrics = pd.DataFrame({"step": [75, 200, 450], "length": [16, 16, 32]})
    run = dataclasses.replace(runs[0], model=exact, task=task, metrics=metrics)
    monkeypatch.setattr(wb.Run, "checkpoints", lambda _: {0: untrained, 75: short, 200: short, 450: exact})
    found = wb.compare(run, checkpoints=True)
    assert found.onsets.set_index("measure").loc["mechanism"].tolist()[1:] == ["scan", 75, 450]
    assert {trace.name for trace in found.plot().data} >= {"at the training length", "at full length"}


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([0, 0.9, 0.1, 0.8, 1], 3),
        ([9, 8, 2, 1, 1], 2),
        ([0.3, 0.31, 0.35, 0.3, 0.33], None),
        ([500, 510, 505, 520, 530], None),
        ([math.nan, 0, 0, 1, 1], 3),
        ([0, 0, 0, 0, 0], None),
        (["undetermined", "flat", "scan", "flat", "flat"], 3),
        (["undetermined", "flat", "undetermined", "flat", "flat"], 1),
        (["flat"] + ["undetermined"] * 4, None),
        ([False, False, True, True, True], 2),
    ],
)
def test_onset(values, expected):
    assert onset(pd.Series(range(5)), pd.Series(values)) == expected


def test_heads_are_matched_by_behaviour_and_not_by_number():
    run = wb.load("flipflop-100", device="cpu")
    renumbered, n_heads = copy.deepcopy(run.model), run.model.cfg.n_heads
    for name, weight in renumbered.named_parameters():
        if ".attn." in name and not name.endswith("b_O"):
            weight.data = weight.data.roll(1, 0)
    models = {"a": run.model, "b": renumbered, "untrained": run.model.cfg.build(0)}
    heads = wb.compare({name: dataclasses.replace(run, model=x) for name, x in models.items()}, {}).heads
    sharp = heads[~heads.attends_to.str.contains("evenly")]
    moved = sharp[sharp.run == "b"]
    assert len(moved) and (moved.similarity > 0.999).all()
    assert moved.match.tolist() == [f"{x[:3]}{(int(x[3]) - 1) % n_heads} of a" for x in moved["head"]]
    assert sharp[sharp.run == "untrained"].match.str.endswith("untrained").all()


def test_two_counting_models_with_other_bias_tokens_have_one_mechanism():
    table = wb.compare(["counting-64-robust", "counting-64-linear"], device="cpu").table
    assert table.mechanism.tolist() == ["balances ones and bias"] * 2


def test_bad_input_gets_one_line(runs):
    for arguments, cause in [
        ((["parity-100", "counting-64-robust"],), r"different tasks \(the task is automaton and counting\)"),
        ((["parity-100", "grid9-100"],), r"different tasks \(the automaton"),
        (("parity-100", None, True), "parity-100 has no checkpoints"),
        (([],), "no finished run"),
        (([runs[0].model],), "not a HookedTransformer"),
        ((runs, "accuracy"), "must be a function"),
        ((runs, lambda model, task: model.W_U), "gave a Parameter"),
        ((runs, {"step": lambda model, task: 1}), "cannot be called 'step'"),
    ]:
        with pytest.raises(wb.InputError, match=cause):
            wb.compare(*arguments, device="cpu")


def test_the_command_compares_a_sweeps_runs(tmp_path, capsys):
    text = 'seeds = [0, 1]\n[task]\nkind = "automaton"\nautomaton = "parity"\nlength = 4\n'
    (tmp_path / "grid.toml").write_text(
        text + "[model]\nn_layers = 1\n[recipe]\nsteps = 4\ncheckpoints = [[2]]\n"
    )
    wb.sweep(tmp_path / "grid.toml", tmp_path / "grid", device="cpu", workers=1, diagnosis=False)
    main(["compare", str(tmp_path / "grid"), "--checkpoints", "--out", str(tmp_path / "seeds.html")])
    assert "In 2 runs, accuracy is" in capsys.readouterr().out
    table = pd.read_csv(tmp_path / "seeds.csv")
    assert table[["seed", "step"]].values.tolist() == [[seed, step] for seed in (0, 1) for step in (0, 2, 4)]
