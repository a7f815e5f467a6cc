import pytest
import torch

import workbench as wb
from workbench import rasp as r
from workbench.rasp.random_programs import Generator, outcome
from workbench.rasp.values import identity

SO_FAR = r.select(r.indices, r.indices, "<=")


def assert_labels_are_the_interpreters(task, n):
    batch, symbols = task.sample(n, device="cpu"), list(task.symbols)
    for row in range(n):
        real = batch.mask[row, 1:]
        text = [symbols[token] for token in batch.tokens[row, 1:][real]]
        targets = batch.targets[row, 1:][real].tolist()
        wanted = outcome(task.definition, text, task.causal)
        assert wanted == (None if set(targets) == {-100} else [identity(task.classes[c]) for c in targets])
    assert (batch.targets[~batch.mask] == -100).all()


@pytest.mark.parametrize("name", r.library.PROGRAMS)
def test_library_labels(name):
    assert_labels_are_the_interpreters(r.Rasp(program=name, length=16), 40)


def test_labels_of_random_programs():
    for seed in range(60):
        generator = Generator(seed)
        program = generator.program()
        try:
            task = r.Rasp(program=program, symbols=generator.vocab, length=4, causal=generator.causal)
        except wb.InputError:
            with pytest.raises(r.Refused):
                r.compile(program, generator.vocab, 4)
        else:
            assert_labels_are_the_interpreters(task, 15)


def test_variables_are_latents():
    task = r.Rasp(program="sort")
    batch = task.encode(["cabc", "BoS b"])
    assert [task.values("rank")[code] for code in batch.latents["rank"][0, 1:]] == [2, 0, 1, 3]
    assert batch.latents["rank"][1].tolist() == [-100, 0, -100, -100, -100]


def test_a_compiled_model_solves_its_task():
    task = r.Rasp(program="double_histogram", length=8)
    assert wb.accuracy(r.compile(task.definition, task.symbols, 8).model, task, n=200) == 1


@pytest.mark.parametrize("name", ["dyck1", "dyck2"])
def test_every_verdict_is_common_late_in_a_bracket_sequence(name):
    last = r.Rasp(program=name, length=12, min_length=12).sample(2000).targets[:, -1]
    assert last.bincount(minlength=3).min() > 100


def test_a_compiled_dyck_model_gets_the_same_walks():
    own, task = r.compile(r.library.dyck1, "()", 6).task, r.Rasp(program="dyck1", length=6)
    assert torch.equal(own.sample(50).tokens, task.sample(50).tokens)


def test_varying_keeps_the_classes():
    task = r.Rasp(program="histogram", length=10)
    assert task.vary(length=3).n_classes == task.n_classes == 11
    assert task.vary(length=3).sample(4).tokens.shape == (4, 4)


def test_each_shift_has_one_length_that_the_model_has_positions_for():
    shifts = r.Rasp(program="histogram", length=6, max_length=10).shifts()
    lengths = {name: set((task.sample(50).mask.sum(1) - 1).tolist()) for name, task in shifts.items()}
    assert lengths == {f"length {n}": {n} for n in (1, 3, 6, 10)}


@pytest.mark.parametrize("typed", ["dyck1", "Dyck-1", "DYCK_1"])
def test_names_as_people_type_them(typed):
    task = r.Rasp(program=typed)
    assert task == r.Rasp(program=r.library.dyck1) == r.Rasp(**task.model_dump(mode="json"))


def test_a_users_program_trains_saves_and_loads(tmp_path):
    def share_of(letter):
        return r.Rasp(program=r.aggregate(SO_FAR, r.tokens.map(lambda token: token == letter)), length=4)

    task, options = share_of("a"), {"recipe": {"steps": 2}, "out": tmp_path, "progress": False}
    run = wb.train(task, **options)
    assert wb.accuracy(wb.load(tmp_path, task=task).model, task) == run.record.accuracy
    assert wb.train(share_of("a"), **options).record == run.record
    with pytest.raises(wb.InputError, match=r"load\(run, task=\.\.\.\)"):
        wb.load(tmp_path)
    with pytest.raises(wb.InputError, match="program"):
        wb.train(share_of("b"), **options)


def test_supervision_asks_for_the_compiled_models_attention():
    task = r.Rasp(program="sort", length=6, supervision=2.0)
    batch, model = task.sample(32), r.compile(task.definition, task.symbols, 6).model
    assert task.forward(model, batch)[1].item() == pytest.approx(0, abs=1e-5)
    assert task.forward(model.cfg.build(seed=0), batch)[1] > 1


@pytest.mark.slow
def test_supervision_pulls_attention_to_the_selector():
    def overlap(supervision):
        task = r.Rasp(program="reverse", length=6, supervision=supervision)
        recipe = {"steps": 120, "batch_size": 32, "warmup": 10}
        run = wb.train(task, {"d_model": 32, "d_mlp": 32}, recipe, progress=False)
        return r.check(run.model, task, n=200).heads.overlap.mean()

    assert overlap(5.0) > overlap(0.0) + 0.03


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: r.Rasp(program="revers"), "did you mean 'reverse'"),
        (lambda: r.Rasp(program=SO_FAR), "program"),
        (lambda: r.Rasp(program="reverse", symbols=[1, "1"]), "spelled differently"),
        (lambda: r.Rasp(program="sort", symbols=""), "empty"),
        (lambda: r.Rasp(program="sort").vary(length=20), "max_length of 12"),
        (lambda: r.Rasp(program="sort").vary(symbols="xy"), "tokens or classes"),
        (lambda: r.Rasp(program="sort").encode(["abz"]), "unknown token"),
        (lambda: r.Rasp(program="sort").encode(["a" * 13]), "max_length is 12"),
        (lambda: r.Rasp(program="sort").label(torch.tensor([[0, 1]])), "must be BoS"),
        (lambda: r.Rasp(program="sort").values("rnak"), "did you mean 'rank'"),
        (lambda: wb.train(r.Rasp(program="sort", supervision=1), {"n_heads": 1}, progress=False), "2 heads"),
    ],
)
def test_mistakes_are_named(mistake, message):
    with pytest.raises(wb.InputError, match=message):
        mistake()
