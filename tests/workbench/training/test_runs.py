import json
import shutil
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.training import loop
from workbench.training.learner import Learner

TASK = wb.counting.Counting(length=16, regions=2)
MODEL = {"d_model": 8, "d_mlp": 8, "decoder_d_mlp": 0}
RECIPE = {"steps": 40, "block_steps": 5, "batch_size": 8, "grow_at": 0.3, "checkpoints": 3}
RELEASED = Path(__file__).parent / "formats"


def train(out, **changes):
    return wb.train(TASK, MODEL, RECIPE | changes, out=out, device="cpu", progress=False)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    return train(tmp_path_factory.mktemp("runs") / "unbroken")


@pytest.fixture
def copy(unbroken, tmp_path):
    return shutil.copytree(unbroken.folder, tmp_path / "copy")


@pytest.mark.parametrize("blocks", [1, 4])
def test_an_interrupted_run_resumes_to_the_same_weights(unbroken, tmp_path, monkeypatch, blocks):
    calls, learn = [], Learner.learn

    def interrupted(*given):
        calls.append(learn(*given))
        if len(calls) == blocks:
            raise KeyboardInterrupt
        return calls[-1]

    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(Learner, "learn", interrupted)
    with pytest.raises(KeyboardInterrupt):
        train(tmp_path)
    resumed = train(tmp_path)
    assert len(calls) == 9
    assert (tmp_path / "model.safetensors").read_bytes() == (
        unbroken.folder / "model.safetensors"
    ).read_bytes()
    assert resumed.metrics.drop(columns="seconds").equals(unbroken.metrics.drop(columns="seconds"))
    assert {path.name for path in tmp_path.iterdir()} == {
        "config.json", "model.safetensors", "metrics.csv", "checkpoints",
    }  # fmt: skip


def test_a_run_reloads_whole(unbroken):
    run, tokens = wb.load(unbroken.folder, device="cpu"), TASK.sample(8).tokens
    assert (run.task, run.record) == (TASK, unbroken.record)
    assert torch.equal(run.model(tokens), unbroken.model(tokens))
    assert list(run.checkpoints()) == [0, 10, 20, 40]
    assert torch.equal(run.checkpoints()[40](tokens), run.model(tokens))
    assert list(run.plot().data[0].x) == list(range(5, 45, 5))


def test_a_finished_run_is_not_trained_again(copy, monkeypatch):
    monkeypatch.delattr(Learner, "learn")
    assert train(copy).record.accuracy == wb.load(copy).record.accuracy


def test_a_version_1_run_still_opens():
    run = wb.load(RELEASED / "run-1")
    assert wb.accuracy(run.model, run.task) == pytest.approx(run.record.accuracy, abs=0.002)
    assert run.metrics["step"].iloc[-1] == run.record.recipe["steps"]


@pytest.mark.parametrize("curriculum", ["adaptive", "fixed", "none"])
@pytest.mark.parametrize("score", [0.0, 1.0])
def test_the_curriculum_never_shrinks_and_ends_at_full_length(curriculum, score):
    recipe, lengths = wb.Recipe(curriculum=curriculum), [0]
    for block in range(1, 101):
        lengths.append(recipe.length(block / 100, lengths[-1], score, shortest=8, full=512))
    assert lengths == sorted(lengths)
    assert lengths[1] == (512 if curriculum == "none" else 8)
    assert lengths[60:] == [512] * 41


def test_a_time_cap_ends_the_run_at_full_length(monkeypatch):
    ticks = iter(range(1000))
    monkeypatch.setattr(loop.time, "monotonic", lambda: next(ticks))
    metrics = train(None, steps=100_000, time_cap=10, checkpoints=0).metrics
    assert len(metrics) <= 10
    assert list(metrics["length"].iloc[-3:]) == [16] * 3


def test_divergence_is_an_error_and_not_a_result(tmp_path):
    with pytest.raises(loop.Diverged, match="lower rate"):
        train(tmp_path, lr=1e30, muon_lr=1e30)
    assert json.loads((tmp_path / "config.json").read_text())["accuracy"] is None


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def truncate(path):
    path.write_bytes(path.read_bytes()[:-20])


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda run: truncate(run / "model.safetensors"), "model.safetensors is truncated"),
        (lambda run: (run / "model.safetensors").unlink(), "model.safetensors is missing"),
        (lambda run: truncate(run / "config.json"), "config.json is damaged"),
        (lambda run: (run / "config.json").unlink(), "not a run folder"),
        (lambda run: edit_config(run, format_version=3), "format version 3"),
        (lambda run: edit_config(run, task_kind="os.system"), "not built in"),
        (lambda run: edit_config(run, model={"kind": "mamba"}), "unknown model kind"),
    ],
)
def test_a_damaged_run_gets_one_line(copy, damage, message):
    damage(copy)
    with pytest.raises(wb.InputError, match=message) as caught:
        wb.load(copy)
    assert "\n" not in str(caught.value)


def test_a_run_that_failed_before_its_first_save_leaves_its_folder_free(tmp_path, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(Learner, "draw", lambda *_: 1 / 0)
        wb.train(TASK, MODEL, RECIPE, seed=9, out=tmp_path / "run")
    wb.train(TASK, MODEL, {"steps": 2}, seed=1, out=tmp_path / "run", progress=False)
    assert wb.load(tmp_path / "run").record.seed == 1


def test_nothing_in_the_way_is_overwritten(copy, tmp_path):
    with pytest.raises(wb.InputError, match="recipe steps is 40 there"):
        train(copy, steps=35)
    with pytest.raises(wb.InputError, match="something other than a run"):
        train(tmp_path)
    assert [path.name for path in tmp_path.iterdir()] == ["copy"]


class Doubling(wb.Task):
    modulus: int = 3

    @property
    def vocab(self):
        return tuple(map(str, range(self.modulus)))

    @property
    def n_classes(self):
        return self.modulus

    def draw(self, n, generator):
        tokens = torch.randint(self.modulus, (n, self.length), generator=generator, device=generator.device)
        return wb.Batch(tokens, 2 * tokens % self.modulus)


def test_a_users_task_trains_and_reloads(tmp_path):
    task = Doubling(length=4, modulus=5)
    wb.train(task, {"n_layers": 1, "d_model": 16}, {"steps": 50, "warmup": 0}, out=tmp_path, progress=False)
    run = wb.load(tmp_path, task=Doubling)
    assert run.task == task
    assert wb.accuracy(run.model, task, seed=1) == 1
    with pytest.raises(wb.InputError, match="task="):
        wb.load(tmp_path)
