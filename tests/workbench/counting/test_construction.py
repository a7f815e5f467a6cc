import itertools

import pytest
import torch

import workbench as wb
from workbench.counting import Counting, construct, propositions
from workbench.models.kinds import config_for


@pytest.mark.parametrize(
    ("bias", "bos"), [("BoS", True), ("[", True), ("[", False), ("]", False), (None, False)]
)
def test_is_exact_on_every_short_sequence(bias, bos):
    task = Counting(length=8, regions=2, bos=bos)
    texts = []
    for places, bits in itertools.product(
        itertools.combinations(range(8), 4), itertools.product("01", repeat=4)
    ):
        brackets, rest = iter("[][]"), iter(bits)
        texts.append("".join(next(brackets if place in places else rest) for place in range(8)))
    batch = task.encode(texts)
    assert torch.equal(construct(task, bias)(batch.tokens).argmax(-1), batch.targets)


@pytest.mark.parametrize(
    "changes",
    [{}, {"regions": 1, "density": 1.0}, {"length": 128}, {"regions": 9, "length": 20_000, "density": 0.05}],
)
def test_the_bos_version_is_exact_at_any_length_and_number_of_regions(changes):
    task = Counting(length=2000, regions=64)
    assert wb.accuracy(construct(task), task.vary(**changes), 2) == 1


def test_the_largest_count_of_the_longest_task_is_exact():
    task = Counting(length=65_536, regions=1)
    for count in (task.max_count, task.max_count - 1):
        assert construct(task)(task.encode("[" + "1" * count + "]").tokens).argmax(-1).item() == count


def test_a_bracket_bias_counts_four_thirds_too_high_with_three_regions(task):
    batch = task.vary(regions=3).sample(100)
    expected = (batch.targets[:, :3] * 4 / 3).round().clamp(max=task.max_count)
    assert torch.equal(construct(task, "]")(batch.tokens).argmax(-1)[:, :3], expected.long())


def test_a_zero_bias_is_approximate_and_fails_at_another_length(task):
    model = construct(task, "0")
    assert 0.6 < wb.accuracy(model, task, 300) < 0.95
    assert wb.accuracy(model, task.vary(length=80), 300) < 0.3


@pytest.mark.parametrize(
    ("settings", "bias", "cause"),
    [
        ({}, "bos", "unknown bias token"),
        ({}, "1", "unknown bias token"),
        ({"bos": False}, "BoS", "hold none"),
        ({"density": 1}, "0", "hold none"),
        ({}, {"]": -1}, "positive shares"),
        ({}, ["]", "["], "each of the 4 regions"),
        ({"regions": 65}, "]", "up to 64 regions"),
    ],
)
def test_an_impossible_construction_gets_one_line(settings, bias, cause):
    with pytest.raises(wb.InputError, match=cause):
        construct(Counting(**settings), bias)


def test_each_half_of_the_construction_holds_alone(task):
    assert propositions.solves_given_regions(task) == 1
    assert propositions.region_code_error(task) < 1e-12


def test_only_a_bidirectional_model_without_positions_ignores_a_shuffle(task):
    blind = propositions.under_shuffling(config_for(task, {"causal": False}).build(seed=0), task)
    assert blind["largest_probability_change"] < 1e-5
    assert blind["counts_changed"] > 0.6
    exact = propositions.under_shuffling(construct(task), task)
    assert (exact["followed"], blind["followed"]) == (1, 0)
    assert exact["answers_changed"] == exact["counts_changed"]


def test_wider_position_codes_imitate_a_causal_mask_better():
    errors = propositions.causal_imitation(8).set_index("width")
    assert errors.score_error.is_monotonic_decreasing
    assert errors.score_error[4] > 1e-3 > errors.score_error[8]
    assert errors.pattern_error[1] > 0.1 > 0.01 > errors.pattern_error[8]
