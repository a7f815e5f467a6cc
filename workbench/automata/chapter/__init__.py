"""The report's page on automata, and the page on a user's run."""

from typing import cast

from workbench.automata.chapter import recorded
from workbench.automata.chapter.algebra import algebra_section, own_algebra_section
from workbench.automata.chapter.constructions import constructions_section
from workbench.automata.chapter.depth import depth_section
from workbench.automata.chapter.diagnoses import diagnosis_section, forecast_section, run_sections
from workbench.automata.chapter.lengths import length_section
from workbench.automata.chapter.shifts import brittleness_section, guiding_section, lowest_medians
from workbench.automata.chapter.supervision import supervision_section
from workbench.automata.diagnosis import diagnose
from workbench.automata.task import Simulation
from workbench.findings import Chapter
from workbench.training.runs import Run

SOURCE = (
    "Liu, Ash, Goel, Krishnamurthy and Zhang, Transformers Learn Shortcuts to Automata (arXiv 2210.10749)"
)


def chapter() -> Chapter:
    theory = algebra_section(), constructions_section()
    questions = (
        depth_section(),
        length_section(),
        supervision_section(),
        brittleness_section(),
        guiding_section(),
    )
    sections = (*theory, diagnosis_section(), forecast_section(), *questions)
    return Chapter("automata", "Shortcuts to automata", _summary(), sections, SOURCE)


def _summary() -> str:
    depth, guiding = recorded.recorded("depth")[1], recorded.recorded("guiding")[1]
    learned, mechanisms = depth[depth["accuracy"] >= 0.99], depth["mechanism"].value_counts()
    worst = lowest_medians(guiding)
    return (
        "A transformer can simulate T steps of an automaton in far fewer than T layers, and its algebra "
        f"says how few. In small runs, training reaches 99% on {learned['automaton'].nunique()} of "
        f"{depth['automaton'].nunique()} automata. Of those {len(depth)} runs, patching finds a flat "
        f"shortcut in {mechanisms.get('flat', 0)} and a scan in {mechanisms.get('scan', 0)}. Under its worst "
        f"shift, a shortcut to parity scores {worst['neither']:.0%}; a transformer with a scratchpad scores "
        f"{worst['scratchpad']:.0%}, and with a recency bias as well, {worst['both']:.0%}."
    )


def run_chapter(run: Run) -> Chapter:
    task = cast(Simulation, run.task)
    found = diagnose(run.model, task)
    sections = (*run_sections(run.model, task, found), own_algebra_section(task.automaton))
    return Chapter("automata", f"{run.name}: {task.automaton.name}", found.summary(), sections)
