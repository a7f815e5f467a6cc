"""Reading a user's file, so that every fault is one line that names it."""

import csv
import io
import re
import unicodedata
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import TypeVar

from workbench.errors import InputError

Parsed = TypeVar("Parsed")
Row = tuple[int, list[str]]
"""A line number and its cells."""

# Soft hyphens, zero-width spaces, direction marks, variation selectors and byte order marks.
_INVISIBLE = re.compile(
    "[\u00ad\u034f\u061c\u180e\u200b-\u200f\u202a-\u202e\u2060-\u206f\ufe00-\ufe0f\ufeff]"
)
ODD_SPACE = re.compile("[\u00a0\u1680\u2000-\u200a\u202f\u205f\u3000]")


def read_input(path: Path, max_bytes: int, parse: Callable[[bytes], Parsed]) -> Parsed:
    """What `parse` makes of a file's bytes. It may raise `InputError` or `UnicodeDecodeError`."""
    try:
        with path.open("rb") as file:
            content = file.read(max_bytes + 1)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    if len(content) > max_bytes:
        raise InputError(f"{path} is larger than the limit of {max_bytes:,} bytes")
    try:
        return parse(content)
    except UnicodeDecodeError as error:
        raise InputError(f"{path} is not UTF-8 text (byte {error.start}): save it as UTF-8") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def as_seen(text: str) -> str:
    """One spelling for text that looks the same: composed accents, plain spaces and nothing invisible."""
    return unicodedata.normalize("NFC", ODD_SPACE.sub(" ", _INVISIBLE.sub("", text)))


def look_alikes(names: Iterable[str]) -> Iterator[tuple[str, str]]:
    """Pairs that may be two spellings of one name, such as `open` and `Open.`, or `1` and `1.0`."""
    first: dict[str, str] = {}
    for name in names:
        plain = unicodedata.normalize("NFKC", name.lower() if len(name) > 1 else name)
        if (other := first.setdefault(re.sub(r"(?<=\w)(\.0*|,0+)$", "", plain), name)) != name:
            yield other, name


def csv_rows(content: bytes, is_header: Callable[[list[str]], bool]) -> list[Row]:
    """The rows that hold something, cut to the columns that do.

    The separator is one that gives a header, or else the one that splits most rows.
    """
    text, tables = as_seen(content.decode()), []
    for separator in "\t;|,":
        reader = csv.reader(io.StringIO(text, newline=""), delimiter=separator, skipinitialspace=True)
        try:
            tables.append([(reader.line_num, [cell.strip() for cell in cells]) for cells in reader])
        except csv.Error as error:
            raise InputError(f"line {reader.line_num} is not CSV: {error}") from None

    def merit(table: list[Row]) -> tuple[bool, int]:
        split = [cells for _, cells in table if row_width(cells) > 1]
        return any(map(is_header, split[:100])), len(split)

    rows = max(tables, key=merit)
    used = sorted({column for _, cells in rows for column, cell in enumerate(cells) if cell})
    rows = [(line, cells) for line, cells in rows if any(cells)]
    if len(rows) * len(used) > 4 * len(text):
        raise InputError("its rows differ too much in length to be a table")
    return [(line, [cells[c] if c < len(cells) else "" for c in used]) for line, cells in rows]


def row_width(cells: list[str]) -> int:
    return max((column + 1 for column, cell in enumerate(cells) if cell), default=0)
