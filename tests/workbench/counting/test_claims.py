"""Each of the chapter's claims, on data in which it is true, and then on data in which it is false."""

import inspect
import math
from pathlib import Path

import pandas as pd
import pytest

from workbench.counting import construct, propositions
from workbench.counting.chapter import claims
from workbench.findings import Finding
from workbench.models.kinds import config_for


def bias(is_bias, leverage):
    return (pd.DataFrame({"region": [1, 2], "is_bias": is_bias, "leverage": leverage}),)


def shifts(**changes):
    columns = {"wrong": [500, 300], "wrong_matched": 0.95, "error": 0.01, "baseline_error": [0.4, 0.2]}
    return "a model", pd.DataFrame(columns | changes, index=["fewer_regions", "longer"])


def audited(sign, models=16):
    rows = [
        {"run": n, "shift": name, "accuracy": 1, "measured": 0.5 - sign * n / 40}
        | dict.fromkeys(["bias_share_zeros", "bias_share_brackets"], n / models)
        for n in range(models)
        for name in ("shorter", "fewer_regions")
    ]
    return (pd.DataFrame(rows),)


def verified(agreement, measured):
    return (pd.DataFrame({"agreement": [1, agreement], "measured": [1, measured]}),)


def shuffled(followed=1, counts_changed=0.8, change=0):
    return {"followed": followed}, {"counts_changed": counts_changed, "largest_probability_change": change}


def imitation(enough):
    rows = [
        (length, width, float(width < enough(length)))
        for length in (16, 32)
        for width in (4, 8, 16, 32)
        if width <= length
    ]
    return (pd.DataFrame(rows, columns=["length", "width", "pattern_error"]),)


def grid(none, rotary, bidirectional):
    cells = [(True, "none", none), (True, "rotary", rotary), (False, "learned", bidirectional)]
    rows = [(causal, code, score) for causal, code, scores in cells for score in scores]
    return (pd.DataFrame(rows, columns=["causal", "positions", "accuracy"]),)


PUBLISHED = grid([0.1, 0.1, 0.95], [0.9, 0.92, 0.94], [0.2])
PLANTED = {
    claims.task_is_learned: [(0.98, 0.96), (0.6, 0.6)],
    claims.encoder_finds_regions: [(0.95, 0.01, 50, 1.1), (0, 0, 1, 1), (0.9, 0.9, 1, 1)],
    claims.decoder_focuses: [(0.97, 0.11), (0.4, 0.11), (1, 1)],
    claims.bias_is_needed: [bias(True, 1), bias(False, 0), bias(False, 1)],
    claims.output_is_two_shapes: [(0.95, 0.95, 0.7), (0.5, 0.5, 0.7), (0.2, 1, 0)],
    claims.output_widens: [(3, 0.7), (1, 0.7), (3, 0)],
    claims.mistakes_are_predicted: [
        shifts(),
        shifts(wrong_matched=0, error=[0.4, 0.2]),
        shifts(wrong=0, wrong_matched=math.nan, error=0, baseline_error=0),
        shifts(wrong=2, wrong_matched=1, error=0, baseline_error=0),
    ],
    claims.bias_decides_failures: [audited(1), audited(-1), audited(1, models=3)],
    claims.regions_suffice: [(1, 1, 1), (0.99, 0.99, 0.5)],
    claims.one_layer_finds_regions: [(0,), (0.3,)],
    claims.instruments_recover: [([True] * 5,), ([False] * 4 + [True],), ([True] * 4 + [False],)],
    claims.formula_is_exact: [verified(1, 0.4), verified(0.99, 0.4), verified(1, 1)],
    claims.order_is_invisible: [
        shuffled(),
        shuffled(change=0.5),
        shuffled(followed=0),
        shuffled(counts_changed=0),
    ],
    claims.imitation_needs_width: [imitation(lambda n: n), imitation(lambda _: 8), imitation(lambda _: 99)],
    claims.causal_is_better: [PUBLISHED, grid([0.99], [0.99], [0.99]), grid([0.2], [0.2], [0.2])],
    claims.bidirectional_models_fail: [(*PUBLISHED, 512), (*grid([1], [1], [0.9]), 512), (*PUBLISHED, 64)],
    claims.no_positions_is_best: [
        PUBLISHED,
        grid([0.99], [0.99], [0.2]),
        grid([0.99], [0.99], [0.99]),
        grid([0.1, 0.1, 0.3], [0.2], [0.2]),
    ],
}


@pytest.mark.parametrize("claim", PLANTED, ids=lambda claim: claim.__name__)
def test_a_claim_is_reproduced_where_it_is_true_and_not_where_it_is_false(claim):
    true, *false = (claim(*data) for data in PLANTED[claim])
    assert true.verdict == "reproduced"
    assert {finding.verdict for finding in false} <= {"not reproduced", "not tested at this scale"}
    assert any(finding.tested and finding.verdict == "not reproduced" for finding in false)


def test_every_finding_is_made_by_a_claim_that_has_planted_data():
    functions = dict(inspect.getmembers(claims, inspect.isfunction)).values()
    assert {one for one in functions if inspect.signature(one).return_annotation is Finding} == PLANTED.keys()
    sources = [path.read_text(encoding="utf-8") for path in Path(claims.__file__).parents[1].rglob("*.py")]
    assert sum(source.count("Finding(") for source in sources) == len(PLANTED)


@pytest.mark.parametrize(
    "fault",
    [{"wrong_matched": [0.95, 0.67]}, {"wrong": [500, 0], "error": [0.01, 0.3], "baseline_error": [0.4, 0]}],
)
def test_one_shift_with_missed_mistakes_or_a_false_alarm_spoils_the_forecasts(fault):
    assert claims.mistakes_are_predicted(*shifts(**fault)).verdict == "partly"


def test_an_untrained_model_is_no_evidence_about_the_causal_mask(task, untrained):
    blind = propositions.under_shuffling(config_for(task, {"causal": False}).build(seed=0), task, 64)
    verdicts = [
        claims.order_is_invisible(propositions.under_shuffling(model, task, 64), blind).verdict
        for model in (construct(task), untrained)
    ]
    assert verdicts == ["reproduced", "not reproduced"]
