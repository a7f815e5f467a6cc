"""Name the algorithm inside a model that simulates an automaton."""

from workbench.automata.diagnosis.examination import diagnose, examine, measure, mechanism
from workbench.automata.diagnosis.result import Diagnosis

__all__ = ["Diagnosis", "diagnose", "examine", "measure", "mechanism"]
