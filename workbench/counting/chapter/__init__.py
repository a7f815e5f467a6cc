"""The report's pages on counting: the study, and a user's own run."""

import pandas as pd

from workbench.counting.audit import Audit
from workbench.counting.chapter.forecasts import audit_section, forecast_section, side_by_side_section
from workbench.counting.chapter.mechanism import decoder_section, encoder_section, values_section
from workbench.counting.chapter.theory import bidirectional_section, ground_truth_section
from workbench.counting.chapter.training import development_section, grid_section
from workbench.counting.diagnosis import Diagnosis, diagnose
from workbench.counting.instruments.attention import attention_profile, sequence_attention
from workbench.counting.instruments.regions import region_code
from workbench.counting.reading import model_and_task
from workbench.counting.recorded import FOLDER, Recorded
from workbench.counting.task import Counting
from workbench.findings import Chapter, Check, Finding, Section
from workbench.shipped import DATA
from workbench.task import accuracy
from workbench.training.runs import Run, load_run
from workbench.training.sweeps.results import read_sweep

MAIN, LINEAR = "counting-512", "counting-64-linear"
GRID = DATA / "sweeps" / "counting-grid"
SIDE_BY_SIDE = ("counting-64-robust", "counting-64-brackets", "counting-64-zeros")
SOURCE = "Golkar et al., Contextual Counting (arXiv 2406.02585), numbered as in the authors' blog post"


def chapter() -> Chapter:
    run, linear = load_run(MAIN, Counting), load_run(LINEAR, Counting)
    score, recorded = accuracy(run.model, run.task, 4000, seed=1), Recorded.read(FOLDER / "audit")
    diagnosis, verified, instruments = _take_apart(run)
    audit = Audit(recorded.table)
    sections = (
        _task_section(run, score, diagnosis),
        *instruments,
        values_section(linear),
        forecast_section(diagnosis, verified),
        side_by_side_section([load_run(name, Counting) for name in SIDE_BY_SIDE], audit),
        audit_section(recorded),
        ground_truth_section(),
        bidirectional_section(linear),
        grid_section(read_sweep(GRID)),
        development_section(Recorded.read(FOLDER / "development"), LINEAR),
    )
    summary = f"{_summary(score, diagnosis, verified)} {audit.summary()}."
    return Chapter("counting", "Contextual counting", summary, sections, SOURCE)


def run_chapter(run: Run) -> Chapter:
    diagnosis, verified, instruments = _take_apart(run)
    sections = (
        Section("What the model does", (diagnosis.summary(),)),
        *instruments,
        values_section(run),
        forecast_section(diagnosis, verified),
    )
    summary = _summary(diagnosis.faithfulness.true_count, diagnosis, verified)
    return Chapter("counting", f"Contextual counting: {run.name}", summary, sections, SOURCE)


def _take_apart(run: Run) -> tuple[Diagnosis, pd.DataFrame, list[Section]]:
    model, task = model_and_task(run)
    diagnosis, sections = diagnose(model, task), []
    # With no ones to count there is nothing for the instruments to follow.
    if task.density and task.length > 2 * task.regions:
        attention = attention_profile(model, task)
        if task.regions > 1:
            sections.append(encoder_section(region_code(model, task), attention))
        sections.append(decoder_section(attention, sequence_attention(model, task), diagnosis.bias))
    return diagnosis, diagnosis.verify(model), sections


def _summary(score: float, diagnosis: Diagnosis, verified: pd.DataFrame) -> str:
    task = diagnosis.task
    opening = (
        f"A transformer counts the ones between brackets at length {task.length}, and scores {score:.2%}."
    )
    if diagnosis.doubt:
        return f"{opening} {diagnosis.summary()}"
    worst = verified.loc[verified.forecast.idxmin()]
    how = "It weighs a region's ones against bias tokens. " * (diagnosis.bias.dominant is not None)
    return (
        f"{opening} {how}From its mechanism alone we forecast {worst.forecast:.0%} with "
        f"{diagnosis.forecasts[worst['shift']].setting}, the worst shift, and then measure "
        f"{worst.measured:.0%}."
    )


def _task_section(run: Run, score: float, diagnosis: Diagnosis) -> Section:
    return Section(
        "What the model does",
        (
            "The input is bits and brackets, and the task is to count the ones in each bracketed region: "
            f"`[ 0 ] [ 1 0 1 ] 0 [ 1 ] 1 [ ] 0` gives 0, 2, 1, 0. The model, {run.name}, has one causal "
            "encoder block with no position code, and one decoder block whose prompts are the region "
            "numbers.",
            diagnosis.summary(),
            Finding(
                "One causal encoder block with no position code, and one decoder block, learn the task at "
                "length 512.",
                (Check("Accuracy on 4,000 fresh sequences", score, "≥", 0.95),),
                published="95% at best, with a cross-attention-only decoder and an unpublished sampler. "
                "Our decoder has an MLP, so the two are not like for like.",
            ),
        ),
    )
