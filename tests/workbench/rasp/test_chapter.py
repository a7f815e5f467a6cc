import pytest
from scipy.stats import binom

import workbench as wb
from workbench.rasp.chapter import chapter, run_chapter
from workbench.rasp.diagnosis import measure
from workbench.rasp.experiments import commonest_answers
from workbench.shipped import DATA
from workbench.training.sweeps.results import read_sweep


def test_the_recorded_sweep_has_the_columns_that_are_measured_today():
    run, sweep = wb.load("rasp-reverse-supervised"), read_sweep("rasp")
    assert sweep.file == (DATA / "sweeps" / "rasp.toml").read_text("utf-8")
    measured = measure(run.model, run.task)
    assert set(measured) <= set(sweep.table) and measured["overlap"] > 0.99


def test_the_share_of_the_commonest_count_is_binomial():
    lengths = range(1, 25)
    best = max(sum(n * binom.pmf(others, n - 1, 1 / 8) for n in lengths) for others in range(24)) / sum(
        lengths
    )
    assert commonest_answers(read_sweep("rasp"))["histogram"] == pytest.approx(best, abs=0.02)


def test_a_users_run_gets_a_page():
    assert "reverse is rejected" in run_chapter(wb.load("rasp-reverse")).summary


@pytest.mark.slow
def test_the_chapter_finds_the_known_answers():
    verdicts = {finding.claim: finding.verdict for finding in chapter().findings}
    assert verdicts["A compiled model equals the interpreter."] == "reproduced"
    assert verdicts["The hypothesis test finds the program that a model runs, and no other."] == "reproduced"
