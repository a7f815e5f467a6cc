"""`python -m workbench automaton`: print an automaton's algebra."""

import json

from workbench.arguments import Parser
from workbench.errors import InputError


def main(arguments: list[str]) -> None:
    parser = Parser(
        prog="python -m workbench automaton",
        description="Print an automaton's semigroup, its subgroups, its cascade and the depth that follows.",
    )
    parser.add_argument(
        "source",
        nargs="?",
        metavar="NAME|FILE",
        help="a JFLAP, DOT or CSV file, or a name such as parity, C5, C2^3, grid9, flipflop, D8, S5 or dyck",
    )
    parser.add_argument("--regex", metavar="PATTERN", help="a regular expression, in place of NAME|FILE")
    parser.add_argument("--symbols", default="", help="characters to add to the pattern's alphabet")
    parser.add_argument("--start", metavar="STATE", help="the name of the start state")
    parser.add_argument("--cayley", action="store_true", help="add the Cayley table")
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    parser.add_device(used=False)
    given = parser.parse_args(arguments)
    if (given.source is None) == (given.regex is None):
        raise InputError("give one automaton: a NAME, a FILE or --regex PATTERN")
    if given.symbols and given.regex is None:
        raise InputError("--symbols goes with --regex")

    from workbench import automata

    if given.regex is None:
        automaton = automata.load(given.source, given.start)
    else:
        automaton = automata.from_regex(given.regex, given.symbols)
        automaton = automaton if given.start is None else automaton.starting_at(given.start)
    algebra = automata.analyse(automaton)
    table = algebra.cayley_table() if given.cayley else None
    if given.json:
        cayley = {} if table is None else {"elements": list(table), "cayley_table": table.to_numpy().tolist()}
        print(json.dumps(algebra.to_json() | cayley, indent=2))
    else:
        print(algebra if table is None else f"{algebra}\n\n{table.to_string()}")
