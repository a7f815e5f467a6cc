"""Numbers and lists in sentences."""

import math
from collections.abc import Iterable

LINE = 96


def percent(share: float) -> str:
    """With as many decimals as keep a model that errs from reading 100%."""
    if math.isnan(share):
        return ""
    decimals = next(n for n in range(1, 9) if share >= 1 or round(100 * share, n) < 100)
    return f"{share:.{decimals}%}"


def listed(items: Iterable[object], most: int | None = None) -> str:
    """`a`, `a and b`, or `a, b and c`; past `most`, the rest are counted."""
    names = [str(item) for item in items]
    if most is not None and len(names) > most + 1:
        names = [*names[:most], f"{len(names) - most} more"]
    return f"{', '.join(names[:-1])} and {names[-1]}" if names[1:] else names[0]
