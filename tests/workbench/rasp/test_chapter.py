import pytest

import workbench as wb
from workbench.rasp.chapter import chapter, run_chapter
from workbench.rasp.diagnosis import measure
from workbench.rasp.experiments import commonest_answers
from workbench.training.sweeps.results import read_sweep


def test_a_shipped_run_gives_what_the_sweep_recorded():
    run, table = wb.load("rasp-reverse-supervised", device="cpu"), read_sweep("rasp").table
    recorded = table.set_index(["case", "program", "seed"]).loc["supervised", "reverse", run.record.seed]
    measured = measure(run.model, run.task)
    for column in ("overlap", "decoding", "swaps_followed"):
        assert measured[column] == pytest.approx(recorded[column], abs=0.02)


def test_the_commonest_count_is_that_of_a_token_that_occurs_once():
    alone = sum(n * (7 / 8) ** (n - 1) for n in range(1, 9)) / sum(range(1, 9))
    assert commonest_answers(read_sweep("rasp"))["histogram"] == pytest.approx(alone, abs=0.02)


def test_a_users_run_gets_a_page():
    assert "reverse is rejected" in run_chapter(wb.load("rasp-reverse")).summary


@pytest.mark.slow
def test_the_chapter_finds_the_known_answers():
    verdicts = {finding.claim: finding.verdict for finding in chapter().findings}
    assert verdicts["A compiled model equals the interpreter."] == "reproduced"
    assert verdicts["The hypothesis test finds the program that a model runs, and no other."] == "reproduced"
