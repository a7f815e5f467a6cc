import json
import shutil
import subprocess
import sys
import warnings
from pathlib import Path

import pytest
import torch

import workbench as wb
from workbench.training import loop
from workbench.training.learner import Learner
from workbench.training.sweeps import local
from workbench.training.sweeps.jobs import work

TASK = wb.counting.Counting(length=16, regions=2)
MODEL = {"d_model": 8, "d_mlp": 8, "decoder_d_mlp": 0}
RECIPE = {"steps": 8, "block_steps": 2, "batch_size": 4, "checkpoints": 2}
RELEASED = Path(__file__).parent / "formats"
GRID = json.loads((RELEASED / "sweep-1-with-runs" / "sweep.json").read_text())["file"]
DAMAGE = {
    "emptied": lambda content: b"",
    "truncated": lambda content: content[: len(content) // 2],
    "a line short": lambda content: content[: content.rstrip().rfind(b"\n") + 1],
    "zeroed": lambda content: bytes(len(content)),
    "half zeroed": lambda content: content[: -(len(content) // 3)].ljust(len(content), b"\0"),
    "null": lambda content: b"null\n",
}


def train(out, task=TASK, **changes):
    return wb.train(task, MODEL, RECIPE | changes, out=out, device="cpu", progress=False)


def same(first, second):
    theirs = second.state_dict()
    return all(torch.equal(weight, theirs[name]) for name, weight in first.state_dict().items())


@pytest.fixture(autouse=True)
def blocks(monkeypatch):
    """The first step of each block that is trained. Sweeps run in this process, and scores take 50 rows."""
    firsts, draw = [], Learner.draw

    def counted(self, first_step, *rest):
        firsts.append(first_step)
        return draw(self, first_step, *rest)

    def run(self, jobs, root):
        for job in jobs:
            work([job], root, "cpu")
            yield job

    monkeypatch.setattr(Learner, "draw", counted)
    monkeypatch.setattr(local.LocalWorkers, "run", run)
    monkeypatch.setattr(loop, "SECONDS_BETWEEN_SAVES", 0)
    monkeypatch.setattr(wb.accuracy, "__defaults__", (50, *wb.accuracy.__defaults__[1:]))
    return firsts


def stopped(out, at, error=KeyboardInterrupt, **changes):
    """A run that is interrupted at a step, or whose weights turn to NaN there."""
    draw = Learner.draw

    def stopping(self, first_step, *rest):
        if first_step == at and error is KeyboardInterrupt:
            raise error
        if first_step == at:
            self.optimizer.state["weights/flat"].fill_(torch.nan)
        return draw(self, first_step, *rest)

    with pytest.MonkeyPatch.context() as patch, pytest.raises(error):
        patch.setattr(Learner, "draw", stopping)
        train(out, **changes)
    return out


def test_a_failed_final_evaluation_loses_nothing(tmp_path, monkeypatch, blocks):
    whole = train(None)
    with monkeypatch.context() as patch:
        patch.setattr(loop, "SECONDS_BETWEEN_SAVES", 1e9)
        patch.setattr(loop, "accuracy", lambda *_: 1 / 0)
        with pytest.warns(UserWarning, match="final evaluation failed"):
            unsaved = train(None)
        with pytest.raises(ZeroDivisionError):
            train(tmp_path)
    for run in (unsaved, wb.load(tmp_path, device="cpu")):
        assert same(run.model, whole.model) and "before its final evaluation" in run.caveat
    blocks.clear()
    assert train(tmp_path).record.accuracy == whole.record.accuracy and not blocks
    assert wb.load(tmp_path).caveat is None


def test_a_task_that_cannot_score_still_gives_its_model():
    class Unscorable(wb.counting.Counting):
        def answer(self, model, batch):
            raise MemoryError("no room")

    with pytest.warns(UserWarning, match="no room"):
        run = train(None, Unscorable(length=16, regions=2))
    assert run.record.accuracy is None and same(run.model, train(None).model)


def test_the_graph_setting_does_not_block_resuming(tmp_path, blocks):
    assert "at step 4, short of its 8" in wb.load(stopped(tmp_path, at=4)).caveat
    resumed = train(tmp_path, cuda_graph=False)
    assert blocks == [0, 2, 4, 6] and same(resumed.model, train(None).model)


def test_a_run_is_trained_for_longer_from_where_it_ended(tmp_path, blocks):
    first = train(tmp_path / "a")
    shutil.copytree(tmp_path / "a", tmp_path / "b")
    longer = train(tmp_path / "a", steps=14)
    assert blocks == list(range(0, 14, 2)) and list(longer.metrics["step"]) == list(range(2, 16, 2))
    assert list(longer.metrics["length"][3:]) == [16] * 4
    assert same(longer.checkpoints()[8], first.model) and not same(longer.model, first.model)
    for at in (8, 12):
        stopped(tmp_path / "b", at, steps=14)
    assert same(train(tmp_path / "b", steps=14).model, longer.model)
    with pytest.raises(wb.InputError, match="recipe lr is"):
        train(tmp_path / "a", steps=20, lr=1.0)


def test_training_for_longer_starts_at_the_final_weights(tmp_path, monkeypatch):
    first = train(tmp_path)
    monkeypatch.setattr(wb.Recipe, "rate", lambda *_: 0.0)
    torch.testing.assert_close(train(tmp_path, steps=10).model.state_dict(), first.model.state_dict())


def test_a_diverged_run_says_so_and_starts_again_with_a_lower_rate(tmp_path):
    run = wb.load(stopped(tmp_path, 4, loop.Diverged, lr=1.0))
    assert "diverged by step 6, and its weights are from step 4" in run.caveat
    assert all(weight.isfinite().all() for weight in run.model.parameters())
    again = train(tmp_path)
    assert same(again.model, train(None).model) and wb.load(tmp_path).caveat is None
    with pytest.raises(wb.InputError, match="diverged before any weights"):
        wb.load(stopped(tmp_path / "early", 0, loop.Diverged))


def test_a_longer_run_that_diverges_goes_back_to_where_it_had_finished(tmp_path, blocks):
    first = train(tmp_path)
    stopped(tmp_path, 10, loop.Diverged, steps=14)
    blocks.clear()
    assert same(train(tmp_path, steps=14, lr=1e-4).checkpoints()[8], first.model) and blocks == [8, 10, 12]


def test_a_task_whose_code_changed_is_another_task(tmp_path):
    def version(answer):
        class Mine(wb.counting.Counting):
            def draw(self, n, generator):
                batch = super().draw(n, generator)
                return wb.Batch(batch.tokens, batch.targets * 0 + answer)

        return Mine(length=16, regions=2)

    assert train(tmp_path, version(0)).record == train(tmp_path, version(0)).record
    with pytest.raises(wb.InputError, match="the task's code"):
        train(tmp_path, version(1))


def test_an_unfinished_version_1_run_resumes(tmp_path, blocks):
    folder = shutil.copytree(RELEASED / "run-1-unfinished", tmp_path / "run")
    settings = {"steps": 40, "block_steps": 5, "batch_size": 8, "grow_at": 0.3, "checkpoints": 0}
    resumed = train(folder, **settings)
    assert blocks == [15, 20, 25, 30, 35] and wb.load(folder).record.format_version == 2
    saved = wb.load(RELEASED / "run-1-unfinished").model
    start, ours, unbroken = (
        torch.cat([weight.detach().flatten() for weight in model.parameters()])
        for model in (saved, resumed.model, train(None, **settings).model)
    )
    # The first steps were taken on another processor, whose rounding has grown since.
    assert (ours - unbroken).norm() < 0.05 * (start - unbroken).norm()


def test_a_version_2_run_still_opens():
    run = wb.load(RELEASED / "run-2")
    assert wb.accuracy(run.model, run.task, 2000) == pytest.approx(run.record.accuracy, abs=0.002)
    assert (run.record.continued_from, list(run.metrics["step"])) == (4, [4, 8])


def outcome(call, file):
    """What a call gives, or None if it is refused; and whether a line complained, naming the file."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        try:
            result, lines = call(), []
        except wb.InputError as error:
            result, lines = None, [str(error)]
    lines += [str(warning.message) for warning in caught]
    for line in lines:
        assert str(file) in line and "\n" not in line
        assert any(remedy in line for remedy in ("again", "restore"))
    return result, bool(lines)


def damaged_copies(source, damage):
    for file in sorted(path for path in source.rglob("[!.]*") if path.is_file()):
        copy = source.with_name("copy")
        shutil.rmtree(copy, ignore_errors=True)
        file = shutil.copytree(source, copy) / file.relative_to(source)
        file.write_bytes(DAMAGE[damage](file.read_bytes()))
        yield copy, file


@pytest.mark.parametrize("damage", DAMAGE)
@pytest.mark.parametrize("finished", [True, False])
def test_each_damaged_file_of_a_run_is_rebuilt_or_named(tmp_path, damage, finished):
    whole = train(tmp_path / "whole")
    intact = wb.load(whole.folder if finished else stopped(tmp_path / "part", at=6), device="cpu")
    for folder, file in damaged_copies(intact.folder, damage):
        run, complained = outcome(lambda folder=folder: wb.load(folder, device="cpu"), file)
        assert (run is None) == (file.name in ("config.json", "model.safetensors"))
        if run is not None:
            assert same(run.model, intact.model)
            assert (
                run.metrics.empty if complained else list(run.metrics["step"]) == list(intact.metrics["step"])
            )
            kept, complained = outcome(run.checkpoints, file)
            assert len(kept) == len(intact.checkpoints()) - complained
            assert all(same(model, intact.checkpoints()[step]) for step, model in kept.items())
        run, _ = outcome(lambda folder=folder: train(folder), file)
        assert (run is None) == (file.name == "config.json")
        if run is not None:
            reloaded, _ = outcome(lambda folder=folder: wb.load(folder, device="cpu"), file)
            assert same(run.model, whole.model) and same(reloaded.model, whole.model)


def sweep(out, text=GRID):
    out.with_name("grid.toml").write_text(text)
    return wb.sweep(out.with_name("grid.toml"), out, device="cpu", diagnosis=False)


@pytest.mark.parametrize("damage", DAMAGE)
def test_each_damaged_file_of_a_sweep_is_rebuilt_or_named(tmp_path, damage, blocks):
    whole = sweep(tmp_path / "whole").table
    for folder, file in damaged_copies(tmp_path / "whole", damage):
        read, _ = outcome(lambda folder=folder: wb.read_sweep(folder), file)
        assert read.table.equals(whole) if read else file.name in ("sweep.json", "results.csv")
        blocks.clear()
        again, _ = outcome(lambda folder=folder: sweep(folder), file)
        assert again.table.drop(columns="seconds").equals(whole.drop(columns="seconds"))
        assert len(blocks) == (file.name in ("config.json", "model.safetensors"))


@pytest.mark.parametrize(
    ("old", "new", "runs"),
    [
        ("d_model = 4", "d_model = [4, 6]", 4),
        ("seeds = [0, 1]", "seeds = [2, 1, 0]", 3),
        ("steps = 4", "steps = 4\nlr = [1e-2, 3e-3]", 4),
        ("batch_size = 4", 'batch_size = 4\ncuda_graph = false\n[[cases]]\nname = "named"', 2),
    ],
)
def test_extending_a_sweep_of_the_release_trains_only_what_is_new(tmp_path, blocks, old, new, runs):
    out = shutil.copytree(RELEASED / "sweep-1-with-runs", tmp_path / "out")
    before = wb.read_sweep(out).table.set_index("run")["accuracy"]
    table = sweep(out, GRID.replace(old, new)).table
    assert list(table["status"]) == ["finished"] * runs and len(blocks) == runs - 2
    assert table.set_index("run")["accuracy"][before.index].equals(before)
    assert sweep(out, GRID.replace(old, new)).table.equals(table) and len(blocks) == runs - 2


def test_reordered_axes_find_each_run_with_its_own_settings(tmp_path, blocks):
    axes = "d_model = [4, 6]", "d_mlp = [6, 4]"
    for order in (axes, axes[::-1]):
        text = GRID.replace("d_model = 4\nd_mlp = 4", "\n".join(order)).replace("[0, 1]", "[0]")
        for row in sweep(tmp_path / "out", text).table.itertuples():
            config = wb.load(tmp_path / "out" / "runs" / row.run).model.cfg
            assert (config.d_model, config.d_mlp) == (row.d_model, row.d_mlp)
    assert len(blocks) == 4


def test_a_deleted_run_is_not_finished_and_is_trained_again(tmp_path, blocks):
    out = shutil.copytree(RELEASED / "sweep-1-with-runs", tmp_path / "out")
    shutil.rmtree(out / "runs" / wb.read_sweep(out).table["run"][0])
    assert list(wb.read_sweep(out).table["status"]) == ["deleted", "finished"]
    assert list(sweep(out).table["status"]) == ["finished"] * 2 and len(blocks) == 1


LARGE_VOCABULARY = """
import resource, torch, workbench as wb

class Shift(wb.Task):
    vocab = property(lambda self: tuple(map(str, range(50_000))))
    n_classes = property(lambda self: 50_000)

    def draw(self, n, generator):
        tokens = torch.randint(50_000, (n, self.length), generator=generator)
        return wb.Batch(tokens, tokens.roll(1, 1))

run = wb.train(Shift(length=32), {"d_model": 32}, {"steps": 2}, device="cpu", progress=False)
print(run.caveat, resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory in Linux's units")
def test_a_vocabulary_of_50000_trains_within_4_gb():
    done = subprocess.run(
        [sys.executable, "-c", LARGE_VOCABULARY], capture_output=True, text=True, check=True
    )
    caveat, kilobytes = done.stdout.split()
    assert caveat == "None" and int(kilobytes) < 4_000_000
