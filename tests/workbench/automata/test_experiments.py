import pandas as pd
import pytest
import torch

import workbench as wb
from workbench.automata import Simulation, construct, from_table, load
from workbench.automata.chapter import chapter, claims, depth, recorded, run_chapter, shifts, supervision
from workbench.automata.experiments import calibration
from workbench.automata.experiments.calibration import read_calibration
from workbench.automata.experiments.planted import rotated, side_by_side
from workbench.findings import Finding
from workbench.pages import render
from workbench.shipped import DATA
from workbench.studies import task_type
from workbench.training.sweeps.plan import read_plan
from workbench.training.sweeps.results import Sweep


def test_rotation_keeps_the_function_and_hides_the_axes():
    task = Simulation("D8", 16)
    plain, batch = construct(task.automaton, "krohn-rhodes", 16), task.sample(50)
    turned = rotated(plain, seed=1)
    assert turned(batch.tokens).argmax(-1).equal(batch.targets)
    assert (plain.W_U == 0).any() and not (turned.W_U == 0).any()


def test_two_constructions_side_by_side_simulate_the_product():
    halves = construct(load("flipflop"), "krohn-rhodes", 16), construct(load("C3"), "scan", 16)
    assert wb.accuracy(side_by_side(*halves), Simulation("flipflopxC3", 16), n=100) == 1


def test_the_recorded_calibration_covers_every_mechanism():
    known, _ = read_calibration()
    assert set(known["truth"]) == {"flat", "scan", "sequential", "quotient", "mixed", "undetermined"}


@pytest.mark.slow
def test_the_recorded_calibration_is_what_the_diagnosis_gives(tmp_path):
    calibration.main(["--out", str(tmp_path / "calibration.json")])
    (fresh, _), (known, _) = read_calibration(tmp_path / "calibration.json"), read_calibration()
    pd.testing.assert_frame_equal(fresh.drop(columns="accuracy"), known.drop(columns="accuracy"))
    assert claims.diagnosis_is_right(fresh).verdict == "reproduced"


@pytest.mark.parametrize("question", [*recorded.QUESTIONS, "length"])
def test_a_recorded_sweep_comes_from_the_shipped_file(question):
    sweep, runs = recorded.recorded(question)
    assert sweep.file == (DATA / "sweeps" / f"automata-{question}.toml").read_text()
    assert len(runs) == len(sweep.table)


@pytest.mark.slow
@pytest.mark.parametrize("question", recorded.QUESTIONS)
def test_paper_scale_files_are_valid(question):
    cells = read_plan(f"automata-{question}-paper", task_type).cells
    assert {len(cell.seeds) for cell in cells} == {20}


def planted_sweep(question, score):
    """The shipped file's grid, with accuracies that the test chooses."""
    plan = read_plan(f"automata-{question}", task_type)
    rows = [
        {"case": cell.case, "seed": seed} | {name: cell.setting(*key) for name, key in plan.columns().items()}
        for cell in plan.cells
        for seed in cell.seeds
    ]
    facts = {"status": "finished", "steps": 1, "hardware": "none", "mechanism": "flat", "spans": "1 16"}
    table = pd.DataFrame(rows).assign(**facts, accuracy=score)
    return Sweep(table, (), None, plan.text), table


def verdicts(section):
    return [item.verdict for item in section.items if isinstance(item, Finding)]


@pytest.mark.parametrize(("top", "verdict"), [(1, "reproduced"), (0.5, "not reproduced")])
def test_the_section_on_depth_follows_its_sweep(monkeypatch, top, verdict):
    planted = planted_sweep("depth", lambda runs: top - (runs["n_layers"] == 1) / 10)
    monkeypatch.setattr(depth, "recorded", lambda _: planted)
    assert verdicts(depth.depth_section()) == [verdict, "not tested at this scale"]


@pytest.mark.parametrize(("harm", "verdict"), [(0.5, "reproduced"), (0, "not reproduced")])
def test_the_section_on_supervision_follows_its_sweep(monkeypatch, harm, verdict):
    def score(runs):
        return 1 - harm * (runs["case"] == "sparse") * (1 - runs["label_probability"])

    monkeypatch.setattr(supervision, "recorded", lambda _: planted_sweep("supervision", score))
    assert verdicts(supervision.supervision_section()) == ["reproduced", verdict, verdict]


def test_no_claim_about_shifts_reproduces_if_no_shift_changes_anything(monkeypatch):
    def unshifted(question):
        sweep, runs = recorded.recorded(question)
        return sweep, runs.assign(**dict.fromkeys(runs.filter(like="accuracy_"), runs["accuracy"]))

    monkeypatch.setattr(shifts, "recorded", unshifted)
    assert (
        verdicts(shifts.brittleness_section()) + verdicts(shifts.guiding_section()) == ["not reproduced"] * 4
    )


class Miscounting(torch.nn.Module):
    """Counts modulo five, and is one too high wherever ones are unusually common."""

    def __init__(self):
        super().__init__()
        self.lead = torch.nn.Parameter(torch.ones(()))

    def forward(self, tokens):
        ones, places = tokens.cumsum(1), torch.arange(1, tokens.shape[1] + 1, device=tokens.device)
        lost = 2 * ones - places > 2.2 * places.sqrt()
        return self.lead * torch.nn.functional.one_hot((ones + lost) % 5, 5)


def test_predict_gives_a_model_s_mistakes_under_shift():
    model, task = Miscounting(), Simulation("C5", 32)
    batch = task.vary(probabilities=[0.1, 0.9]).sample(100, seed=1, device="cpu")
    answers = model(batch.tokens).argmax(-1)
    predicted = wb.automata.diagnose(model, task, effort=0.3).predict(batch.tokens)
    wrong = answers != batch.targets
    assert wrong.float().mean() > 0.5
    assert (predicted == answers)[wrong].float().mean() > 0.7
    assert (predicted == answers)[~wrong].float().mean() > 0.7


def test_the_shipped_scratchpad_model_is_sequential_and_holds():
    run = wb.load("parity-scratchpad")
    assert wb.automata.diagnose(run.model, run.task, effort=0.1).mechanism == "sequential"
    for shift in ({"length": 128}, {"probabilities": [0.95, 0.05]}, {"probabilities": [0.05, 0.95]}):
        assert wb.accuracy(run.model, run.task.vary(**shift), n=50) >= 0.99


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "mechanism"),
    [("parity-100", "flat"), ("a5-16", "scan"), ("s3-stuck", "quotient"), ("parity-gru", "sequential")],
)
def test_shipped_diagnoses_do_not_depend_on_the_seed(name, mechanism):
    run = wb.load(name)
    found = {wb.automata.diagnose(run.model, run.task, seed=seed, effort=0.25).mechanism for seed in (1, 2)}
    assert found == {mechanism}


def test_the_page_on_a_run_keeps_names_as_text(tmp_path):
    automaton = from_table([[0, 1], [1, 0]], states=["<script>", "b"], symbols=["a", "<img>"])
    run = wb.save_run(construct(automaton, "scan", 8), Simulation(automaton, 8), tmp_path / "run")
    page = run_chapter(run)
    assert page.summary.startswith("scan")
    text = "".join(part for part in vars(render(page, "run")).values() if isinstance(part, str))
    assert "<img>" not in text and "&lt;img&gt;" in text


@pytest.mark.slow
def test_the_chapters_verdicts_follow_from_the_recorded_runs():
    findings = chapter().findings
    assert len(findings) == 17
    assert {f.claim: f.verdict for f in findings if f.verdict != "reproduced"} == {
        "The more complex the algebra, the more layers training needs.": "not tested at this scale",
        "A transformer learns from labels that are only a function of the state.": "partly",
        "A recurrent model holds under the shifts that break a shortcut to parity.": "partly",
        "A transformer that works step by step is not brittle, however it was guided.": "not reproduced",
    }
