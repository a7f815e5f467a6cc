"""The report's page on automata, and the page on a user's run."""

from typing import cast

from workbench.automata.chapter import recorded
from workbench.automata.chapter.algebra import algebra_section, own_algebra_section
from workbench.automata.chapter.constructions import constructions_section
from workbench.automata.chapter.depth import depth_section
from workbench.automata.chapter.diagnoses import (
    diagnosis_section,
    examples_section,
    forecast_section,
    run_sections,
)
from workbench.automata.chapter.lengths import length_section
from workbench.automata.chapter.shifts import brittleness_section, guiding_section, lowest_medians
from workbench.automata.chapter.supervision import supervision_section
from workbench.automata.diagnosis import diagnose
from workbench.automata.task import Simulation
from workbench.diagnosis import result as general
from workbench.findings import Chapter
from workbench.training.runs import Run

SOURCE = (
    "Liu, Ash, Goel, Krishnamurthy and Zhang, Transformers Learn Shortcuts to Automata (arXiv 2210.10749)"
)
QUESTION = "How does a shallow transformer follow an automaton for more steps than it has layers?"


def chapter() -> Chapter:
    theory = algebra_section(), constructions_section()
    questions = (
        depth_section(),
        length_section(),
        supervision_section(),
        brittleness_section(),
        guiding_section(),
    )
    sections = (examples_section(), diagnosis_section(), forecast_section(), *questions, *theory)
    return Chapter("automata", "Shortcuts to automata", _summary(), sections, SOURCE, QUESTION)


def _summary() -> str:
    depth, guiding = recorded.recorded("depth")[1], recorded.recorded("guiding")[1]
    learned, mechanisms = depth[depth["accuracy"] >= 0.99], depth["mechanism"].value_counts()
    worst = lowest_medians(guiding)
    return (
        "It finds a shortcut, which computes all the steps at once. Small transformers reach 99% on "
        f"{learned['automaton'].nunique()} of {depth['automaton'].nunique()} automata. In "
        f"{mechanisms.get('flat', 0)} of those {len(depth)} runs one attention layer reads the whole input, "
        f"and in {mechanisms.get('scan', 0)} each layer joins longer stretches of it, as a parallel scan "
        f"does. Shortcuts are brittle: on shifted inputs, one for parity falls to {worst['neither']:.0%}. A "
        "model that writes each state down, and attends most to recent tokens, stays at "
        f"{worst['both']:.0%}."
    )


def run_chapter(run: Run) -> Chapter:
    task = cast(Simulation, run.task)
    found = diagnose(run.model, task)
    sections = (*run_sections(run.model, task, found), own_algebra_section(task.automaton))
    return Chapter(
        "automata",
        f"{run.name}: {task.automaton.name}",
        f"{found.summary()}.",
        sections,
        question=general.QUESTION,
    )
