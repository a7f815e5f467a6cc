"""The audit, development, their recorded results, and the report's pages."""

import dataclasses
import json
import re

import pandas as pd
import pytest

import workbench as wb
from workbench.counting import Counting, construct, development
from workbench.counting.__main__ import main
from workbench.counting.audit import Audit, audit_run
from workbench.counting.chapter import chapter, run_chapter
from workbench.counting.checkpoints import MEASURES, Development
from workbench.counting.recorded import FOLDER, Recorded
from workbench.models.kinds import config_for
from workbench.pages import render
from workbench.training.sweeps.results import Sweep


def saved(model, task, folder, seed):
    run = wb.save_run(model, task, folder)
    run.record.replace(seed=seed).write(folder)
    return dataclasses.replace(run, record=run.record.replace(seed=seed))


def test_the_audit_scores_the_held_out_half_alone():
    columns = [
        "run",
        "half",
        "accuracy",
        "determined",
        "forecast",
        "measured",
        "agreement",
        "wrong",
        "wrong_matched",
    ]
    rows = [
        ("a", "held out", 1.0, True, 0.5, 0.4, 0.9, 300, 1.0),
        ("b", "held out", 0.9, False, 0.8, 0.8, 0.7, 100, 0.0),
        ("c", "development", 1.0, True, 0.0, 0.7, 0.0, 999, 0.0),
        ("d", "held out", 0.5, None, None, None, None, None, None),
    ]
    audit = Audit(pd.DataFrame(rows, columns=columns).assign(shift="shorter", agreement_without_drift=0.5))
    scores = audit.by_shift.loc["shorter", ["error", "baseline_error", "agreement", "wrong_matched"]]
    assert scores.tolist() == pytest.approx([0.05, 0.35, 0.8, 0.75])
    assert (audit.failing, audit.undetermined, len(audit.models)) == (1, 0.5, 4)


def test_the_audit_command_records_a_planted_failure(task, untrained, tmp_path):
    saved(construct(task, "]"), task, tmp_path / "sweep/runs/bracket", seed=1)
    saved(untrained, task, tmp_path / "sweep/runs/untrained", seed=3)
    table = pd.DataFrame({"run": ["bracket"], "case": [""], "seed": [1], "status": ["finished"]})
    Sweep(table, ("case",), "the sweep's command", "").write(tmp_path / "sweep")
    main(["audit", str(tmp_path / "sweep"), "--out", str(tmp_path / "audit")])
    recorded = Recorded.read(tmp_path / "audit")
    audit = Audit(recorded.table)
    assert recorded.trained_by == "the sweep's command"
    assert recorded.command.startswith("python -m workbench.counting audit ")
    assert (len(audit.models), audit.held_out.run.nunique(), audit.failing) == (2, 1, 1)
    assert audit.by_shift.agreement.min() == audit.by_shift.wrong_matched["fewer_regions"] == 1
    assert "off by 0." in audit.plot().layout.title.text


def test_an_even_seed_is_for_development(task, untrained, tmp_path):
    assert audit_run(saved(untrained, task, tmp_path / "run", seed=2)).half.tolist() == ["development"]


def test_development_finds_when_a_planted_mechanism_appears(task, tmp_path, monkeypatch):
    exact, blind = construct(task), construct(task)
    blind.decoder.blocks[0].attn.W_Q.data.zero_()
    metrics = pd.DataFrame({"step": [1, 2, 3], "length": [20, 40, 40]})
    run = dataclasses.replace(wb.save_run(exact, task, tmp_path / "run"), metrics=metrics)
    monkeypatch.setattr(wb.Run, "checkpoints", lambda _: {1: blind, 2: blind, 3: exact})
    found = development(run, 64)
    assert found.table.separation.tolist() == pytest.approx([1, 1, 1])
    assert found.onsets == dict.fromkeys(["followed", "focus", "bias", "accuracy"], 3)


def test_an_early_blip_is_no_onset():
    table = pd.DataFrame({"step": [1, 2, 3, 4, 5]} | {name: [0, 0.9, 0.1, 0.8, 1] for name in MEASURES})
    assert set(Development(table).onsets.values()) == {4}


def test_a_measure_that_never_rises_has_no_onset():
    table = pd.DataFrame({"step": [1, 2, 3]} | {name: [0.3, 0.31, 0.29] for name in MEASURES})
    assert Development(table).onsets == {}
    assert "step" not in Development(table).summary()


def test_the_command_refuses_bad_input_and_overwrites_nothing(tmp_path):
    (tmp_path / "notes.txt").write_text("mine")
    for arguments, cause in [
        (["audit", str(tmp_path), "--out", str(tmp_path)], "holds something other"),
        (["audit", str(tmp_path), "--out", str(tmp_path / "new")], "not a sweep folder"),
        (["development", "counting-64-linear", "--out", str(tmp_path / "new")], "no checkpoints"),
    ]:
        with pytest.raises(wb.InputError, match=cause):
            main(arguments)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    with pytest.raises(wb.InputError, match="need a Counting task, not Binding"):
        development(wb.load("binding-copy"))


def test_a_newer_or_damaged_record_gets_one_line(tmp_path):
    Recorded(pd.DataFrame({"positions": ["none"]}), "command", None).write(tmp_path)
    assert Recorded.read(tmp_path).table.positions.tolist() == ["none"]
    (tmp_path / "table.csv").write_text("")
    with pytest.raises(wb.InputError, match="damaged"):
        Recorded.read(tmp_path)
    (tmp_path / "recorded.json").write_text(json.dumps({"format_version": 99}))
    with pytest.raises(wb.InputError, match="format version 99"):
        Recorded.read(tmp_path)


def test_a_constructions_page_reproduces_every_finding(task, tmp_path):
    page = run_chapter(wb.save_run(construct(task, "]"), task, tmp_path / "run"))
    assert {finding.verdict for finding in page.findings} == {"reproduced"}
    assert "with 3 regions" in page.summary
    assert re.search("3[234]% too high", render(page, "run").body)


def test_an_untrained_models_page_reproduces_none(task, untrained, tmp_path):
    page = run_chapter(wb.save_run(untrained, task, tmp_path / "run"))
    assert "undetermined" in page.summary
    assert {finding.verdict for finding in page.findings} == {"not reproduced"}


@pytest.mark.parametrize(("kind", "told"), [("transformer", "lean on BoS"), ("gru", "better than guessing")])
def test_any_other_model_gets_the_page_of_its_diagnosis(kind, told, tmp_path):
    task = Counting(length=8, regions=2, answers_at="brackets")
    model = construct(task) if kind == "transformer" else config_for(task, {"kind": kind}).build(seed=0)
    page = run_chapter(wb.save_run(model, task, tmp_path / "run"))
    assert page.study == "counting"
    assert told in page.summary


@pytest.mark.slow
@pytest.mark.parametrize(
    "settings",
    [{"regions": 1, "bos": False}, {"regions": 2, "max_regions": 3}, {"regions": 6}, {"density": 0}],
    ids=str,
)
def test_unusual_tasks_get_a_page(settings, tmp_path):
    task = Counting(length=24, **settings)
    page = run_chapter(wb.save_run(construct(task), task, tmp_path / "run"))
    assert "scores 100.00%" in page.summary
    assert render(page, "run").body


def test_the_recorded_audit_is_what_the_diagnosis_gives_today():
    run = wb.load("counting-64-robust")
    table = Recorded.read(FOLDER / "audit").table
    recorded = table[table.run == re.search(r"run (\S+) of", run.record.note)[1]]
    columns = ["forecast", "measured", "agreement"]
    assert audit_run(run)[columns].to_numpy() == pytest.approx(recorded[columns].to_numpy(), abs=0.01)


@pytest.mark.slow
def test_the_chapter_covers_the_source_and_the_main_model_meets_its_targets():
    page = chapter()
    text = render(page, "counting").body
    assert all(f"Proposition {number}:" in text for number in range(1, 5))
    assert all(f"Finding {number}" in text for number in range(1, 8))
    verdicts = {finding.claim: finding.verdict for finding in page.findings}
    wanted = (
        *(f"Proposition {number}" for number in (1, 2, 3)),
        "On the constructions",
        "The instruments recover",
    )
    assert {verdict for claim, verdict in verdicts.items() if claim.startswith(wanted)} == {"reproduced"}
