"""`python -m workbench zoo`"""

from workbench.arguments import Parser
from workbench.studies import zoo


def main(arguments: list[str]) -> None:
    parser = Parser(prog="python -m workbench zoo", description="List the shipped runs.")
    parser.add_argument("--json", action="store_true", help="print JSON, with each run's command and note")
    parser.add_device(used=False)
    as_json, runs = parser.parse_args(arguments).json, zoo()
    if as_json:
        print(runs.to_json(orient="records", indent=2))
    else:
        brief = runs.drop(columns=["command", "note"])
        print(brief.to_string(index=False, formatters={"accuracy": "{:.1%}".format}))
