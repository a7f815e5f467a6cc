"""Where the counting chapter's recorded results are."""

from workbench.recorded import Recorded
from workbench.shipped import DATA

__all__ = ["FOLDER", "Recorded"]

FOLDER = DATA / "counting"
