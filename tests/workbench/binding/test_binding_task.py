import pytest
import torch

import workbench as wb
from workbench.binding import Binding, construct

ORACLES = {
    "copy": list,
    "reverse": lambda digits: digits[::-1],
    "sort": sorted,
    "interleave": lambda digits: [d for pair in zip(digits, digits[::-1], strict=True) for d in pair][
        : len(digits)
    ],
}


def rows(values, mask):
    return [tuple(row[kept].tolist()) for row, kept in zip(values, mask, strict=True)]


def split(name, length=6):
    batch = Binding(operation="copy", length=length).sequences(name)
    return {tuple(row) for row in batch.tokens.where(batch.mask, -1).tolist()}


def unpadded(sequences):
    return {tuple(digit for digit in row if digit >= 0) for row in sequences}


@pytest.mark.parametrize("operation", ORACLES)
def test_answers_match_plain_python(operation):
    batch = Binding(operation=operation).sample(300, device="cpu")
    expected = [tuple(ORACLES[operation](list(row))) for row in rows(batch.tokens, batch.mask)]
    assert rows(batch.targets, batch.targets != -100) == expected


def test_the_splits_are_distinct_sequences_in_the_published_numbers():
    train, validation, test = (split(name) for name in ("train", "validation", "test"))
    assert (len(train), len(validation), len(test)) == (40_000, 5_000, 5_000)
    assert len(train | validation | test) == 50_000


def test_training_at_any_length_never_draws_a_scored_sequence():
    task = Binding(operation="copy")
    test, scored = unpadded(split("test")), task.sample(200, device="cpu")
    assert set(rows(scored.tokens, scored.mask)) <= test
    for length in (2, 4, 6):
        drawn = task.for_training().vary(length=length).sample(2000, device="cpu")
        assert not set(rows(drawn.tokens, drawn.mask)) & test


def test_each_shift_has_one_length():
    shifts = Binding(operation="copy").shifts()
    lengths = {name: set(task.sample(200).mask.sum(1).tolist()) for name, task in shifts.items()}
    assert lengths == {f"length {n}": {n} for n in (3, 7, 12)}


def test_the_shortest_length_is_recorded_only_where_it_is_set():
    assert Binding(operation="copy").model_dump() == {"length": 6, "operation": "copy", "split": "test"}
    task = Binding(operation="copy", min_length=3)
    assert Binding(**task.model_dump(mode="json")) == task


def test_typed_sequences():
    batch = Binding(operation="interleave").encode(["3,1,4,2", "50 7"], device="cpu")
    assert batch.targets.tolist() == [[3, 2, 1, 4], [5, 7, 0, -100]]
    assert batch.latents["from_start"].tolist() == [[0, 1, 2, 3], [0, 1, 2, -100]]
    assert batch.latents["from_end"].tolist() == [[3, 2, 1, 0], [2, 1, 0, -100]]


@pytest.mark.parametrize(
    ("use", "message"),
    [
        (lambda: Binding(operation="shuffle"), "'copy', 'reverse', 'sort' or 'interleave'"),
        (lambda: Binding(operation="copy", length=17), "16"),
        (lambda: Binding(operation="copy", min_length=7), "more than the length"),
        (lambda: Binding(operation="copy").encode(["1234567"]), "7 digits"),
        (lambda: Binding(operation="copy").encode(["1 x"]), "unknown token 'x'"),
        (lambda: Binding(operation="copy").sequences("dev"), "'validation'"),
        (lambda: construct(Binding(operation="sort")), "copy and reverse"),
    ],
)
def test_bad_input_is_named(use, message):
    with pytest.raises(wb.InputError, match=message):
        use()


@pytest.mark.parametrize("operation", ["copy", "reverse"])
@pytest.mark.parametrize("length", [2, 6, 16])
def test_constructions_are_exact(operation, length):
    task = Binding(operation=operation, length=length)
    assert wb.accuracy(construct(task), task, 300, whole=True) == 1


@pytest.mark.parametrize(("operation", "units"), [("copy", [3, 11, 24]), ("reverse", [4, 11, 23])])
def test_a_construction_holds_a_one_hot_tensor_product(operation, units):
    model = construct(Binding(operation=operation), device="cpu")
    state = model.states(torch.tensor([[3, 1, 4]]))[0, -1]
    assert (state > 0.5).nonzero()[:, 0].tolist() == units


@pytest.mark.parametrize("name", [*ORACLES, "reverse-transformer"])
def test_shipped_models_get_whole_unseen_sequences_right(name):
    run = wb.load(f"binding-{name}")
    assert run.task.split == "test"
    assert wb.accuracy(run.model, run.task, whole=True) >= 0.99


@pytest.mark.slow
def test_a_gru_learns_to_reverse():
    task = Binding(operation="reverse", length=3)
    run = wb.train(task, recipe={"steps": 250, "lr": 0.01, "warmup": 10}, progress=False)
    assert run.record.accuracy > 0.95
