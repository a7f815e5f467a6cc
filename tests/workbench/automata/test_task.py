import pytest
import torch

from workbench.automata import Simulation, from_table, load
from workbench.errors import InputError
from workbench.task import UNSCORED, accuracy
from workbench.training.loop import train
from workbench.training.runs import load_run


def stepwise(automaton, symbols):
    state, states = automaton.start, []
    for symbol in symbols:
        states.append(state := automaton.table[state][symbol])
    return states


@pytest.mark.parametrize("name", ["parity", "grid9", "flipflop", "Q8", "S5", "S4-all", "dyck", "C2xS3"])
@pytest.mark.parametrize("length", [1, 13, 40])
def test_targets_are_the_states_of_a_plain_loop(name, length):
    task = Simulation(name, length)
    batch = task.sample(20, seed=length)
    assert batch.targets.tolist() == [stepwise(task.automaton, row) for row in batch.tokens.tolist()]
    assert batch.latents["state"].equal(batch.targets)


def test_the_published_test_vector_of_s5():
    assert Simulation("S5").encode(["1 2 1 0 2"]).targets.tolist() == [[33, 57, 40, 40, 82]]


def test_a_one_symbol_automaton_starts_where_it_is_told():
    task = Simulation(from_table([[1], [2], [0]], start=2), length=30)
    assert task.sample(1).targets[0].tolist() == [0, 1, 2] * 10


@pytest.mark.parametrize(
    ("name", "given", "expected"),
    [("flipflop", None, [0.5, 0.25, 0.25]), ("S3", [0.1, 0.9, 0], [0.1, 0.9, 0]), ("C3", [0, 1], [0, 1])],
)
def test_symbols_come_with_their_probabilities(name, given, expected):
    tokens = Simulation(name, probabilities=given).sample(500).tokens
    shares = tokens.flatten().bincount(minlength=len(expected)) / tokens.numel()
    assert shares.tolist() == pytest.approx(expected, abs=0.01)
    assert [share == 0 for share in shares] == [p == 0 for p in expected]


@pytest.mark.parametrize("probabilities", [None, [0.5, 0.5, 0, 0]])
def test_dyck_makes_only_legal_moves(probabilities):
    task = Simulation("dyck", probabilities=probabilities)
    assert (task.sample(200).targets != task.automaton.sink).all()


def test_latents_of_s3():
    task = Simulation("S3", length=12)
    batch = task.sample(50)
    counts = torch.stack([(batch.tokens == symbol).cumsum(1) for symbol in range(3)], -1)
    assert batch.latents["counts"].equal(counts.float())
    # The rotation of three points is even, and the swap is odd.
    assert batch.latents["abelian"].equal(counts[..., 2] % 2)
    pairs = torch.stack([batch.latents["element"], batch.targets], -1).flatten(0, 1).unique(dim=0)
    assert len(pairs) == len(pairs[:, 0].unique()) == 6


@pytest.mark.parametrize(
    ("name", "labels", "text", "expected"),
    [
        ("C4", "start", "1 1 1 1 0 1", [0, 0, 0, 1, 1, 0]),
        ("grid3", "wall", "0 1 1 1 0", [1, 0, 1, 1, 0]),
        ("S3", "first", "1 1 2", [1, 2, 0]),
        ("dyck", "accepting", "( [ ] )", [0, 0, 0, 1]),
        ("dyck", "output", "( [ ] )", [0, 1, 0, 2]),
        ("C3", [1, 1, 0], "1 1 1", [1, 0, 1]),
    ],
)
def test_indirect_labels(name, labels, text, expected):
    assert Simulation(name, labels=labels).encode([text]).targets.tolist() == [expected]


def test_only_training_misses_sparse_labels():
    task = Simulation("C3", label_probability=0.25)
    shown = task.for_training().vary(length=50).sample(400)
    kept = shown.targets != UNSCORED
    assert kept.float().mean() == pytest.approx(0.25, abs=0.01)
    assert shown.targets[kept].equal(shown.latents["state"][kept])
    assert (task.sample(10).targets != UNSCORED).all()


def test_a_scratchpad_follows_each_symbol_with_its_state():
    batch = Simulation("parity", scratchpad=True).encode(["1 0 1", "1"])
    assert batch.tokens[0].tolist() == [1, 3, 0, 3, 1, 2]
    assert batch.targets.tolist() == [[1, UNSCORED, 1, UNSCORED, 0, UNSCORED], [1] + [UNSCORED] * 5]
    assert batch.latents["state"][0].tolist() == [1, 1, 1, 1, 0, 0]


@pytest.mark.parametrize("kind", ["transformer", "gru"])
def test_scratchpad_answers_never_see_the_true_states(kind):
    task = Simulation("C3", length=6, scratchpad=True)
    model = train(task, {"kind": kind}, {"steps": 1}, progress=False, device="cpu").model
    batch = task.sample(30, device="cpu")
    written = batch.tokens.clone()
    for place in range(1, 12, 2):
        written[:, place] = 2 + model(written[:, :place])[:, -1].argmax(-1)
    assert task.answer(model, batch)[:, ::2].equal(written[:, 1::2] - 2)


def test_a_run_keeps_its_automaton(tmp_path):
    task = Simulation(from_table([[0, 1], [1, 0]], states=["<a>", "b"]), length=4)
    run = train(task, {"n_layers": 1}, {"steps": 200, "warmup": 10}, out=tmp_path, progress=False)
    loaded = load_run(tmp_path, Simulation)
    assert loaded.task == task
    assert accuracy(loaded.model, loaded.task) == run.record.accuracy == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"probabilities": [0.5, 0.6]}, "sum to 1"),
        ({"probabilities": [1]}, "2 non-negative"),
        ({"probabilities": []}, "2 non-negative"),
        ({"labels": "wal"}, "did you mean 'wall'"),
        ({"labels": "output"}, "no outputs"),
        ({"labels": "wall"}, "same for every state"),
        ({"labels": [0, 1]}, "each of the 3 states"),
        ({"scratchpad": True, "label_probability": 0.5}, "scratchpad"),
        ({"length": 0}, "length"),
    ],
)
def test_bad_settings_are_named(settings, cause):
    with pytest.raises(InputError, match=cause):
        Simulation(load("C3"), **settings)


def test_vary_keeps_the_shape_of_the_model():
    with pytest.raises(InputError, match="changes the tokens or classes"):
        Simulation("C3").vary(labels="start")
