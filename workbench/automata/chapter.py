"""The report's page on automata."""

from workbench.automata.sections.algebra import algebra_section
from workbench.automata.sections.constructions import constructions_section
from workbench.findings import Chapter

SOURCE = (
    "Liu, Ash, Goel, Krishnamurthy and Zhang, Transformers Learn Shortcuts to Automata (arXiv 2210.10749)"
)


def chapter() -> Chapter:
    summary = (
        "A transformer can simulate T steps of an automaton in far fewer than T layers. The automaton's algebra "
        "says how few, and three constructions set the weights that do it."
    )
    sections = (algebra_section(), constructions_section())
    return Chapter("automata", "Shortcuts to automata", summary, sections, SOURCE)
