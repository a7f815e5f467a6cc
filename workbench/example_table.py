"""The columns of a data set, read as text from a CSV file or a DataFrame."""

import re
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import model_validator

from workbench.errors import InputError
from workbench.input_files import Row, as_seen, csv_rows, read_input, row_width
from workbench.settings import Settings

Split = Literal["train", "test"]
MAX_FILE_BYTES, MAX_ROWS = 20_000_000, 200_000

_HEADERS = {
    "input": ("input", "prompt", "sequence", "text"),
    "output": ("output", "target", "label", "answer"),
    "split": ("split",),
}
_SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("test", "testing", "val", "valid", "validation", "dev", "eval"), "test"),
}
_ITEM = r"""-?\d+(?:\.\d+)?|'[^'\s]+'|"[^"\s]+\""""
_ITEMS = rf"(?:{_ITEM})(?:(?:, ?| )(?:{_ITEM}))*,?"
_LIST = re.compile(rf"\[ ?{_ITEMS}\]|\({_ITEMS}\)|(?:{_ITEM})(?:, (?:{_ITEM}))*")
_TYPED = re.compile(r"\b(?:tensor|array|np\.u?int\d+)\((-?\d+|\[[-\d, ]+\])(?:, dtype=[\w.]+)?\)")
_ROUNDED = re.compile(r"\d([.,]\d+)?[eE]\+\d\d+")
_IN_THOUSANDS = re.compile(r"[1-9]\d{0,2}([ ,.']\d{3})*|0")


class ExampleTable(Settings):
    """A data set's columns, as text. `split` may be empty."""

    input: tuple[str, ...]
    output: tuple[str, ...]
    split: tuple[Split, ...] = ()

    @model_validator(mode="after")
    def _whole(self) -> Self:
        if not 0 < len(self.input) == len(self.output) == len(self.split or self.input):
            raise ValueError("the columns of the examples must be equally long, and not empty")
        return self


def read_table(source: Any) -> ExampleTable:
    """The table in a CSV file or a DataFrame."""
    if isinstance(source, str | Path):
        return read_input(Path(source).expanduser(), MAX_FILE_BYTES, _from_csv)
    if not hasattr(source, "columns"):
        raise InputError(f"examples come from a CSV file or a DataFrame, not from {source!r:.40}")
    cells = source.astype(object).where(source.notna(), "").itertuples(name=None)
    rows = [(name, [cell_text(cell) for cell in row]) for name, *row in cells]
    return _table([str(name) for name in source.columns], [row for row in rows if any(row[1])], "row")


def cell_text(value: Any) -> str:
    """A list is its items with spaces between, and a whole number loses the `.0` that pandas may give it."""
    value = value.tolist() if hasattr(value, "tolist") else value
    if isinstance(value, list | tuple):
        return " ".join(map(cell_text, value))
    return as_seen(str(int(value) if isinstance(value, float) and value.is_integer() else value)).strip()


def _from_csv(content: bytes) -> ExampleTable:
    rows = csv_rows(content, _is_header)
    if not rows:
        raise InputError("it is empty")
    place = next((place for place, (_, cells) in enumerate(rows[:100]) if _is_header(cells)), 0)
    header = rows[place][1]
    return _table(header, [row for row in rows[place + 1 :] if row[1] != header], "line")


def _columns(header: list[str]) -> dict[str, list[int]]:
    """For each role, the columns that bear the first of its names to occur."""
    names = [re.sub(r"[\W_]", "", cell.lower()).removesuffix("s") for cell in header]
    found = {role: next((name for name in known if name in names), None) for role, known in _HEADERS.items()}
    return {role: [c for c, name in enumerate(names) if name == found[role]] for role in found if found[role]}


def _is_header(cells: list[str]) -> bool:
    return {"input", "output"} <= _columns(cells).keys()


def _table(header: list[str], body: list[Row], unit: str) -> ExampleTable:
    if not _is_header(header):
        raise InputError(f"the columns must be named input and output, not {', '.join(header)!r:.80}")
    if not 0 < len(body) <= MAX_ROWS:
        raise InputError(f"there are {len(body):,} examples, and there must be from 1 to {MAX_ROWS:,}")
    for line, cells in body:
        if row_width(cells) > row_width(header):
            raise InputError(f"{unit} {line} has more cells than the header; quote any cell with a separator")
    table: dict[str, Any] = {}
    for role, (column, *others) in _columns(header).items():
        if others:
            raise InputError(f"two columns are named {header[column]!r}: rename or delete one")
        texts = [" ".join(cells[column].split()) for _, cells in body]
        for (line, _), text in zip(body, texts, strict=True):
            if not text:
                raise InputError(f"{unit} {line} has no {role}: fill it in, or delete the {unit}")
            if role == "split" and text.lower() not in _SPLITS:
                raise InputError(f"{unit} {line} has the split {text!r:.40}: write train or test")
            if _ROUNDED.fullmatch(text):
                raise InputError(f"{unit} {line} has {text!r:.40}, a rounded number: save the column as text")
            if re.search(r"[\x00-\x1f]", text):
                raise InputError(f"{unit} {line} has a control character in {text!r:.40}: delete it")
        table[role] = [_SPLITS[text.lower()] for text in texts] if role == "split" else _unformatted(texts)
    return ExampleTable(**table)


def _unformatted(texts: list[str]) -> list[str]:
    """Pandas saves whole numbers as `12.0`, and lists as `[1, 2]` or `tensor([1, 2])`. Keep the numbers."""
    texts = [_TYPED.sub(r"\1", text) for text in texts] if all(map(_TYPED.search, texts)) else texts
    if all(re.fullmatch(r"-?\d+\.0", text) for text in texts):
        return [text.removesuffix(".0") for text in texts]
    grouped = [text for text in texts if not text.isdecimal()]
    if 0 < len(grouped) < len(texts) and all(map(_IN_THOUSANDS.fullmatch, texts)):
        raise InputError(
            f"{grouped[0]!r:.40} may be one number or several: write it as 1234, or as a list, [1, 234]"
        )
    if not (all(map(_LIST.fullmatch, texts)) and any(" " in text for text in texts)):
        return texts
    items = (re.findall(_ITEM, text) for text in texts)
    return [" ".join(item[1:-1] if item[0] in "'\"" else item for item in row) for row in items]
