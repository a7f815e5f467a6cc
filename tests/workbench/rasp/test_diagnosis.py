import json
from dataclasses import replace

import pandas as pd
import pytest
import torch

import workbench as wb
from workbench import rasp as r
from workbench.rasp.diagnosis import measure
from workbench.rasp.diagnosis.decoding import decodes
from workbench.rasp.diagnosis.heads import overlap
from workbench.rasp.diagnosis.subject import Subject
from workbench.rasp.diagnosis.swaps import swap_variables

SAME, EARLIER = r.select(r.tokens, r.tokens, "=="), r.select(r.indices, r.indices, "<")
SPLIT_HISTOGRAM = r.selector_width(SAME & EARLIER) + r.selector_width(SAME & ~EARLIER)


def compiled(name):
    return r.compile(r.library.PROGRAMS[name], r.library.BRACKETS.get(name, "abcd"), 6)


@pytest.fixture(scope="module")
def reversing():
    own = compiled("reverse")
    return r.check(own.model, own.task, n=400)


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


def test_the_untrained_controls_lack_what_the_model_has(reversing):
    assert reversing.heads.set_index("selector").untrained["reverse"] < 0.5
    assert reversing.decoding.set_index("variable").untrained["reverse"] < 0.6


def test_even_attention_in_a_causal_model_is_over_the_prefix():
    own = r.compile(r.aggregate(r.select(r.indices, r.indices, "<="), r.tokens), [0, 1], 4, causal=True)
    assert r.check(own.model, own.task, n=200).heads.uniform.item() == pytest.approx(1)


@pytest.mark.parametrize(
    ("table", "failing", "mechanism"),
    [
        ("swaps", 0, "part of the program"),
        ("decoding", 0, "part of the program"),
        ("heads", 0, "part of the program"),
        # Only the head for the length is left, and even attention would match that.
        ("heads", 1, "not the program"),
    ],
)
def test_one_failed_row_changes_the_verdict(reversing, table, failing, mechanism):
    rows = getattr(reversing, table)
    assert replace(reversing, **{table: rows.assign(passed=rows.index != failing)}).mechanism == mechanism


def test_a_probe_must_beat_its_controls_unless_it_is_almost_perfect():
    scores, controls = pd.Series([0.96, 0.96, 0.94, 0.995]), pd.Series([0.9, 0.93, 0.0, 1.0])
    assert decodes(scores, controls).tolist() == [True, False, False, True]


def test_a_swap_is_fitted_without_the_sequences_that_score_it(monkeypatch):
    own = compiled("reverse")
    subject = Subject(own.model, own.task, own.task, n=400, seed=0)
    capture = subject.capture

    def first_half(model, sites):
        return {site: torch.cat([x[:200], x[200:] * torch.nan]) for site, x in capture(model, sites).items()}

    monkeypatch.setattr(subject, "capture", first_half)
    assert swap_variables(subject).followed.tolist() == [1, 1]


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
