"""The programs of Weiss, Goldberg and Yahav's tasks. Positions are compared key first."""

from workbench.errors import unknown
from workbench.rasp.language import (
    SOp,
    aggregate,
    indices,
    length,
    select,
    selector_width,
    tokens,
    where,
    zip_map,
)

__all__ = ["PROGRAMS", "double_histogram", "dyck1", "dyck2", "histogram", "most_frequent", "reverse", "sort"]

PADDING = "_"
BRACKETS = {"dyck1": "()", "dyck2": "()[]"}


def key_holds(key: bool, query: bool) -> bool:
    return key


_same = select(tokens, tokens, "==")
_earlier = select(indices, indices, "<")
_so_far = select(indices, indices, "<=")
_count = selector_width(_same).named("count")
_copies_before = selector_width(_same & _earlier).named("copies_before")
_first = (_copies_before == 0).named("first")


def _reverse() -> SOp:
    opposite = (length - indices - 1).named("opposite")
    return aggregate(select(indices, opposite, "=="), tokens)


def _double_histogram() -> SOp:
    return selector_width(select(_count, _count, "==") & select(_first, _first, key_holds))


def _sort() -> SOp:
    smaller = selector_width(select(tokens, tokens, "<")).named("smaller")
    rank = (smaller + _copies_before).named("rank")
    return aggregate(select(rank, indices, "=="), tokens)


def _most_frequent() -> SOp:
    def pair(count: int, index: int) -> tuple[int, int]:
        return -count, index

    priority = zip_map(pair, where(_first, _count, 0), indices).named("priority")
    rank = selector_width(select(priority, priority, "<")).named("rank")
    return aggregate(select(rank, indices, "=="), where(_first, tokens, PADDING).named("entry"))


def _verdict(error: SOp, balanced: SOp) -> SOp:
    """F once any prefix has failed; otherwise T if this one is balanced, and P if it still may be."""

    def verdict(error_share: float, balanced: bool) -> str:
        return "F" if error_share > 0 else "T" if balanced else "P"

    error_share = aggregate(_so_far, error.named("error")).named("error_share")
    return zip_map(verdict, error_share, balanced.named("balanced"))


def _dyck1() -> SOp:
    balance = aggregate(_so_far, where(tokens == "(", 1, -1).named("step")).named("balance")
    return _verdict(balance < 0, balance == 0)


def _dyck2() -> SOp:
    def signed_kind(bracket: str) -> int:
        return {"(": 1, ")": -1}.get(bracket, 0)

    def wrong(opens: bool, level: int, surplus: float) -> bool:
        return not opens and (level < 1 or surplus != 0)

    opens = ((tokens == "(") | (tokens == "[")).named("opens")
    opened = selector_width(_so_far & select(opens, opens, key_holds)).named("opened")
    depth = (2 * opened - indices - 1).named("depth")
    level = where(opens, depth, depth + 1).named("level")
    # Brackets of one level alternate between opening and closing. Until the first mismatch, the round ones
    # among them cancel at every closing bracket, so there is no need to find the latest opening one.
    kind = tokens.map(signed_kind).named("kind")
    surplus = aggregate(_so_far & select(level, level, "=="), kind).named("surplus")
    return _verdict(zip_map(wrong, opens, level, surplus), depth == 0)


reverse = _reverse().named("reverse")
"""The input backwards."""
histogram = _count.named("histogram")
"""How often this token occurs."""
double_histogram = _double_histogram().named("double_histogram")
"""How many distinct tokens share this one's count."""
sort = _sort().named("sort")
"""The tokens in rising order."""
most_frequent = _most_frequent().named("most_frequent")
"""Distinct tokens by falling count, ties by first appearance, then `_`."""
dyck1 = _dyck1().named("dyck1")
"""For each prefix over `()`: T if it is balanced, P if it still may be, and F if not."""
dyck2 = _dyck2().named("dyck2")
"""The same over `()[]`."""

PROGRAMS = {
    str(program.name): program
    for program in (reverse, histogram, double_histogram, sort, most_frequent, dyck1, dyck2)
}
"""The programs by name."""


def library_name(typed: str) -> str:
    """The library's spelling of a name such as "Dyck-1" or "double histogram"."""
    for name in PROGRAMS:
        if name.replace("_", "") == "".join(filter(str.isalnum, typed.lower())):
            return name
    raise unknown("program", typed, PROGRAMS)
