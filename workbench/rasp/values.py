"""What a program's values are: when two are the same, and what their mean is."""

import math
from collections.abc import Hashable, Iterable, Sequence, Sized
from fractions import Fraction
from functools import lru_cache
from numbers import Rational, Real
from typing import Any

import numpy as np

from workbench.errors import InputError

MAX_TOKENS = 1024
LARGEST_DENOMINATOR = 10**6
ROUNDING_ERROR = 2e-15


def plain(value: Any) -> Any:
    """A numpy scalar as the Python value that it stands for."""
    return value.item() if isinstance(value, np.generic) else value


def as_sequence(sequence: Any) -> list[Any]:
    if not isinstance(sequence, Iterable):
        raise InputError(f"a program takes a string or a list of tokens, not {sequence!r:.40}")
    return [plain(token) for token in (sequence.tolist() if hasattr(sequence, "tolist") else sequence)]


def identity(value: Any) -> Hashable:
    """A key that tells apart what a function could: 1, 1.0 and True are equal, and yet not the same."""
    return "nan" if isinstance(value, float) and math.isnan(value) else (value, repr(value))


def is_number(value: Any) -> bool:
    return isinstance(value, Rational) or (isinstance(value, Real) and math.isfinite(value))


@lru_cache(maxsize=2**16, typed=True)
def exact(number: Any) -> Fraction:
    """A number as a fraction: a simple one within rounding error of it, or else its decimal digits."""
    if isinstance(number, Rational):
        return Fraction(number)
    decimal = Fraction(repr(float(number)))
    # Large floats are so far apart that fractions with large denominators would fit them by chance.
    largest = int(LARGEST_DENOMINATOR / max(1, abs(number)) ** 0.5)
    simple = decimal.limit_denominator(largest) if largest else decimal
    return simple if math.isclose(simple, number, rel_tol=ROUNDING_ERROR) else decimal


def rounded(fraction: Fraction) -> int | float:
    return int(fraction) if fraction.denominator == 1 else float(fraction)


def mean(values: Sequence[Any]) -> Any:
    """The mean of numbers, rounded once, so that their order cannot matter. Other values must agree."""
    if all(map(is_number, values)):
        return rounded(sum(map(exact, values), Fraction()) / len(values))
    for value in values[1:]:
        if identity(value) != identity(values[0]):
            raise ValueError(f"cannot average {values[0]!r} and {value!r}")
    return values[0]


def possible_means(numbers: Sequence[Any], most: int, limit: int) -> list[int | float] | None:
    """The mean of every multiset of up to `most` of the numbers; None if there are more than `limit`."""
    unit = math.lcm(*(exact(number).denominator for number in numbers))
    steps, sums = {int(exact(number) * unit) for number in numbers}, {0}
    means: set[Fraction] = set()
    for count in range(1, most + 1):
        previous, sums = sums, set()
        for step in steps:
            sums.update(total + step for total in previous)
            if len(sums) > limit:
                return None
        means.update(Fraction(total, count * unit) for total in sums)
        if len(means) > limit:
            return None
    return [rounded(value) for value in means]


def distinct(values: Iterable[Any]) -> tuple[Any, ...]:
    """Each value once: the others in order of appearance, then the numbers in rising order."""
    unique = {identity(value): value for value in values}.values()
    return (*(v for v in unique if not is_number(v)), *sorted(filter(is_number, unique)))


def numbering(values: Iterable[Any]) -> dict[Hashable, int]:
    return {identity(value): number for number, value in enumerate(values)}


def vocabulary(tokens: Iterable[Any]) -> tuple[Any, ...]:
    """The distinct tokens, in the order given. A set has no order, so it is sorted."""
    if not isinstance(tokens, Iterable):
        raise InputError(f"the vocabulary must be a string or a list of tokens, not {tokens!r:.40}")
    if isinstance(tokens, Sized) and len(tokens) > MAX_TOKENS:
        raise InputError(f"the vocabulary has {len(tokens):,} tokens; the limit is {MAX_TOKENS:,}")
    listed = sorted(tokens, key=repr) if isinstance(tokens, set | frozenset) else as_sequence(tokens)
    try:
        unique = tuple({identity(token): token for token in map(plain, listed)}.values())
    except TypeError as error:
        raise InputError(f"tokens must be strings, numbers or tuples: {error}") from None
    if not unique:
        raise InputError("the vocabulary is empty")
    return unique


def shown(value: Any) -> str:
    """A value in few characters, for a cell of a table."""
    if isinstance(value, tuple):
        return f"({', '.join(map(shown, value))})"
    return f"{value:.3g}" if isinstance(value, float) else str(value)
