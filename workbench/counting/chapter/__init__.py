"""The report's pages on counting: the study, and a user's own run."""

from dataclasses import replace

import workbench.diagnosis
from workbench.counting.audit import Audit
from workbench.counting.chapter import claims
from workbench.counting.chapter.forecasts import audit_section, forecast_section, side_by_side_section
from workbench.counting.chapter.known_answers import bidirectional_section, ground_truth_section
from workbench.counting.chapter.mechanism import decoder_section, encoder_section, values_section
from workbench.counting.chapter.training import codes_section, development_section, grid_section
from workbench.counting.diagnosis import Diagnosis, examine, examine_encoder_decoder
from workbench.counting.instruments.attention import attention_profile, sequence_attention
from workbench.counting.instruments.regions import region_code
from workbench.counting.recorded import FOLDER, Recorded
from workbench.counting.requirements import counting_subject
from workbench.counting.task import Counting
from workbench.errors import Unsupported
from workbench.findings import Chapter, Section
from workbench.shipped import DATA
from workbench.subject import Subject
from workbench.task import accuracy
from workbench.training.runs import Run, load_run
from workbench.training.sweeps.results import read_sweep

MAIN, LINEAR, LIKE_THE_PAPER = "counting-512", "counting-64-linear", "counting-512-linear"
GRID = DATA / "sweeps" / "counting-grid"
SIDE_BY_SIDE = ("counting-64-robust", "counting-64-brackets", "counting-64-zeros")
SOURCE = "Golkar et al., Contextual Counting (arXiv 2406.02585), numbered as in the authors' blog post"
QUESTION = "How does a transformer count, when attention can only take averages?"


def chapter() -> Chapter:
    run, linear = load_run(MAIN, Counting), load_run(LINEAR, Counting)
    score, recorded = accuracy(run.model, run.task, 4000, seed=1), Recorded.read(FOLDER / "audit")
    diagnosis = examine_encoder_decoder(counting_subject(run.model, run.task))
    audit = Audit(recorded.table)
    sections = (
        _task_section(run, score, diagnosis),
        *_instrument_sections(run, diagnosis),
        values_section(linear),
        forecast_section(diagnosis, diagnosis.verify(run.model)),
        side_by_side_section([load_run(name, Counting) for name in SIDE_BY_SIDE], audit),
        audit_section(recorded),
        ground_truth_section(),
        bidirectional_section(linear),
        grid_section(read_sweep(GRID)),
        codes_section(read_sweep("counting-causal")),
        development_section(Recorded.read(FOLDER / "development"), LINEAR),
    )
    matched = audit.by_shift.wrong_matched
    summary = (
        f"{_summary(score, diagnosis)} {audit.summary()}. Of their wrong answers it matches "
        f"{matched.min():.0%} under the hardest shift (`{matched.idxmin()}`), "
        f"and {matched.max():.0%} under the easiest."
    )
    return Chapter("counting", "Contextual counting", summary, sections, SOURCE, QUESTION)


def run_chapter(run: Run) -> Chapter:
    title = f"Contextual counting: {run.name}"
    subject: Subject[Counting] = Subject.of(run.model, run.task)
    try:
        diagnosis: workbench.diagnosis.Diagnosis = examine(subject)
    except Unsupported as refusal:
        diagnosis = workbench.diagnosis.Diagnosis(subject=subject, refusal=str(refusal))
    if not isinstance(diagnosis, Diagnosis):
        return replace(diagnosis.chapter(title), study="counting")
    sections = (
        Section("What the model does", (diagnosis.summary(),)),
        *_instrument_sections(run, diagnosis),
        values_section(run),
        forecast_section(diagnosis, diagnosis.verify(run.model)),
    )
    summary = _summary(diagnosis.accuracy, diagnosis)
    return Chapter("counting", title, summary, sections, SOURCE, QUESTION)


def _instrument_sections(run: Run, diagnosis: Diagnosis) -> list[Section]:
    model, task, sections = run.model, diagnosis.task, []
    # With no ones to count there is nothing for the instruments to follow.
    if task.density and task.length > 2 * task.regions:
        attention = attention_profile(model, task)
        if task.regions > 1:
            sections.append(encoder_section(region_code(model, task), attention))
        sections.append(decoder_section(attention, sequence_attention(model, task), diagnosis.bias))
    return sections


def _summary(score: float, diagnosis: Diagnosis) -> str:
    task = diagnosis.task
    opening = (
        f"A transformer counts the ones between brackets at length {task.length}, and scores {score:.2%}."
    )
    shifts = diagnosis.shifts.dropna(subset=["forecast", "measured"])
    if shifts.empty:
        return f"{opening} {diagnosis.summary()}"
    worst = shifts.loc[shifts.forecast.idxmin()]
    how = (
        "It compares the attention on a region's ones with that on a few steady tokens, its bias tokens. "
        * (diagnosis.bias.dominant is not None)
    )
    return (
        f"{opening} {how}From its mechanism alone we forecast {worst.forecast:.0%} with "
        f"{diagnosis.forecasts[worst['shift']].setting}, the worst shift, and then measure "
        f"{worst.measured:.0%}."
    )


def _task_section(run: Run, score: float, diagnosis: Diagnosis) -> Section:
    plain = load_run(LIKE_THE_PAPER, Counting)
    return Section(
        "What the model does",
        (
            "The input is bits and brackets, and the task is to count the ones in each bracketed region: "
            f"`[ 0 ] [ 1 0 1 ] 0 [ 1 ] 1 [ ] 0` gives 0, 2, 1, 0. The model, {run.name}, has one causal "
            "encoder block with no position code, and one decoder block whose prompts are the region "
            "numbers.",
            diagnosis.summary(),
            f"The paper's decoder has no MLP, and neither has that of `{plain.name}`. Each model is the only "
            "seed trained with its recipe, and is scored on 4,000 fresh sequences.",
            claims.task_is_learned(score, accuracy(plain.model, plain.task, 4000, seed=1)),
        ),
    )
