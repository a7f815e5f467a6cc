"""The task's variables: where a probe reads each, in what code, and what erasing and swapping it do."""

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Self

import numpy as np
import pandas as pd
import plotly.graph_objects as go
import torch
from plotly.subplots import make_subplots
from torch import Tensor

import probes
from probes import theme
from probes.linear.results import CONTROLS
from probes.result import error_bars
from workbench.diagnosis.erasing import erase_variables
from workbench.diagnosis.evidence.components import MATTERS
from workbench.diagnosis.gathering import Evidence, Items, Results
from workbench.diagnosis.swapping import swap_variables
from workbench.diagnosis.wording import listed, percent
from workbench.errors import Unsupported
from workbench.failures.trials import distinct_rows
from workbench.findings import Figure, Table
from workbench.models.fitting import longest_first
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch

# A variable is decodable where a probe surely closes this much of the gap between its best control and 1.
DECODABLE, LEAST_LEAD = 0.25, 0.05
_STREAM, _MOST_VARIABLES, _MOST_CLASSES, _MOST_DRAWN, _MOST_TOLD, _TOKENS = 105, 24, 256, 6, 3, 2**15


@dataclass(frozen=True, eq=False)
class Variables(Evidence):
    """A row per variable, `site` and `metric`, with the score on held-out sequences and each control's.

    Whole numbers are probed both as classes ("accuracy") and as a quantity ("r2"). `skipped` gives the
    reason for each variable that was not probed. `shapes` has the geometry of each number at its
    best site, `erasures` a row for each erasure, and `swaps` one for each alignment search. `unswapped` gives
    the reason for each variable that had no search.
    """

    name, title, order = "variables", "Which variables it holds and uses", 50

    table: pd.DataFrame
    skipped: dict[str, str]
    shapes: pd.DataFrame
    erasures: pd.DataFrame
    swaps: pd.DataFrame
    unswapped: dict[str, str]
    codes: dict[str, probes.CodeGeometry] = field(repr=False)

    @classmethod
    def missing(cls, subject: Subject) -> str | None:
        if not subject.sample(2, _STREAM).latents:
            return "the task names no variables; give its class an `annotate(batch)` to probe for them"
        if all(label == "embedding" for label, _ in subject.anatomy.streams):
            return "no residual stream or recurrent state was found; name them with wb.adapt(streams=...)"
        return None

    @classmethod
    def gather(cls, results: Results) -> Self:
        subject = results.subject
        n = subject.rows(0.3, 2 * subject.width, least=64, most=min(4096, max(64, _TOKENS // subject.width)))
        # A repeated input would be on both sides of the probes' split.
        batch = subject.sample(n, _STREAM)
        batch = longest_first(batch[distinct_rows(batch)])
        seen = _with_class_token(batch, subject.offset) if subject.has_class_token else batch
        classes, numbers, skipped = _labels(seen, {})
        if not classes and not numbers:
            raise Unsupported("; ".join(f"`{name}` {why}" for name, why in skipped.items()))
        twins = _twins(classes)
        distinct = [name for name in classes | numbers if name not in twins]
        swaps, unswapped = swap_variables(subject, distinct if results["accuracy"].beats_guessing else [])
        unswapped |= {name: f"`{twin}` is the same variable" for name, twin in twins.items()}
        # A variable of the whole sequence is probed where a swap has found it, and not at the answer.
        found = _best_swaps(swaps).query("rank > 0")
        places = found.set_index("variable")["position"] + seen.tokens.shape[1] - batch.tokens.shape[1]
        classes, numbers, skipped = _labels(seen, places.to_dict())
        tables, first = [], subject.offset if seen is batch else 0
        probe = partial(
            probes.probe_all,
            mask=seen.mask,
            tokens=seen.tokens,
            standardize=True,
            alpha=0.1,
            seed=subject.seed,
        )
        for label, site in subject.anatomy.streams:
            own, untrained = (
                {label: subject.capture(batch, site, untrained, store=False)[site][:, first:]}
                for untrained in (False, True)
            )
            tables += [
                probe(own, labels, untrained=untrained).table for labels in (classes, numbers) if labels
            ]
        table = pd.concat(tables, ignore_index=True).rename(columns={"label": "variable"})
        control = table.filter(CONTROLS).max(axis=1).clip(lower=0)
        bar = control + np.maximum(LEAST_LEAD, DECODABLE * (1 - control))
        table = table.assign(control=control, decodable=table["low"] >= bar)
        table = table[["variable", *table.columns.drop("variable")]]
        # A variable may be present without being computed, as a token is. An absent one would give noise.
        blind = table.filter(["majority", "position_only"]).max(axis=1).clip(lower=0)
        present = table[(table["low"] > blind + DECODABLE * (1 - blind)) & ~table["variable"].isin(twins)]
        codes, rows = {}, []
        for row in _best(present)[:_MOST_DRAWN].itertuples():
            if (values := _common_values(numbers.get(row.variable))) is not None:
                site = dict(subject.anatomy.streams)[row.site]
                vectors = subject.capture(batch, site, store=False)[site][:, first:]
                code = codes[row.variable] = probes.code_geometry(vectors, values, mask=values != UNSCORED)
                rows.append((row.variable, row.site, code.shape, list(code.frequencies), code.explained))
        shapes = pd.DataFrame(rows, columns=["variable", "site", "shape", "frequencies", "explained"])
        erasures = erase_variables(subject, batch, {"accuracy": classes, "r2": numbers}, present)
        return cls(table, skipped, shapes, erasures, swaps, unswapped, codes)

    def _best(self) -> pd.DataFrame:
        return _best(self.table)

    def _erased(self) -> pd.DataFrame:
        """For each variable, the erasure that hurts where the probe reads best; else the most harmful."""
        # Elsewhere, as in the embedding, erasing may only damage what the variable is computed from.
        read = self.erasures["site"] == self.erasures["variable"].map(
            self._best().set_index("variable")["site"]
        )
        ranked = self.erasures.assign(read=read & self.erasures["hurts"])
        ranked = ranked.sort_values(["read", "hurts", "erased"], ascending=[False, False, True])
        return ranked.drop_duplicates("variable").drop(columns="read")

    def summary(self) -> str:
        best, erased, swapped = self._best(), self._erased(), _best_swaps(self.swaps)
        harmless = erased["erased"] > erased["intact"] - MATTERS

        def each(rows: pd.DataFrame, tell: Callable[[Any], str] = lambda _: "") -> list[str]:
            return [f"`{row.variable}` {tell(row)}".strip() for row in rows.itertuples()]

        read, shaped = best[best["decodable"]], self.shapes[self.shapes["shape"] != "unstructured"]
        sentences = {
            "A linear probe reads {}.": each(read, lambda x: f"{_where(x.site)} ({_score(x)})"),
            "No probe clearly beats its controls on {}.": each(best[~best["decodable"]]),
            "The values of {}.": each(shaped, lambda x: f"lie on {_shape(x)} {_where(x.site)}"),
            "Erasing {}.": each(erased[erased["hurts"]], _erasure),
            "Erasing {} costs under two points.": each(erased[harmless]),
            "Erasing {} cannot be told from a random edit.": each(erased[~harmless & ~erased["hurts"]]),
            "Another input's value can be swapped in for {}.": each(swapped[swapped["rank"] > 0], _swap),
            "At the places tried, no swap was found for {}.": each(swapped[swapped["rank"] == 0]),
        }
        return " ".join(text.format(listed(items, _MOST_TOLD)) for text, items in sentences.items() if items)

    def lines(self) -> list[str]:
        reasons = pd.Series({f"`{name}`": why for name, why in self.unswapped.items()}, dtype=str)
        return [f"`{name}` was not probed: it {why}." for name, why in self.skipped.items()] + [
            f"No swap was tried for {listed(same.index, _MOST_TOLD)}: {why}."
            for why, same in reasons.groupby(reasons, sort=False)
        ]

    def plot(self) -> go.Figure:
        best = self._best()[:_MOST_DRAWN]
        columns = 2 if len(best) == 4 else min(3, len(best))
        rows = -(-len(best) // columns)
        titles = [theme.text(name) for name in best["variable"]]
        figure = make_subplots(rows, columns, subplot_titles=titles, horizontal_spacing=0.1)
        for number, chosen in enumerate(best.itertuples()):
            own = self.table[
                (self.table["variable"] == chosen.variable) & (self.table["metric"] == chosen.metric)
            ]
            at, x = {"row": number // columns + 1, "col": number % columns + 1}, own["site"].map(theme.text)
            shared = {"x": x, "showlegend": not number, "mode": "lines+markers"}
            figure.add_scatter(
                y=own["score"], error_y=error_bars(own), name="probe", line_color=theme.BLUE, **shared, **at
            )
            line = {"color": theme.GREY, "dash": "dash"}
            figure.add_scatter(y=own["control"], name="best control", line=line, **shared, **at)
            axis = "held-out R²" if chosen.metric == "r2" else "held-out accuracy"
            figure.update_yaxes(title_text=axis, range=[-0.05, 1.05], **at)
        count = f"{self._best()['decodable'].sum()} of {len(self._best())}"
        figure.update_annotations(font_size=13)
        return theme.style(
            figure, f"Variables that a probe reads better than its controls: {count}", height=130 + 260 * rows
        )

    def items(self) -> Items:
        caption = (
            "Ridge probes on the residual stream or recurrent state, over all positions that have a label, "
            "scored on inputs that they were not fitted to. The controls are the commonest value, shuffled "
            "labels, the token alone, the position alone, and the same model with shuffled weights. A "
            "variable that can be decoded is not necessarily used."
        )
        best = self._best()
        shown = {
            "variable": best["variable"],
            "best site": best["site"],
            "score": [_score(row) for row in best.itertuples()],
            "decodable": best["decodable"].map({True: "yes", False: "no"}),
        }
        for column, rows, tell in (
            ("code", self.shapes, _shape),
            ("erasing it", self._erased(), _erasure),
            ("swapping it", _best_swaps(self.swaps), _swap),
        ):
            told = {row.variable: tell(row) for row in rows.itertuples()}
            shown |= {column: best["variable"].map(told).fillna("")} if told else {}
        rule = (
            f"Decodable means that the probe removes at least {DECODABLE:.0%} of its best control's error. "
            "Erasure is by LEACE, beside a random edit of the same rank; it also removes what is correlated "
            "with the variable. A swap is scored on the held-out answers that it should change."
        )
        codes = [
            Figure(
                f"code-{number}", code.plot(), code.points, f"The mean activation for each value of `{name}`."
            )
            for number, (name, code) in enumerate(self.codes.items())
            if code.shape != "unstructured"
        ]
        table = Table("variables", pd.DataFrame(shown), rule)
        return Figure("probes", self.plot(), self.table, caption), table, *codes[:_MOST_TOLD], *self.lines()


def _best(table: pd.DataFrame) -> pd.DataFrame:
    """For each variable: the highest decodable score, at the earliest site among near ties."""
    merit = table["score"].fillna(-1).round(2) + 2 * table["decodable"]
    best = table.loc[merit.groupby(table["variable"], sort=False).idxmax()]
    return best.sort_values("decodable", ascending=False, kind="stable")


def _best_swaps(swaps: pd.DataFrame) -> pd.DataFrame:
    """For each variable, a swap that works if one does; chosen on other pairs than it is scored on."""
    merit = swaps["validation"].fillna(0) + 4 * (swaps["rank"] > 0) - 2 * swaps["is_answer"]
    return swaps.loc[merit.groupby(swaps["variable"], sort=False).idxmax()]


def _twins(classes: dict[str, Tensor]) -> dict[str, str]:
    """The variables that only renumber an earlier one, each with that one."""
    firsts: dict[bytes | str, str] = {}
    for name, values in classes.items():
        _, first, codes = np.unique(values.numpy(), return_index=True, return_inverse=True)
        firsts[name] = firsts.setdefault(first[codes].tobytes(), name)
    return {name: firsts[name] for name in classes if firsts[name] != name}


def _common_values(values: Tensor | None) -> Tensor | None:
    """A number without the values that are too rare to have a mean, if four or more are left."""
    if values is None or values.ndim > 2:
        return None
    levels, places, counts = values.unique(return_inverse=True, return_counts=True)
    common = (levels != UNSCORED) & ((counts >= 5) | (not levels.equal(levels.round())))
    return values.where(common[places], UNSCORED) if common.sum() >= 4 else None


def _shape(row: Any) -> str:
    circles = f"circles (frequencies {listed(row.frequencies)})" if row.frequencies[1:] else "a circle"
    return {"line": "a line", "circles": circles}.get(row.shape, row.shape)


def _erasure(row: Any) -> str:
    return f"{_where(row.site)} leaves {percent(row.erased)} right (a random edit, {percent(row.random)})"


def _swap(row: Any) -> str:
    if not row.rank:
        return f"none found: {row.reason}"
    doubt = ", though it cannot be told from the answer there" * row.is_answer
    return f"{_where(row.site)}, position {row.position} (rank {row.rank}, in {percent(row.accuracy)}{doubt})"


def _where(site: str) -> str:
    return (
        site
        if site.startswith("after")
        else f"at the {site}"
        if " " in site or site == "embedding"
        else f"at `{site}`"
    )


def _score(row: Any) -> str:
    if row.metric == "r2":
        return f"R² {row.score:.2f}, control {row.control:.2f}"
    return f"{percent(row.score)}, control {percent(row.control)}"


def _with_class_token(batch: Batch, before: int) -> Batch:
    """The model's own first positions too, with the answer at the very first."""

    def longer(x: Tensor, value: int) -> Tensor:
        return torch.cat([x.new_full((len(x), before, *x.shape[2:]), value), x], 1)

    tokens = longer(batch.tokens.long(), int(batch.tokens.max()) + 1)
    targets = torch.full_like(tokens, UNSCORED).index_fill(1, torch.tensor(0), 0)
    latents = {
        name: longer(x if x.is_floating_point() else x.long(), UNSCORED)
        if x.shape[:2] == batch.tokens.shape
        else x
        for name, x in batch.latents.items()
    }
    return Batch(tokens, targets, latents, mask=None if batch.mask is None else longer(batch.mask, 1))


def _labels(
    batch: Batch, places: dict[str, int]
) -> tuple[dict[str, Tensor], dict[str, Tensor], dict[str, str]]:
    """The variables that are classes and those that are quantities, per token, and the others' faults."""
    classes: dict[str, Tensor] = {}
    numbers: dict[str, Tensor] = {}
    skipped = {}
    for name, latent in batch.latents.items():
        values = _per_token(latent, batch, places.get(name))
        if values is None:
            skipped[name] = (
                f"has shape {list(latent.shape[1:])} for a sequence of {batch.tokens.shape[1]} tokens"
            )
            continue
        known = values[values != UNSCORED]
        counts = known.unique(return_counts=True)[1]
        if len(counts) < 2 or len(known) - counts.max() < 20 or not known.isfinite().all():
            skipped[name] = (
                "hardly varies" if known.isfinite().all() else "holds NaN; mark those places with -100"
            )
        elif len(classes | numbers) >= _MOST_VARIABLES:
            skipped[name] = f"comes after the first {_MOST_VARIABLES} variables"
        else:
            is_class = not values.is_floating_point() and values.ndim == 2
            classes |= {name: values} if is_class and len(counts) <= _MOST_CLASSES else {}
            numbers |= {name: values.float()} if not is_class or len(counts) > 2 else {}
    return classes, numbers, skipped


def _per_token(latent: Tensor, batch: Batch, at: int | None) -> Tensor | None:
    """A variable of the whole sequence is placed `at`, or where the first answer is given, or at the end."""
    latent, grid = latent if latent.is_floating_point() else latent.long(), batch.tokens.shape
    real = torch.ones(grid, dtype=torch.bool) if batch.mask is None else batch.mask.bool()
    if latent.shape in (grid[:1], (len(batch), 1)):
        place = real.cumsum(1).argmax(1)
        if batch.targets.shape == grid:
            place = (batch.targets != UNSCORED).long().argmax(1)
        place = place if at is None else torch.full_like(place, at)
        latent = latent.new_full(grid, UNSCORED).scatter(1, place[:, None], latent.reshape(-1, 1))
    if latent.shape[:2] != grid or latent.ndim > 3:
        return None
    return latent.where(real if latent.ndim == 2 else real[..., None], UNSCORED)
