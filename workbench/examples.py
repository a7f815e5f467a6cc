"""A fixed data set as a task, with some of its rows held out."""

import hashlib
import sys
from dataclasses import replace
from functools import lru_cache
from itertools import pairwise
from typing import Any, ClassVar, Self

import torch
from jaxtyping import Bool, Float, Int
from pydantic import Field, field_validator
from torch import Tensor, nn

from probes.hooks.running import evaluating
from workbench.errors import InputError
from workbench.example_table import ExampleTable, Split, cell_text, read_table
from workbench.example_tokens import SEPARATOR, Answer, NumberedRows, Numbers, infer, numbered, split_cell
from workbench.input_files import as_seen
from workbench.task import UNSCORED, Batch, Task

_LEAK = "the model sees later tokens, and so would read a continuation's answer: use a causal model"


class Examples(Task):
    """Rows of input and output, from a CSV file or a DataFrame. `sample` draws from the held-out rows.

    With `answer="class"`, `3 + 4` has the one answer `7`, at its last token. With `"labels"`, `1011` has
    the answers `1101`, one a position. With `"continuation"`, `12+7=` goes on with `19`, each token predicted
    from those before it. The rows are part of the task, so a saved run does not need the file.
    """

    kind: ClassVar[str] = "examples"
    argument: ClassVar[str | None] = "data"

    data: ExampleTable = Field(repr=False)
    """A CSV file with the columns input and output, and optionally split."""
    test_share: float = Field(default=0.3, gt=0, le=1)
    """The share of the inputs to hold out, where there is no split column."""
    split_seed: int = 0
    """Fixes which inputs are held out."""
    split: Split = "test"
    """The rows to score on. Training always takes the train split."""
    # `answer` and `vocab` are members of every task, so the fields that they set have other names.
    answer_kind: Answer | None = Field(default=None, serialization_alias="answer")
    """What an output is: class, labels (one a position) or continuation. Inferred unless given."""
    token_names: tuple[str, ...] = Field(default=(), serialization_alias="vocab", repr=False)
    """The tokens, in the model's order; those in the data unless given."""
    classes: tuple[str, ...] = Field(default=(), repr=False)
    """The classes, in the model's order; those in the data unless given."""
    length: int = 0
    """Length of the longest sequence, which follows from the data."""

    def __init__(self, data: Any = None, test_share: float = 0.3, **settings: Any) -> None:
        for keyword, name in (("answer", "answer_kind"), ("vocab", "token_names")):
            if keyword in settings:
                settings[name] = settings.pop(keyword)
        if isinstance(data, dict) and set(data) != set(ExampleTable.model_fields):
            raise InputError("examples come from a CSV file or a DataFrame: pass pandas.DataFrame(columns)")
        is_new = not isinstance(data, ExampleTable | dict)
        settings |= {"data": read_table(data) if is_new else data, "test_share": test_share}
        super().__init__(**settings)
        answer, vocab, classes = infer(self.data, self.answer_kind, self.token_names, self.classes)
        longest = numbered(self.data, answer, vocab, classes).longest
        if self.length not in (0, longest):
            raise InputError(f"the examples are fixed: their length is {longest}, not {self.length}")
        # What was inferred becomes settings, so that `vary` and `load` keep the numbering.
        inferred = {"answer_kind": answer, "token_names": vocab, "classes": classes, "length": longest}
        super().__init__(**{**dict(self), **inferred})
        if is_new:
            # A pipe on Windows cannot take every token.
            encoding = getattr(sys.stdout, "encoding", None) or "utf-8"
            print(self._summary().encode(encoding, "backslashreplace").decode(encoding))

    @field_validator("token_names", "classes", mode="before")
    @classmethod
    def _names(cls, given: Any) -> tuple[str, ...]:
        if isinstance(given, str):
            given = given.split() if " " in given else list(given)
        if isinstance(given, dict | set | int):
            raise ValueError("vocab and classes must be lists of names, in the model's order")
        return () if given is None else tuple(map(cell_text, given))

    @property
    def vocab(self) -> tuple[str, ...]:
        return self.token_names

    @property
    def n_classes(self) -> int:
        return len(self.classes)

    def draw(self, n: int, generator: torch.Generator) -> Batch:
        """Rows in a random order. None comes twice until all have come once."""
        pool = _pool(self, generator.device)
        order = torch.randperm(len(pool), generator=generator, device=generator.device)
        return pool[order.repeat(-(-n // len(pool)))[:n]]

    def sequences(self, split: Split) -> Batch:
        """A whole split on the CPU. No input occurs twice."""
        pool = _pool(self.replace(split=split), torch.device("cpu"))
        return self._annotated(pool[torch.arange(len(pool))])

    def label(self, tokens: Int[Tensor, "batch pos"], mask: Bool[Tensor, "batch pos"] | None = None) -> Batch:
        """Look the inputs up, in both splits. One that is not in the data is left unscored."""
        rows, real = self._rows(), torch.ones_like(tokens, dtype=torch.bool) if mask is None else mask.bool()
        given = [tuple(row[kept].tolist()) for row, kept in zip(tokens.cpu(), real.cpu(), strict=True)]
        if self.answer_kind != "continuation":
            found = [t for row in given for t in rows.sequences.get(row, (row, (UNSCORED,) * len(row)))[1]]
            targets = torch.full_like(tokens, UNSCORED).masked_scatter(real, tokens.new_tensor(found))
            return Batch(tokens, targets, mask=mask)
        sequences = []
        for row in given:
            prompt = next((row[:end] for end in range(len(row) + 1) if row[:end] in rows.sequences), None)
            sequences.append((row, ()) if prompt is None else rows.sequences[prompt])
        return _padded(sequences, tokens.shape[1]).to(tokens.device)

    def tokenize(self, text: str) -> list[int]:
        numbers = {name: number for number, name in enumerate(self.vocab)}
        names = split_cell(as_seen(text), numbers, "token")
        if names and self.answer_kind == "continuation" and SEPARATOR in numbers and SEPARATOR not in names:
            names.append(SEPARATOR)
        return [numbers[name] for name in names]

    def name_class(self, number: int) -> str:
        return self.classes[number] if number < self.n_classes else str(number)

    def replace(self, **changes: Any) -> Self:
        return super().replace(**{"length": 0, **changes})

    def shifts(self) -> dict[str, Task]:
        return {}

    def for_training(self) -> Self:
        return self.replace(split="train")

    def rows_available(self) -> int:
        return len(_pool(self, torch.device("cpu")))

    def shortest_length(self) -> int:
        return self.length

    def default_model(self) -> dict[str, Any]:
        return super().default_model() | {"causal": self.answer_kind != "labels" or not self._looks_ahead()}

    def default_recipe(self) -> dict[str, Any]:
        return {"steps": 2000, "optimizer": "muon", "weight_decay": 0.1, "curriculum": "none"}

    def forward(
        self, model: nn.Module, batch: Batch
    ) -> tuple[Float[Tensor, "batch out classes"], Tensor | float]:
        if self.answer_kind == "continuation" and _says_causal(model) is False:
            raise InputError(_LEAK)
        logits, penalty = super().forward(model, batch)
        if self.answer_kind == "class" and logits.shape[1:-1] in ((), (1,)):
            # A classifier gives one answer a sequence, which stands wherever the target does.
            logits = logits.reshape(len(batch), 1, -1).expand(-1, batch.tokens.shape[1], -1)
        return logits, penalty

    def answer(self, model: nn.Module, batch: Batch) -> Int[Tensor, "batch out"]:
        if self.answer_kind == "continuation" and not _says_causal(model) and self._peeks(model, batch):
            raise InputError(_LEAK)
        return super().answer(model, batch)

    def _peeks(self, model: nn.Module, batch: Batch) -> bool:
        """Whether the first answer's logits move when the tokens after the input change."""
        scored = batch.targets != UNSCORED
        later = scored.cumsum(1) > scored.long()
        changed = replace(batch, tokens=batch.tokens.where(~later, (batch.tokens + 1) % len(self.vocab)))
        with evaluating(model):
            before, after = (self.forward(model, each)[0] for each in (batch, changed))
        if before.shape[:-1] != scored.shape:
            return False
        moved = ~torch.isclose(before, after, rtol=1e-3, atol=1e-3, equal_nan=True).all(-1)
        return bool((moved & scored & ~later).any())

    def _rows(self) -> NumberedRows:
        return numbered(self.data, self.answer_kind, self.vocab, self.classes)

    def _inputs(self, split: Split) -> list[Numbers]:
        rows = self._rows()
        if self.data.split:
            return [prompt for prompt, side in rows.splits.items() if side == split]

        # A hash of the text makes the split the same in any row order, numbering and version of a library.
        def rank(prompt: Numbers) -> bytes:
            return hashlib.sha256(f"{self.split_seed} {self._text(prompt)}".encode()).digest()

        ranked = sorted(rows.sequences, key=rank)
        held_out = max(1, round(self.test_share * len(ranked)))
        return ranked[:held_out] if split == "test" else ranked[held_out:]

    def _looks_ahead(self) -> bool:
        """Whether two inputs start alike and are labelled differently there, which no causal model can do."""
        for (tokens, labels), (others, other_labels) in pairwise(self._rows().sequences.values()):
            for token, other, label, other_label in zip(tokens, others, labels, other_labels, strict=False):
                if token != other:
                    break
                if label != other_label:
                    return True
        return False

    def _text(self, tokens: Numbers) -> str:
        return " ".join(self.vocab[token] for token in tokens)

    def _summary(self) -> str:
        sequences, held_out = self._rows().sequences, self._inputs("test")
        if not held_out:
            raise InputError(
                "the split column holds nothing out: mark some rows as test, or delete the column"
            )
        answers = " ".join(self.classes[target] for target in sequences[held_out[0]][1] if target != UNSCORED)
        repeats = len(self.data.input) - len(sequences)
        return (
            f"{len(sequences):,} examples{f' ({repeats:,} repeats dropped)' if repeats else ''}, "
            f"{len(held_out):,} held out{' by the split column' if self.data.split else ''}; "
            f'{len(self.vocab):,} tokens, {self.n_classes:,} classes; answer="{self.answer_kind}", '
            f"as in {self._text(held_out[0]):.60} -> {answers:.60}"
        )


@lru_cache(maxsize=4)
def _pool(task: Examples, device: torch.device) -> Batch:
    rows, inputs = task._rows(), task._inputs(task.split)
    if not inputs:
        raise InputError(f"the {task.split} split is empty: change test_share or the split column")
    return _padded([rows.sequences[prompt] for prompt in inputs], task.length).to(device)


def _padded(sequences: list[tuple[Numbers, Numbers]], width: int) -> Batch:
    lengths = torch.tensor([len(tokens) for tokens, _ in sequences])
    width = max(width, int(lengths.max()))
    tokens = torch.tensor([row + (0,) * (width - len(row)) for row, _ in sequences])
    targets = torch.tensor([row + (UNSCORED,) * (width - len(row)) for _, row in sequences])
    mask = torch.arange(width) < lengths[:, None]
    return Batch(tokens, targets, mask=None if mask.all() else mask)


def _says_causal(model: nn.Module) -> bool | None:
    return getattr(getattr(model, "cfg", None), "causal", None)
