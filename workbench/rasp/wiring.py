"""The report's section on the circuit search, from its record on models whose wiring is known."""

import pandas as pd

from workbench.files import read_versioned
from workbench.findings import Section, Table
from workbench.rasp.claims import wiring_is_recovered
from workbench.shipped import DATA


def wiring_section() -> Section:
    saved = read_versioned(DATA / "circuits" / "wiring.json", "a calibration", 1)
    models = pd.DataFrame(saved["models"])
    table = (
        models.assign(models=1)
        .groupby("made", sort=False)[["models", "edges", "true", "kept", "right"]]
        .sum()
    )
    text = (
        "`probes.find_circuit` looks for the fewest edges between heads and MLPs that keep a model's "
        "answers. Compiled programs and hand-built automata can test it, since their true edges can be read "
        "off their weights. Each model also got a head in every layer that writes and is never read, and "
        "its residual stream was rotated at random."
    )
    caption = (
        f"Edges, summed over the models, from {saved['pairs']} pairs of inputs each. `right` counts those "
        "that are true and kept. The search keeps 99% of the answers, so it drops an edge that decides fewer."
    )
    shown = Table("wiring", table.reset_index(), caption, saved["command"])
    return Section("Can the wiring be found without the program?", (text, shown, wiring_is_recovered(models)))
