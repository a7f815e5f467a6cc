"""`find_failures` on models whose mistakes are planted, and on ones that make none or make them at random."""

import json
import math

import pandas as pd
import pytest
import torch
from torch import nn
from torch.nn.functional import one_hot, pad

import workbench as wb
from workbench.failures.predictor import Match


class Planted(nn.Module):
    """Answers by a function of the tokens, and counts those that it reads."""

    def __init__(self, answer, n_classes=2):
        super().__init__()
        self.answer, self.n_classes, self.scale, self.read = (
            answer,
            n_classes,
            nn.Parameter(torch.ones(())),
            0,
        )

    def forward(self, tokens):
        self.read += tokens.numel()
        return self.scale * one_hot(self.answer(tokens).long(), self.n_classes)


class Unlabelled(wb.Task):
    """Is it a palindrome?"""

    length: int = 10
    vocab, n_classes = (*"abcdefg", "<i>"), 2

    def draw(self, n, generator):
        half, other = torch.randint(8, (2, n, self.length // 2), generator=generator)
        redrawn = torch.rand(n, self.length // 2, generator=generator) < 0.25
        return self._answered(torch.cat([half, other.where(redrawn, half.flip(1))], 1))

    def _answered(self, tokens):
        return wb.Batch(tokens, (tokens == tokens.flip(1)).all(1, keepdim=True).long())

    def shifts(self):
        return {}


class Mirror(Unlabelled):
    def label(self, tokens, mask=None):
        return self._answered(tokens)


def skipping(*places):
    checked = [at for at in range(5, 10) if at not in places]
    return Planted(lambda x: (x == x.flip(1))[:, checked].all(1, keepdim=True))


def assert_sound(found, model, task):
    batch = found.examples
    assert len(batch) and task.label(batch.tokens, batch.mask).targets.equal(batch.targets)
    assert ((task.answer(model, batch) != batch.targets) & (batch.targets != -100)).any(1).all()
    assert task.decode(batch) == found.table["input"][: len(batch)].tolist()


@pytest.fixture(scope="module")
def mirror():
    model = skipping(7)
    return model, wb.find_failures(model, Mirror(), effort=0.1)


def test_the_unchecked_position_is_the_rule(mirror):
    (rule,) = mirror[1].rules
    assert rule.text == "the only mismatch is at position 7"
    assert (rule.coverage, rule.rate, rule.otherwise) == (1, 1, 0)


def test_the_rate_holds_the_exact_one(mirror):
    differs, rate = 0.25 * 7 / 8, mirror[1].rate
    assert rate.low < differs * (1 - differs) ** 4 < rate.high < 1.3 * rate.low
    assert not rate.is_upper_bound


def test_examples_fail_and_the_first_is_as_simple_as_can_be(mirror):
    model, found = mirror
    assert_sound(found, model, Mirror())
    assert sorted(found.examples.tokens[0].tolist()) == [0] * 9 + [1]
    assert found.table.iloc[0][["right", "answer", "shrunk"]].tolist() == ["0", "1", True]


def test_predict_gives_the_mistakes_without_the_model(mirror):
    (model, found), batch = mirror, Mirror().sample(2000, seed=5)
    answers, read = model(batch.tokens).argmax(-1), model.read
    assert min(Match.of(batch.targets, answers, found.predict(batch.tokens))) > 0.98
    assert min(found.predictor.match) > 0.98
    assert model.read == read


def test_both_figures_of_a_match_can_fall():
    truth, answers = torch.tensor([0, 0, 0, 0, -100]), torch.tensor([1, 2, 0, 0, 1])
    assert Match.of(truth, answers, torch.tensor([1, 1, 1, 1, 0])) == (0.5, 0.5)


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [
        ([[0.5] * 10], "whole numbers"),
        ([[8] * 10], "from 0 to 7"),
        ([[-1] * 10], "from 0 to 7"),
        ([[]], "shape"),
    ],
)
def test_predict_refuses_what_is_no_input(mirror, tokens, cause):
    with pytest.raises(wb.InputError, match=cause):
        mirror[1].predict(torch.tensor(tokens))


def test_a_prediction_past_the_recorded_lengths_is_said_to_be_unchecked(mirror):
    with pytest.warns(UserWarning, match="up to 10 tokens"):
        mirror[1].predict(torch.zeros(1, 12).long())


def test_failures_are_grouped_by_cause():
    found = wb.find_failures(skipping(5, 8), Mirror(), effort=0.1)
    for at in (5, 8):
        rows = found.table.index[found.table["cause"] == f"the only mismatch is at position {at}"]
        tokens = found.examples.tokens[torch.tensor(rows)]
        assert len(rows) > 5
        assert {tuple(row.nonzero()[:, 0].tolist()) for row in tokens != tokens.flip(1)} == {(9 - at, at)}


def test_an_exact_model_has_no_failure_and_an_upper_bound():
    task = wb.automata.Simulation("C3", 12)
    found = wb.find_failures(wb.automata.construct(task.automaton, "scan", 12), task, effort=0.02)
    assert (len(found.examples), found.rules, len(found.table)) == (0, (), 0)
    assert found.rate.is_upper_bound
    assert found.rate == pytest.approx(1 - 0.025 ** (1 / found.rate.sequences))
    batch = task.sample(20, seed=3)
    assert found.predict(batch.tokens).equal(batch.targets)
    assert "No failure" in str(found) and found.plot().data


@pytest.mark.parametrize("seed", range(3))
def test_mistakes_with_no_pattern_get_no_rule(seed):
    weights = torch.randint(2**30, (10,), generator=torch.Generator().manual_seed(seed))

    def answer(x):
        return ((x == x.flip(1)).all(1) ^ ((x * weights).sum(1) % 10_007 < 1000))[:, None]

    found = wb.find_failures(Planted(answer), Mirror(), seed=seed, effort=0.1)
    assert found.rules == ()
    assert set(found.table["cause"]) == {"other"}


def test_without_label_it_only_samples_and_says_so():
    found = wb.find_failures(skipping(7), Unlabelled(), effort=0.1)
    assert "only sampled" in str(found) and "`label(tokens, mask)`" in found.method
    assert not found.table["shrunk"].any()
    assert found.rules[0].text == "the only mismatch is at position 7"
    with pytest.raises(wb.InputError, match="has no `label"):
        found.predict(found.examples.tokens)


def test_one_target_without_an_axis_comes_back_without_one():
    class Flat(Mirror):
        def _answered(self, tokens):
            return wb.Batch(tokens, (tokens == tokens.flip(1)).all(1).long())

    model = Planted(lambda x: (x == x.flip(1))[:, 6:].all(1))
    found = wb.find_failures(model, Flat(), effort=0.05)
    assert found.predict(found.examples.tokens[-20:]).tolist() == [1] * 20
    assert found.examples.targets.tolist() == [0] * len(found.examples)


def test_a_label_that_contradicts_draw_is_not_trusted():
    class Contrary(Unlabelled):
        def label(self, tokens, mask=None):
            return wb.Batch(tokens, 1 - self._answered(tokens).targets)

    found = wb.find_failures(skipping(), Contrary(), effort=0.02)
    assert len(found.examples) == 0
    assert "does not give back" in found.method


class Largest(wb.Task):
    """The largest of some distinct values, asked for with `?`. `label` raises on anything else."""

    length: int = 5
    values: int = 30

    @property
    def vocab(self):
        return (*map(str, range(self.values)), "?")

    @property
    def n_classes(self):
        return self.values

    def draw(self, n, generator):
        values = torch.rand(n, self.values, generator=generator).argsort(1)[:, : self.length]
        return self.label(pad(values, (0, 1), value=self.values))

    def label(self, tokens, mask=None):
        if (tokens.sort().values.diff() == 0).any():
            raise RuntimeError("a value is repeated")
        return wb.Batch(tokens, tokens[:, :-1].amax(1, keepdim=True))

    def shifts(self):
        return {}


class NeedsALargeValue(nn.Module):
    """Its lead shrinks with the values' sum, and is negative below a threshold."""

    def __init__(self, threshold, values=30):
        super().__init__()
        self.threshold, self.values = nn.Parameter(torch.tensor(float(threshold))), values

    def forward(self, tokens):
        lead = tokens[:, :-1].sum(1, keepdim=True) - self.threshold
        largest = tokens[:, :-1].amax(1, keepdim=True).clamp(max=self.values - 1)
        return one_hot(largest, self.values) * lead[..., None] / 10


def test_climbing_finds_what_sampling_misses_through_allowed_inputs_only():
    model, task = NeedsALargeValue(11.5), Largest()
    found = wb.find_failures(model, task, effort=0.1)
    assert found.searched[["failed"]].sum().item() == 0 < found.searched["edited"][0]
    assert_sound(found, model, task)
    assert (found.examples.tokens[:, -1] == 30).all()
    assert sorted(found.examples.tokens[0, :-1].tolist()) == [0, 1, 2, 3, 4]


def test_a_small_task_is_tried_in_full():
    model, task = NeedsALargeValue(4.5, values=12), Largest(length=2, values=12)
    found = wb.find_failures(model, task)
    expected = {(a, b) for a in range(12) for b in range(12) if a != b and a + b <= 4}
    assert {tuple(row[:2]) for row in found.examples.tokens.tolist()} == expected
    assert found.method.startswith("All 132 allowed inputs")


class Count(wb.Task):
    """Whether the ones so far are odd, in inputs of any length, padded on one side."""

    length: int = 12
    left: bool = False
    vocab, n_classes = ("0", "1"), 2

    def draw(self, n, generator):
        mask = torch.arange(self.length) < torch.randint(2, self.length + 1, (n, 1), generator=generator)
        tokens = torch.randint(2, (n, self.length), generator=generator)
        return self.label(tokens, mask.flip(1) if self.left else mask)

    def label(self, tokens, mask=None):
        real = torch.ones_like(tokens).bool() if mask is None else mask
        return wb.Batch(tokens, ((tokens * real).cumsum(1) % 2).where(real, -100), mask=mask)


@pytest.mark.parametrize("left", [False, True])
def test_padding_changes_no_rule_example_or_prediction(left):
    model, task = Planted(lambda x: x.cumsum(1).clamp(max=4) % 2), Count(left=left)
    found = wb.find_failures(model, task, effort=0.03)
    assert "the number of `1`s so far is 5" in found.rules[0].text and found.rules[0].rate == 1
    assert found.table["input"][0] == "1 1 1 1 1" and found.table["position"][0] == 4
    assert_sound(found, model, task)
    batch = Count(left=not left).sample(200, seed=4)
    assert found.predict(batch.tokens, batch.mask).equal(task.answer(model, batch).where(batch.mask, -100))


def test_a_failure_that_only_a_shift_reaches():
    model, task = Planted(lambda x: x.cumsum(1) % 2 * (torch.arange(x.shape[1]) < 14)), Count()
    found = wb.find_failures(model, task, effort=0.03)
    assert found.rate.is_upper_bound and "no shift" not in set(found.table["shift"])
    assert found.rules[0].text == "the answer is at position 14 or later, and the right answer is `1`"
    assert_sound(found, model, task)


class Reverse(wb.Completion):
    length: int = 4
    symbols = "abc"

    def prompt(self, rng):
        return rng.choices(self.symbols, k=rng.randint(1, self.length))

    def solve(self, prompt):
        return prompt[::-1]


ROWS = pd.DataFrame(
    [(f"{a} {b}", str(max(a, b))) for a in range(9) for b in range(9)], columns=["input", "output"]
)
TASKS = {
    "completion": Reverse,
    "examples": lambda: wb.Examples(ROWS, answer="class"),
    "counting": lambda: wb.counting.Counting(length=16, regions=2),
    "dyck": lambda: wb.automata.Simulation("dyck", 8),
    "scratchpad": lambda: wb.automata.Simulation("C3", 6, scratchpad=True),
    "rasp": lambda: wb.rasp.Rasp(program="reverse", length=5),
    "binding": lambda: wb.binding.Binding(operation="reverse", length=4),
}


@pytest.mark.parametrize("name", TASKS)
def test_on_every_kind_of_task_examples_are_allowed_and_fail(name):
    task = TASKS[name]()
    model = wb.train(task, recipe={"steps": 20}, progress=False).model
    found = wb.find_failures(model, task, effort=0.01)
    batch, own = found.examples, torch.tensor((found.table["shift"] == "no shift").to_numpy())
    again = task.relabel(batch.tokens, batch.mask).targets
    assert own.any() and again.equal(batch.targets[:, : again.shape[1]])
    assert ((task.answer(model, batch) != batch.targets) & (batch.targets != -100)).any(1).all()
    assert found.rate == pytest.approx(1 - wb.accuracy(model, task, whole=True), abs=0.15)
    fresh = task.sample(64, seed=9)
    scored = fresh.targets != -100
    agreement = (found.predict(fresh.tokens, fresh.mask) == task.answer(model, fresh))[scored].float().mean()
    assert agreement > wb.accuracy(model, task) - 0.1


def test_a_diagnosis_shows_the_examples_with_both_answers(tmp_path):
    found = wb.diagnose(skipping(7), Mirror(), effort=0.2)
    facts = json.loads(json.dumps(found.to_json(), allow_nan=False))["results"]["failures"]
    assert facts["rules"][0]["text"] == "the only mismatch is at position 7"
    assert math.isclose(facts["rate"]["value"], found.results["failures"].rate)
    (shown,) = (
        item
        for item in found.results["failures"].items()
        if hasattr(item, "data") and not hasattr(item, "plot")
    )
    assert shown.data.iloc[0][["right answer", "model's answer", "cause"]].tolist() == ["0", "1", "rule 1"]
    batch = found.results["failures"].examples
    assert (found.predict(batch.tokens) == 1).float().mean() > 0.95
