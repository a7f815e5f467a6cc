"""`python -m workbench diagnose RUN`"""

import json

from workbench.arguments import Parser
from workbench.studies import diagnose, load


def main(arguments: list[str]) -> None:
    parser = Parser(prog="python -m workbench diagnose", description="Name the algorithm that a run learned.")
    parser.add_argument("run", help="a run folder, or the name of a shipped run")
    parser.add_argument("--json", action="store_true", help="print JSON alone")
    parser.add_device()
    given = parser.parse_args(arguments)
    run = load(given.run, device=given.device)
    diagnosis = diagnose(run.model, run.task)
    print(json.dumps(diagnosis.to_json(), indent=2, allow_nan=False) if given.json else diagnosis)
