"""Finding a machine by name or path, and choosing its reader."""

import os
import re
from pathlib import Path

from workbench.errors import InputError, unknown
from workbench.turing.catalogue import CATALOGUE
from workbench.turing.formats import bbchallenge, jflap, turingmachine_io
from workbench.turing.machine import TuringMachine

MAX_BYTES = 1_000_000


def load(source: str | Path) -> TuringMachine:
    """A machine from the catalogue, from bbchallenge text, or from a bbchallenge, YAML or JFLAP file."""
    if isinstance(source, str) and not os.path.isfile(source):  # noqa: PTH113 (Path raises on a long name)
        if source.lower() in CATALOGUE:
            return CATALOGUE[source.lower()]
        if bbchallenge.looks_like(source):
            return bbchallenge.parse(source, source)
        if re.fullmatch(r"[\w-]*", source) and not os.path.exists(source):  # noqa: PTH110
            raise unknown("machine or file", source[:60], CATALOGUE)
    path = Path(source)
    try:
        with path.open("rb") as file:
            return _parse(file.read(MAX_BYTES + 1), path)
    except OSError as error:
        raise InputError(f"cannot read {path}: {error.strerror}") from None
    except UnicodeDecodeError:
        raise InputError(f"{path} is not UTF-8 text") from None
    except InputError as error:
        raise InputError(f"{path}: {error}") from None


def _parse(content: bytes, path: Path) -> TuringMachine:
    if len(content) > MAX_BYTES:
        raise InputError(f"the file is larger than the limit of {MAX_BYTES:,} bytes")
    suffix = path.suffix.lower()
    if suffix in (".jff", ".xml") or content.lstrip().startswith(b"<"):
        return jflap.parse(content, path.stem)
    text = content.decode("utf-8-sig")
    if suffix in (".yaml", ".yml", ".json") or re.search(r"^ *(table|source code):", text, re.MULTILINE):
        return turingmachine_io.parse(text, path.stem)
    return bbchallenge.parse(text, path.stem)
