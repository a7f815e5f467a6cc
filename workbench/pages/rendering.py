"""A chapter as HTML, CSV files and rows of results."""

import hashlib
import json
import math
import re
from collections import Counter
from dataclasses import asdict, dataclass, field, fields
from typing import Any

import plotly.graph_objects as go
from jinja2 import Environment, PackageLoader, StrictUndefined
from markupsafe import Markup, escape

from workbench.files import csv_text
from workbench.findings import Chapter, Check, Figure, Finding, Table

TOP_MARGIN = 44


@dataclass(frozen=True)
class Page:
    """Everything in it is plain JSON, so that it can be cached."""

    name: str
    title: str
    summary: str = ""
    body: str = ""
    tables: dict[str, str] = field(default_factory=dict)
    results: list[dict[str, Any]] = field(default_factory=list)
    error: str | None = None
    question: str = ""

    def to_json(self) -> dict[str, Any]:
        return asdict(self) | {"sha256": hashlib.sha256(json.dumps(asdict(self)).encode()).hexdigest()}

    @classmethod
    def from_json(cls, entry: Any) -> "Page":
        page = cls(*(entry[part.name] for part in fields(cls)))
        # The names become files, which must stay in the report's folder.
        named = all(re.fullmatch(r"[\w-]+\.csv", name) for name in (f"{page.name}.csv", *page.tables))
        if not named or page.to_json() != entry:
            raise ValueError("the page is damaged")
        return page


def prose(text: str) -> Markup:
    """Plain text as HTML. Only `backticks` have a meaning."""
    return Markup(re.sub(r"`([^`]+)`", r"<code>\1</code>", str(escape(text))))


def slug(text: str) -> str:
    return re.sub(r"[^a-z0-9]+", "-", text.lower()).strip("-")


def _without_title(plot: go.Figure) -> dict[str, Any]:
    """The page sets the title in HTML, where it can wrap on a narrow screen."""
    plot = go.Figure(plot)
    title = Markup((plot.layout.title.text or "").replace("<br>", " ")).striptags()
    height = (plot.layout.height or 420) - (plot.layout.margin.t or TOP_MARGIN) + TOP_MARGIN
    plot.update_layout(title_text=None, margin_t=TOP_MARGIN, height=height, width=None)
    # Plotly writes < and > as escapes, so the JSON cannot close its script element.
    return {"title": title, "height": height, "json": Markup(plot.to_json())}


TEMPLATES = Environment(
    loader=PackageLoader("workbench.pages"),
    autoescape=True,
    undefined=StrictUndefined,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {"prose": prose, "slug": slug, "without_title": _without_title}
TEMPLATES.filters["kind"] = lambda item: type(item).__name__


def render(chapter: Chapter, name: str) -> Page:
    shown = [
        item for section in chapter.sections for item in section.items if isinstance(item, Figure | Table)
    ]
    if repeated := [key for key, count in Counter(slug(item.name) for item in shown).items() if count > 1]:
        raise ValueError(f"two figures or tables are named {repeated[0]!r}")
    return Page(
        name,
        chapter.title,
        chapter.summary,
        body=TEMPLATES.get_template("chapter.html").render(chapter=chapter, name=name),
        tables={f"{name}-{slug(item.name)}.csv": csv_text(item.data) for item in shown},
        results=[_result(chapter.study, finding) for finding in chapter.findings],
        question=chapter.question,
    )


def _result(study: str, finding: Finding) -> dict[str, Any]:
    facts = ("claim", "published", "measured", "verdict", "ours", "tested")
    return {
        "study": study,
        **{name: getattr(finding, name) for name in facts},
        "checks": [_row(check) for check in finding.checks],
        "premises": [_row(premise) for premise in (*finding.premises, *finding.scale)],
    }


def _row(check: Check) -> dict[str, Any]:
    return {
        "quantity": check.quantity,
        "value": float(check.value) if math.isfinite(check.value) else None,
        "rule": check.rule,
        "passed": check.passed,
    } | ({"seeds": list(map(float, check.seeds))} if check.seeds else {})
