"""`python -m workbench turing`."""

import json

from workbench.arguments import Parser
from workbench.turing.catalogue import CATALOGUE
from workbench.turing.encoding import MAX_STEPS, MAX_TOKENS, MAX_WINDOW, check_limits
from workbench.turing.loading import load

_ADVICE = {
    "out of space": f"Raise --space, or leave it out; a window has at most {MAX_WINDOW:,} tokens.",
    "out of steps": "Raise --max-steps to go on.",
    "out of tokens": "Raise --max-tokens to go on.",
}


def main(arguments: list[str]) -> None:
    parser = Parser(prog="python -m workbench turing", description="Run a Turing machine on a transformer.")
    add = parser.add_argument
    add(
        "machine",
        metavar="FILE",
        help="a bbchallenge, turingmachine.io or JFLAP file; bbchallenge text; or one of "
        + ", ".join(CATALOGUE),
    )
    add(
        "--input",
        metavar="TAPE",
        help="one character a cell, with the head on the first (default: the file's)",
    )
    add("--space", type=int, metavar="N", help="cells of tape (default: doubled until there are enough)")
    add("--max-steps", type=int, default=MAX_STEPS, metavar="N", help="of the machine (default: %(default)s)")
    add(
        "--max-tokens",
        type=int,
        default=MAX_TOKENS,
        metavar="N",
        help="over all windows (default: %(default)s)",
    )
    add("--universal", action="store_true", help="put the machine in the universal model's prompt")
    parser.add_device(otherwise="the CPU")
    add("--json", action="store_true", help="print the outcome as JSON")
    given = parser.parse_args(arguments)
    machine = load(given.machine)
    tape = machine.checked(given.input)
    check_limits(given.max_steps, given.max_tokens)

    from workbench.threads import free_threads
    from workbench.turing.running import run

    with free_threads():
        outcome = run(
            machine, tape, space=given.space, universal=given.universal,
            max_steps=given.max_steps, max_tokens=given.max_tokens, device=given.device, progress=True,
        )  # fmt: skip
    if given.json:
        print(json.dumps(outcome.to_json(), indent=2))
    else:
        print(outcome if outcome.halted else f"{outcome}\n{_ADVICE[outcome.status]}")
