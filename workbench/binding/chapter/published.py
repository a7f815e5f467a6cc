"""Published substitution accuracies, read from the plots of the two papers."""

_MCCOY = ("left-to-right", "right-to-left", "bidirectional", "wickel", "bag-of-words")
_POSTER = (
    "left-to-right",
    "recursive-left-to-right",
    "right-to-left",
    "recursive-right-to-left",
    "bidirectional",
    "summed",
    "multiplied",
)

FINAL_STATES = {
    "copy": dict(zip(_MCCOY, (0.87, 0.11, 0.99, 0.28, 0.0), strict=True)),
    "reverse": dict(zip(_MCCOY, (0.06, 0.99, 1.0, 0.18, 0.0), strict=True)),
    "sort": dict(zip(_MCCOY, (0.90, 0.90, 0.92, 0.88, 0.89), strict=True)),
}
"""McCoy et al. (2019)."""

EVERY_STATE = {
    "copy": dict(zip(_POSTER, (0.86, 0.86, 0.38, 0.37, 0.97, 0.94, 1.0), strict=True)),
    "reverse": dict(zip(_POSTER, (0.21, 0.22, 0.98, 0.98, 0.99, 1.0, 1.0), strict=True)),
}
"""Yedetore and Kim (2025)."""

GATE = dict(zip(_POSTER, (0.36, 0.34, 0.57, 0.58, 0.17, 0.49, 0.87), strict=True))
"""Yedetore and Kim (2025): copying, with W_hz replaced."""
