"""What holds for every task: the base `Diagnosis`, the general evidence, and their page."""

from workbench.diagnosis.result import UNDETERMINED, Diagnosis

__all__ = ["UNDETERMINED", "Diagnosis"]
