"""The report's page on automata, and the page on a user's run."""

from typing import cast

from workbench.automata.chapter.algebra import algebra_section, own_algebra_section
from workbench.automata.chapter.constructions import constructions_section
from workbench.automata.chapter.depth import depth_section
from workbench.automata.chapter.diagnoses import diagnosis_section, forecast_section, run_sections
from workbench.automata.chapter.recorded import answered
from workbench.automata.chapter.shifts import brittleness_section, guiding_section
from workbench.automata.chapter.supervision import supervision_section
from workbench.automata.diagnosis import diagnose
from workbench.automata.task import Simulation
from workbench.findings import Chapter, Section
from workbench.training.runs import Run

SOURCE = (
    "Liu, Ash, Goel, Krishnamurthy and Zhang, Transformers Learn Shortcuts to Automata (arXiv 2210.10749)"
)
_QUESTIONS = {
    "depth": depth_section,
    "supervision": supervision_section,
    "brittleness": brittleness_section,
    "guiding": guiding_section,
}


def chapter() -> Chapter:
    summary = (
        "A transformer can simulate T steps of an automaton in far fewer than T layers. The automaton's "
        "algebra says how few, and three constructions set the weights that do it. Patching then tells "
        "which shortcut a trained model took, and small runs put some of the paper's questions to the test."
    )
    theory = algebra_section(), constructions_section()
    questions = [_QUESTIONS[question]() for question in answered()]
    if missing := [f"`automata-{question}`" for question in _QUESTIONS if question not in answered()]:
        note = (
            f"These sweeps ship as files with no recorded results, and so no verdict: {', '.join(missing)}."
        )
        questions.append(Section("Not recorded", (note,)))
    sections = (*theory, diagnosis_section(), forecast_section(), *questions)
    return Chapter("automata", "Shortcuts to automata", summary, sections, SOURCE)


def run_chapter(run: Run) -> Chapter:
    task = cast(Simulation, run.task)
    found = diagnose(run.model, task)
    sections = (*run_sections(run.model, task, found), own_algebra_section(task.automaton))
    return Chapter("automata", f"{run.name}: {task.automaton.name}", found.summary(), sections)
