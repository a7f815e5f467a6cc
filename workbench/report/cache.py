"""Rendered pages, kept beside the activations while the code, data and libraries stay the same."""

import hashlib
import json
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

import probes
import workbench
from workbench.devices import describe_device, resolve_device
from workbench.files import write_json
from workbench.pages import Page
from workbench.report.recovery import DAMAGE
from workbench.shipped import DATA

LIBRARIES = ("numpy", "pandas", "plotly", "scikit-learn", "torch", "transformer-lens")


def current_key() -> str:
    digest = hashlib.sha256(repr([describe_device(resolve_device()), *map(version, LIBRARIES)]).encode())
    for root in (Path(workbench.__file__).parent, Path(probes.__file__).parent, DATA):
        for path in sorted(root.rglob("*")):
            if path.is_file() and "__pycache__" not in path.parts:
                digest.update(path.relative_to(root).as_posix().encode() + path.read_bytes())
    return digest.hexdigest()


def _folder() -> Path:
    return probes.Store().folder / "report-pages"


def read_page(name: str, key: str) -> Page | None:
    with suppress(OSError, *DAMAGE):
        entry = json.loads((_folder() / f"{name}.json").read_bytes())
        if entry["key"] == key:
            return Page.from_json(entry["page"])
    return None


def write_page(page: Page, key: str) -> None:
    # A full or read-only disk costs only the caching.
    with suppress(OSError):
        _folder().mkdir(parents=True, exist_ok=True)
        write_json(_folder() / f"{page.name}.json", {"key": key, "page": page.to_json()})


def clear_pages() -> None:
    for path in _folder().glob("*.json"):
        path.unlink()
