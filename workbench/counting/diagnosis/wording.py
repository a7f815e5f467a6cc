"""The formula, written out for a reader."""

import textwrap

import pandas as pd

from workbench.counting.diagnosis.forecast import FormulaRun, counted_role
from workbench.counting.diagnosis.formula import TYPES, Formula
from workbench.counting.task import TOKEN_NAMES
from workbench.diagnosis.wording import listed

_LINE = 92
_LEAST_SHARE, _MOST_TERMS = 0.02, 6
_SUBSCRIPTS = str.maketrans("0123456789", "₀₁₂₃₄₅₆₇₈₉")


def role_name(role: int) -> str:
    """`[₂` opens region 2, `1₂` is a 1 inside it, and `1₂₊` a 1 between it and the next."""
    segment, token = divmod(role, TYPES)
    name, region = TOKEN_NAMES[token], str((segment + 1) // 2).translate(_SUBSCRIPTS)
    return name if name == "BoS" else name + region + "₊" * (name in "01" and segment % 2 == 0)


def role_table(trained: FormulaRun) -> pd.DataFrame:
    rows, seen = [], trained.mix.counts.any(0).nonzero()[:, 0].tolist()
    for region in range(trained.counts.shape[1]):
        weight = trained.role_weights(region)[0].tolist()
        shares = trained.mix.shares[:, region].mean(0).tolist()
        rows += [
            (
                region + 1,
                role_name(role),
                TOKEN_NAMES[role % TYPES],
                role == counted_role(region),
                weight[role],
                shares[role],
            )
            for role in seen
        ]
    return pd.DataFrame(rows, columns=["region", "role", "token", "counted", "weight", "share"])


def region_lines(roles: pd.DataFrame) -> list[str]:
    wrapper = textwrap.TextWrapper(_LINE, initial_indent="  ", subsequent_indent=" " * 13)
    # A weight stays on the line of its count.
    lines = [
        f"region {region}:  {_terms(rows)}".replace(" #", "~#") for region, rows in roles.groupby("region")
    ]
    return [wrapper.fill(line).replace("~", " ") for line in lines]


def formula_text(formula: Formula, roles: pd.DataFrame) -> str:
    lines = ["The answer is read from the first term's share of the attention, which is split like this:"]
    lines += region_lines(roles)
    key = (
        "#1₂ counts the ones in region 2, #1₂₊ those between it and the next, and #[₂ its opening bracket. "
        "With no subscript, a count is of all such tokens that are not being counted. "
    )
    variables, (along, across) = formula.table.variables, formula.grid.size
    drift = (
        f"The weights are means: they change with {listed(variables)}. "
        f"That correction is read from fitted {along} × {across} tables."
    )
    key += "The weights are constants." if formula.grid.is_constant else drift
    return "\n".join(lines + textwrap.wrap(key, _LINE))


def _terms(roles: pd.DataFrame) -> str:
    terms = []
    for token, rows in roles[~roles.counted].groupby("token"):
        if rows.weight.max() <= 1.15 * rows.weight.min():
            terms.append((rows.share.sum(), rows.weight.mean(), token))
        else:
            terms += zip(rows.share, rows.weight, rows.role, strict=True)
    shown = [term for term in sorted(terms, reverse=True)[:_MOST_TERMS] if term[0] >= _LEAST_SHARE]
    rest = sum(term[0] for term in terms) - sum(term[0] for term in shown)
    text = [f"#{role}" for role in roles.role[roles.counted]] + [
        f"{weight:.3g} #{role}" for _, weight, role in shown
    ]
    return " + ".join(text) + (f"  (and {rest:.0%} in smaller terms)" if rest >= 0.01 else "")
