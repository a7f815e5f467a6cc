"""Finding a machine by name or path, and choosing its reader."""

import os
import re
from pathlib import Path

from workbench.errors import InputError, unknown
from workbench.input_files import as_seen, read_input
from workbench.turing.catalogue import CATALOGUE
from workbench.turing.formats import bbchallenge, jflap, turingmachine_io
from workbench.turing.machine import TuringMachine

MAX_BYTES = 1_000_000


def load(source: str | Path) -> TuringMachine:
    """A machine from the catalogue, from bbchallenge text, or from a bbchallenge, YAML or JFLAP file."""
    if not isinstance(source, str | Path):
        raise InputError(f"load takes a name, a path or bbchallenge text, not {source!r:.40}")
    if isinstance(source, str) and not os.path.isfile(source):  # noqa: PTH113 (Path raises on a long name)
        if source.lower() in CATALOGUE:
            return CATALOGUE[source.lower()]
        if bbchallenge.looks_like(source):
            return bbchallenge.parse(source, source)
        if re.fullmatch(r"[\w-]*", source) and not os.path.exists(source):  # noqa: PTH110
            raise unknown("machine or file", source[:60], CATALOGUE)
    path = Path(os.path.expanduser(source))  # noqa: PTH111 (Path raises on an unknown user)
    return read_input(path, MAX_BYTES, lambda content: _parse(content, path))


def _parse(content: bytes, path: Path) -> TuringMachine:
    suffix = path.suffix.lower()
    if suffix in (".jff", ".xml") or content.lstrip().startswith(b"<"):
        return jflap.parse(content, path.stem)
    text = content.decode("utf-8-sig")
    if suffix in (".yaml", ".yml", ".json") or re.search(
        r"^ *(table|source code):", as_seen(text), re.MULTILINE
    ):
        return turingmachine_io.parse(text, path.stem)
    return bbchallenge.parse(text, path.stem)
