"""From a data set's text to its tokens, classes and targets."""

import re
from collections import defaultdict
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from functools import lru_cache
from itertools import pairwise
from typing import Literal

from workbench.errors import InputError, unknown
from workbench.example_table import ExampleTable
from workbench.input_files import look_alikes
from workbench.task import UNSCORED

Answer = Literal["class", "labels", "continuation"]
Names = tuple[str, ...]
Numbers = tuple[int, ...]
SEPARATOR, END = "<sep>", "<end>"
MAX_NAMES, MAX_TOKENS = 50_000, 10_000_000


def infer(
    table: ExampleTable, answer: Answer | None, vocab: Names, classes: Names
) -> tuple[Answer, Names, Names]:
    """The kind of answer, the tokens and the classes, each as given or else from the data."""
    if answer and vocab and classes:
        return answer, vocab, classes
    known = dict.fromkeys(vocab or _names_in(table.input, _has_words(table.input)))
    lengths = [len(split_cell(text, known, "token")) for text in table.input]
    answer = answer or _infer_answer(table, lengths)
    if answer == "continuation":
        vocab = vocab or _continuation_vocab(table)
        classes = classes or vocab
    elif answer == "labels":
        labels = _names_in(table.output, _has_words(table.output) or max(lengths) == 1)
        classes = classes or tuple(label for label in labels if label != str(UNSCORED))
    return answer, vocab or tuple(known), classes or _class_names(table.output)


def _has_words(texts: Iterable[str]) -> bool:
    """A column with a space in any cell splits at spaces, and any other into characters."""
    return any(" " in text for text in texts)


def _infer_answer(table: ExampleTable, input_lengths: Sequence[int]) -> Answer:
    by_words = _has_words(table.input) or _has_words(table.output)
    lengths = [len(text.split() if by_words else text) for text in table.output]
    if max(lengths) == 1:
        return "class"
    if lengths == list(input_lengths):
        return "labels"
    # After `12+7`, the output `19` is written in the input's characters, and `odd` is a name.
    return "continuation" if by_words or set().union(*table.output) <= set().union(*table.input) else "class"


def _names_in(texts: Iterable[str], by_words: bool) -> Names:
    return _in_order({name for text in texts for name in (text.split() if by_words else text)} - {" "})


def _class_names(outputs: Iterable[str]) -> Names:
    """Each distinct output is a class, unless two look like spellings of one."""
    names = _in_order(set(outputs))
    for one, other in look_alikes(names):
        raise InputError(f"the outputs {one!r} and {other!r} look alike: spell them one way, or give classes")
    return names


def _in_order(names: Iterable[str]) -> Names:
    """Whole numbers first and by value, so that the token `7` is number 7 where 0 to 6 occur too."""
    return tuple(sorted(names, key=lambda n: (0, int(n), n) if re.fullmatch(r"-?\d{1,30}", n) else (1, 0, n)))


def split_cell(text: str, names: Collection[str], what: str) -> list[str]:
    """A word that is not one of `names` splits at its signs (`12+7`), or else into characters."""
    return [
        part for word in text.split() for part in ([word] if word in names else _split(word, names, what))
    ]


def _split(word: str, names: Collection[str], what: str) -> list[str]:
    pieces = re.findall(r"\w+|\W", word)
    if all(piece in names for piece in pieces):
        return pieces
    # Where 10 is a token, `100` is an unknown number and not three digits.
    if all(letter in names for letter in word) and not any(len(name) > 1 and name in word for name in names):
        return list(word)
    raise unknown(what, word[:40], names)


@dataclass(frozen=True)
class NumberedRows:
    """For each distinct input, in sorted order: the tokens to read with their targets, and its split."""

    sequences: dict[Numbers, tuple[Numbers, Numbers]]
    splits: dict[Numbers, str]
    longest: int


@lru_cache(maxsize=4)
def numbered(table: ExampleTable, answer: Answer, vocab: Names, classes: Names) -> NumberedRows:
    token_of, class_of = _numbers(vocab, "tokens"), _numbers(classes, "classes")
    if answer == "labels":
        class_of = {str(UNSCORED): UNSCORED} | class_of
    separator, end = ([mark] * (answer == "continuation" and mark in token_of) for mark in (SEPARATOR, END))
    sequences: dict[Numbers, tuple[Numbers, Numbers]] = {}
    outputs: dict[Numbers, str] = {}
    splits: dict[Numbers, set[str]] = defaultdict(set)
    for row, (text, output) in enumerate(zip(table.input, table.output, strict=True)):
        names = split_cell(text, token_of, "token") + separator
        answers = [output] if answer == "class" else split_cell(output, class_of, "class") + end
        if answer == "labels" and len(answers) != len(names):
            raise InputError(
                f"the input {text!r:.40} has {len(names)} tokens and {len(answers)} labels: "
                'give each token a label, or choose answer="class" or "continuation"'
            )
        prompt, targets = _look_up(names, token_of, "token"), _look_up(answers, class_of, "class")
        tokens = prompt + _look_up(answers[:-1], token_of, "token") if answer == "continuation" else prompt
        sequence = tokens, (UNSCORED,) * (len(tokens) - len(targets)) + targets
        first_output = outputs.setdefault(prompt, output)
        if sequences.setdefault(prompt, sequence) != sequence:
            both = f"{first_output!r:.40} and {output!r:.40}"
            raise InputError(f"the input {text!r:.40} has two outputs, {both}: keep one of its rows")
        splits[prompt].update(table.split[row : row + 1])
        if len(splits[prompt]) > 1:
            raise InputError(
                f"the input {text!r:.40} is in both the train and the test split: keep it in one"
            )
    prompts, longest = sorted(sequences), max(len(tokens) for tokens, _ in sequences.values())
    if answer == "continuation" and any(b[: len(a)] == a for a, b in pairwise(prompts)):
        raise InputError(
            f"one input begins another, so a model cannot tell where it ends: add {SEPARATOR} to vocab"
        )
    if len(prompts) * longest > MAX_TOKENS:
        raise InputError(
            f"{len(prompts):,} rows of up to {longest:,} tokens pass the limit of {MAX_TOKENS:,} tokens"
        )
    return NumberedRows({p: sequences[p] for p in prompts}, {p: "".join(splits[p]) for p in prompts}, longest)


def _numbers(names: Names, what: str) -> dict[str, int]:
    numbers = {name: number for number, name in enumerate(names)}
    if len(names) > MAX_NAMES:
        raise InputError(
            f"there are {len(names):,} {what}, past the limit of {MAX_NAMES:,}: give a smaller vocab"
        )
    if len(numbers) < len(names):
        twice = next(name for number, name in enumerate(names) if numbers[name] != number)
        raise InputError(f"{twice!r} is among the {what} twice: give each a name of its own")
    return numbers


def _look_up(names: list[str], numbers: dict[str, int], what: str) -> Numbers:
    try:
        return tuple(numbers[name] for name in names)
    except KeyError as error:
        raise unknown(what, error.args[0], numbers) from None


def _continuation_vocab(table: ExampleTable) -> Names:
    """The tokens of both columns, and a mark for the end of each where nothing else shows it."""
    long_words = _has_words(table.output) and any(len(name) > 1 for name in _names_in(table.output, True))
    names = dict.fromkeys(_names_in(table.input + table.output, _has_words(table.input) or long_words))
    marks = []
    for mark, column in ((SEPARATOR, table.input), (END, table.output)):
        rows = [split_cell(text, names, "token") for text in column]
        ends_in_a_sign = all(row[-1] == rows[0][-1] and row[-1] not in row[:-1] for row in rows)
        if len({len(row) for row in rows}) > 1 and not ends_in_a_sign:
            marks.append(mark)
    return (*names, *marks)
