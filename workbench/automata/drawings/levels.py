"""A cascade's levels, from the first to the last."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import pandas as pd

from probes import theme
from workbench.automata.drawings.scene import LETTER_WIDTH, Scene, shortened

_HEIGHT, _PITCH = 34, 66
_COLOURS = {"counter": theme.BLUE, "memory": theme.VERMILION}


def cascade_scene(name: str, size: str, levels: Sequence[Any], table: pd.DataFrame) -> Scene:
    """The token reaches every level. Beside each arrow stands how much the levels above it have settled."""
    scene = Scene(f"The cascade of {shortened(name, 40)}: {size}")
    width = max(len(repr(level)) for level in levels) * LETTER_WIDTH + 90
    scene.label(-50, -22, "token")
    scene.line(np.array([[-50, -10], [-50, (len(levels) - 1) * _PITCH + _HEIGHT / 2]]), theme.GREY)
    for number, level in enumerate(levels):
        top, colour = number * _PITCH, _COLOURS[level.kind]
        corners = np.array([[0, 0], [1, 0], [1, 1], [0, 1], [0, 0]]) * [width, _HEIGHT] + [0, top]
        scene.line(corners, colour, theme.translucent(colour, 0.12))
        scene.label(width / 2, top + _HEIGHT / 2, f"level {number}: {level!r}")
        scene.label(width + 60, top + _HEIGHT / 2, f"layers {2 * number}, {2 * number + 1}", theme.GREY)
        scene.arrow(np.array([[-50, top + _HEIGHT / 2], [0, top + _HEIGHT / 2]]), theme.GREY)
        scene.arrow(np.array([[width / 2, top + _HEIGHT], [width / 2, top + _PITCH]]))
        scene.label(width / 2 + 42, top + 50, f"{table['cases told apart'][number]:,} cases", theme.GREY)
    scene.label(width / 2, len(levels) * _PITCH + 12, "state")
    return scene
