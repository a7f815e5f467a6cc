"""Write a program as a Python file that needs only NumPy."""

import io
from importlib.resources import files
from pathlib import Path

import numpy as np

from workbench.decompiler.code import DISTANCE, ONE, PROMPTS, Line
from workbench.decompiler.printing import ProgramText
from workbench.errors import InputError
from workbench.files import require_own_folder, write_file

_BODY = '''

{listing}

VOCAB = {vocab!r}
CLASSES = {classes!r}
with np.load(__file__.removesuffix("program.py") + "tables.npz") as file:
    T = {{name: file[name].astype(float) for name in file.files}}


def logits(sequence: Any) -> np.ndarray:
    numbers = numbered(sequence, VOCAB, {prefix}, {longest})
    n = len(numbers)
    tokens, indices, prompts = np.eye({tokens})[numbers], np.eye(n), np.eye({prompts})
    one, distance = np.ones((1, 1)), np.arange(n)[:, None] - np.arange(n)
{lines}
    return (answer + np.zeros(({outputs}, 1)))[{dropped}:]


def run(tokens: Any) -> np.ndarray:
    """The answers to one sequence, or to each of several that have the same length."""
    if not isinstance(tokens, str) and len(tokens) and np.ndim(tokens[0]):
        return np.stack([run(sequence) for sequence in tokens])
    return logits(tokens).argmax(1)
'''


def require_room(folder: Path) -> None:
    """A folder that holds other things may hold a `program.py` of the user's own."""
    require_own_folder(folder, "tables.npz", "a program")


def save(listing: ProgramText, text: str, longest: float, folder: Path) -> None:
    """Users' token names reach the file only through `repr`, in lists and in comments."""
    code, frame, tables, lines = listing.code, listing.frame, dict[str, np.ndarray](), []
    for name, line in code.lines.items():
        if line.kind != "divide":
            lines.append(f"    {listing.names[name]} = {_expression(listing, name, line, tables)}")
    body = _BODY.format(
        listing="\n".join(f"# {row}".rstrip() for row in text.splitlines()),
        vocab=[str(token) for token in frame.task.vocab],
        classes=list(frame.classes),
        prefix=frame.prefix,
        longest="math.inf" if longest == np.inf else longest,
        tokens=len(frame.task.vocab) + frame.prefix,
        prompts=code.sizes.get(PROMPTS, 0),
        lines="\n".join(lines),
        outputs=frame.prompts or "n",
        dropped=0 if frame.prompts else frame.prefix,
    )
    packed = io.BytesIO()
    np.savez_compressed(packed, allow_pickle=False, **tables)
    require_room(folder)
    try:
        folder.mkdir(parents=True, exist_ok=True)
        write_file(folder / "tables.npz", packed.getvalue())
        write_file(folder / "program.py", (files(__package__) / "standalone.py").read_text("utf-8") + body)
    except OSError as error:
        raise InputError(f"cannot write to {folder}: {error.strerror}; choose another folder") from None


def _expression(listing: ProgramText, name: str, line: Line, tables: dict[str, np.ndarray]) -> str:
    printed = {(owner, term.reads): table for table, (owner, term) in listing.tables.items()}
    names, own, parts = listing.names, listing.names[name], []
    for number, term in enumerate(line.terms):
        key = printed.get((name, term.reads), f"{own}.{'bias' if term.reads == (ONE,) else number}")
        tables[key], reads = term.table.numpy(), ", ".join(names[read] for read in term.reads)
        if term.reads == (DISTANCE,):
            parts.append(f"T[{key!r}][distance + {len(term.table) // 2}]")
        elif line.rotary:
            parts.append(f"rotary_select({reads.replace(',', ' + np.zeros((n, 1)),')}, T[{key!r}])")
        else:
            parts.append(f"{'select' if line.kind == 'select' else 'project'}({reads}, T[{key!r}])")
    total, after = " + ".join(parts) or "0", f"T['{own}.after']"
    if line.after is not None:
        tables[f"{own}.after"] = line.after.numpy()
    if line.kind == "aggregate":
        return f"{names[line.operands[0]]} @ ({names[line.operands[1]]} + np.zeros((n, 1)))"
    if line.kind == "lookup":
        return f"{after}[lookup({parts[0]}, T['T1'])]"
    if line.kind == "select":
        sight = ["(distance >= 0)"] * line.causal + [f"(abs(distance) < {line.window})"] * bool(line.window)
        return (
            f"attend({total}, {' & '.join(sight) or 'np.ones((1, n), bool)'}{', hard=True' * line.is_hard})"
        )
    if line.kind == "map":
        return f"{listing.code.activation}({total}) @ {after}"
    call = {"scale": "rms", "threshold": "threshold"}.get(line.kind)
    return f"{call}({total}, {after})" if call else total
