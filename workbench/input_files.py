"""Reading a user's file, so that every fault is one line that names it."""

from collections.abc import Callable
from pathlib import Path
from typing import TypeVar

from workbench.errors import InputError

Parsed = TypeVar("Parsed")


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
