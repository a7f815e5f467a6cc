"""Writing files so that a kill never leaves half of one, and noticing damage when they are read."""

import io
import json
import os
import shutil
import uuid
import warnings
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import pandas as pd

from probes.exporting import csv_text as csv_text
from workbench.errors import InputError

DISARMED = r"^'(?=[=+\-@\t\r])"
"""The apostrophe that `csv_text` adds."""
_WAITING = ".{}.newer"


class Damaged(InputError):
    """One of our files is missing or unreadable, which is not so of one from a newer release."""


def _temporary(path: Path) -> Path:
    return path.with_name(f".{path.name}.{uuid.uuid4().hex[:8]}.partial")


def write_file(path: Path, content: bytes | str) -> None:
    """Replace a file in one step."""
    temporary = _temporary(path)
    try:
        with temporary.open("wb") as file:
            file.write(content.encode() if isinstance(content, str) else content)
            file.flush()
            os.fsync(file.fileno())
        move_file(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)


def move_file(source: Path, path: Path) -> None:
    """Windows cannot replace a CSV file that is open in a spreadsheet, so the new one waits beside it."""
    waiting = path.with_name(_WAITING.format(path.name))
    is_first = not waiting.exists()
    source.replace(waiting if path.suffix == ".csv" else path)
    if _latest(path) == waiting and is_first:
        warnings.warn(f"{path} is open in another program; close it to let it be updated", stacklevel=2)


def _latest(path: Path) -> Path:
    """Put any waiting copy in place if that is possible, and say where the newest content is."""
    if (waiting := path.with_name(_WAITING.format(path.name))).exists():
        with suppress(OSError):
            waiting.replace(path)
    return waiting if waiting.exists() else path


def write_json(path: Path, content: Any) -> None:
    write_file(path, json.dumps(content, indent=2, ensure_ascii=False) + "\n")


def read_csv(path: Path, columns: Iterable[str], **options: Any) -> pd.DataFrame:
    """A table that `csv_text` wrote with at least these columns. `options` are pandas's."""
    try:
        content = _latest(path).read_bytes()
        # Pandas would take half a row, or zeroed bytes, for data.
        if b"\0" in content or not content.endswith(b"\n"):
            raise ValueError("it is cut short or zeroed")
        table = pd.read_csv(io.BytesIO(content), **options)
    except FileNotFoundError:
        raise Damaged(f"{path} is missing") from None
    except ValueError as error:
        raise Damaged(f"{path} is damaged ({str(error).strip()})") from None
    if missing := [name for name in columns if name not in table]:
        raise Damaged(f"{path} is damaged (it has no column {missing[0]!r})")
    return table


@contextmanager
def new_folder(path: Path) -> Iterator[Path]:
    """Fill a folder under a temporary name. It takes its own, which must be free or empty, when complete."""
    path = path.resolve()
    temporary = _temporary(path)
    temporary.mkdir(parents=True)
    try:
        yield temporary
        if path.is_dir():
            # The empty folder stays, since it may be a mount point or somebody's working directory.
            for child in temporary.iterdir():
                child.replace(path / child.name)
        else:
            temporary.replace(path)
    finally:
        shutil.rmtree(temporary, ignore_errors=True)


def require_own_folder(path: Path, marker: str, what: str) -> bool:
    """Whether `path` holds our `marker` file. If it holds only other things, refuse to write there."""
    if path.exists() and not path.is_dir():
        raise InputError(f"{path} is a file, and {what} needs a folder")
    if (path / marker).is_file():
        return True
    if path.exists() and any(path.iterdir()):
        raise InputError(f"{path} holds something other than {what}; choose a new or empty folder")
    return False


def read_versioned(
    path: Path, what: str, newest: int, remedy: str = "restore it from a copy"
) -> dict[str, Any]:
    """A JSON object whose `format_version` this release can read. `remedy` is what to do if it is damaged."""
    try:
        content = json.loads(path.read_bytes())
    except FileNotFoundError:
        raise Damaged(f"{path.parent} is not {what}: it has no {path.name}") from None
    except (ValueError, RecursionError) as error:
        raise Damaged(f"{path} is damaged ({error}): {remedy}") from None
    if not isinstance(content, dict):
        raise Damaged(f"{path} is damaged (it holds no JSON object): {remedy}")
    version = content.get("format_version")
    if not isinstance(version, int):
        raise InputError(f"{path.parent} is not {what}: its {path.name} has no format_version")
    if version > newest:
        raise InputError(
            f"{path} has format version {version}, and this release reads up to {newest}: upgrade"
        )
    return dict(content)
