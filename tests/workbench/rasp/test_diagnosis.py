import json

import pytest
import torch

import workbench as wb
from workbench import rasp as r
from workbench.rasp.diagnosis import measure
from workbench.rasp.diagnosis.heads import overlap

SAME, EARLIER = r.select(r.tokens, r.tokens, "=="), r.select(r.indices, r.indices, "<")
SPLIT_HISTOGRAM = r.selector_width(SAME & EARLIER) + r.selector_width(SAME & ~EARLIER)


def compiled(name):
    return r.compile(r.library.PROGRAMS[name], r.library.BRACKETS.get(name, "abcd"), 6)


@pytest.mark.parametrize("name", r.library.PROGRAMS)
def test_accepts_a_compiled_models_own_program(name):
    own = compiled(name)
    found = r.check(own.model, own.task, n=400)
    assert (found.accepted, found.mechanism) == (True, "the program")
    assert found.heads.layer.equals(found.heads.program_layer)
    assert len(found.swaps) > 0
    assert (found.swaps.followed > found.swaps.random).all()
    assert [found.heads.overlap.min(), found.swaps.followed.min()] == pytest.approx([1, 1], abs=0.01)


@pytest.mark.parametrize("causal", [False, True])
def test_accepts_a_users_program_with_means_and_defaults(causal):
    own = r.compile(r.aggregate(EARLIER, r.tokens, default=1) > r.tokens, [0, 1, 2.5], 8, causal=causal)
    found = r.check(own.model, own.task, n=400)
    assert found.accepted
    assert len(found.swaps) == 1


@pytest.mark.parametrize(
    ("name", "rival"), [("sort", "reverse"), ("reverse", "sort"), ("histogram", "double_histogram")]
)
def test_rejects_another_program(name, rival):
    own = compiled(name)
    found = r.check(own.model, own.task, rival, n=400)
    assert found.mechanism == "not the program"
    assert not found.heads.passed.all()
    assert not found.swaps.passed.all()


def test_the_forecast_is_that_of_the_program_under_test():
    own = compiled("sort")
    typed = own.task.encode(["cab", "d"])
    forecast = r.check(own.model, own.task, "reverse", n=200).predict(typed.tokens, typed.mask)
    assert forecast.tolist() == [[-100, 1, 0, 2], [-100, 3, -100, -100]]


@pytest.mark.parametrize("order", [1, -1])
def test_tells_apart_programs_with_the_same_answers(order):
    program, rival = [r.library.histogram, SPLIT_HISTOGRAM][::order]
    own = r.compile(program, "abc", 8)
    found = r.check(own.model, own.task, rival, n=400)
    assert (found.agreement, found.accepted) == (1, False)
    assert not found.heads.passed.any()


def test_a_variable_that_is_computed_but_unused_fails_only_the_swap():
    count = r.selector_width(SAME).named("count")
    used = r.zip_map(lambda count, other: count > 1, count, SPLIT_HISTOGRAM)
    unused = r.zip_map(lambda count, other: other > 1, count, SPLIT_HISTOGRAM)
    own = r.compile(unused, "abcd", 6)
    found = r.check(own.model, own.task, used, n=400)
    assert found.agreement == 1
    assert found.heads.set_index("selector").passed["count"]
    assert found.decoding.set_index("variable").passed["count"]
    assert not found.swaps.set_index("variable").passed["count"]


def test_an_untrained_model_shows_nothing():
    task = r.Rasp(program="sort", length=8)
    model = wb.TransformerConfig(**task.default_model(), **task.model_shape()).build(seed=1)
    found = wb.diagnose(model, task)
    assert found.mechanism == "undetermined"
    assert not found.scores.passed.any()


def test_overlap_by_hand():
    selected = torch.tensor([[[True, True, False], [False, False, False]]])
    pattern = torch.tensor([[[[0.1, 0.3, 0.1], [1.0, 0.0, 0.0]]]])
    assert overlap(pattern, selected).item() == pytest.approx(0.2 + 0.5)


def test_forecast_json_columns_and_figure():
    own = compiled("reverse")
    found, batch = wb.diagnose(own.model, own.task), own.task.sample(20)
    assert torch.equal(found.predict(batch.tokens, batch.mask), batch.targets)
    assert json.loads(json.dumps(found.to_json(), allow_nan=False))["heads"][1]["layer"] == 1
    assert measure(own.model, own.task)["swaps_followed"] == 1
    assert "reverse is accepted" in found.plot().layout.title.text


def test_a_program_without_heads_is_judged_by_its_answers():
    own = r.compile(r.tokens.map(str.upper), "ab", 4)
    found = r.check(own.model, own.task, n=200)
    assert found.accepted
    assert "0 of 0" in found.plot().layout.title.text
    assert not r.check(own.model, own.task, r.tokens, n=200).accepted


def test_equal_answers_of_two_types_are_told_apart_only_where_the_task_does():
    own = r.compile(r.tokens, [1, True], 4)
    assert r.check(own.model, own.task, r.tokens.named("copy"), n=200).agreement == 1
    own = r.compile(r.tokens, [0, 1], 4)
    assert r.check(own.model, own.task, r.tokens > 0, n=200).agreement == 1


def test_a_model_of_another_task_is_an_error():
    with pytest.raises(wb.InputError, match="model's own task"):
        r.check(compiled("histogram").model, compiled("sort").task)
