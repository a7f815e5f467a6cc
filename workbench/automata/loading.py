"""Find an automaton by its name or its file."""

from pathlib import Path

from workbench.automata.automaton import Automaton
from workbench.automata.catalogue import EXAMPLES, by_name
from workbench.automata.readers.dot import read_dot
from workbench.automata.readers.jflap import read_jflap
from workbench.automata.readers.tables import read_csv
from workbench.errors import InputError
from workbench.input_files import as_seen, read_input

MAX_FILE_BYTES = 2_000_000
_READERS = {
    **dict.fromkeys((".jff", ".xml"), read_jflap),
    **dict.fromkeys((".dot", ".gv"), read_dot),
    **dict.fromkeys((".csv", ".tsv", ".txt"), read_csv),
}


def load(source: str | Path, start: int | str | None = None) -> Automaton:
    """An automaton from the catalogue ("S5"), a JFLAP, DOT or CSV file, or a pattern ("regex:(ab)*").

    `start` is a state's name or number, in place of the one that the source marks.
    """
    start = as_seen(start) if isinstance(start, str) else start
    if isinstance(source, str) and source.startswith("regex:"):
        from workbench.automata.readers.regex import from_regex

        automaton = from_regex(source.removeprefix("regex:"))
    elif isinstance(source, str) and (named := by_name(source)) is not None:
        automaton = named
    elif isinstance(source, str | Path):
        return _read(Path(source).expanduser(), start)
    else:
        raise InputError(f"load takes a name or a path, not {source!r:.40}; `from_table` takes a table")
    return automaton if start is None else automaton.starting_at(start)


def _read(path: Path, start: int | str | None) -> Automaton:
    reader = _READERS.get(path.suffix.lower())
    if not path.exists():
        if path.suffix or len(path.parts) > 1:
            raise InputError(f"there is no file {path}")
        raise InputError(f"unknown automaton {str(path)!r}: give a file or a name like {', '.join(EXAMPLES)}")
    if reader is None or path.is_dir():
        raise InputError(f"{path} is not an automaton's file, whose name ends in {', '.join(_READERS)}")
    return read_input(path, MAX_FILE_BYTES, lambda content: reader(content).complete(path.stem, start))
