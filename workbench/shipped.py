"""Where the shipped runs and recorded results are."""

from pathlib import Path

from workbench.errors import InputError, unknown

_PACKAGE = Path(__file__).parent
# A wheel carries the folder inside the package, and a checkout has it alongside.
DATA = _PACKAGE / "data" if (_PACKAGE / "data").is_dir() else _PACKAGE.parent / "data"


def shipped_names() -> list[str]:
    return sorted(config.parent.name for config in DATA.glob("runs/*/config.json"))


def run_folder(name: str | Path) -> Path:
    """The folder at that path, or else the shipped run of that name."""
    if Path(name).is_dir():
        return Path(name)
    if Path(name).name != str(name) or Path(name).exists():
        raise InputError(f"there is no run folder at {name}")
    if str(name) not in shipped_names():
        raise unknown("run", str(name), shipped_names())
    return DATA / "runs" / name
