"""The failures that the published models are known to have, which `find_failures` must find with no hint."""

from collections.abc import Callable

import torch
from torch import nn

import workbench as wb
from workbench.failures.result import Failures
from workbench.failures.search import NO_SHIFT
from workbench.task import UNSCORED

MOST_SECONDS = 20


def _has_rules(*phrases: str) -> Callable[[Failures], bool]:
    def holds(found: Failures) -> bool:
        return all(any(phrase in rule.text and rule.rate > 0.5 for rule in found.rules) for phrase in phrases)

    return holds


def _own(found: Failures) -> int:
    return int((found.table["shift"] == NO_SHIFT).sum())


def _collapses_with_length(found: Failures) -> bool:
    shares = found.searched["failed"] / found.searched["sampled"]
    is_late = (rule.text.endswith((" or later", " or more")) and rule.rate > 0.5 for rule in found.rules)
    return bool(
        shares.is_monotonic_increasing and shares.iloc[0] < 0.01 < 0.5 < shares.iloc[-1] and any(is_late)
    )


KNOWN: dict[str, tuple[str, Callable[[Failures], bool]]] = {
    "arena/palindrome_classifier.pt": (
        "positions 17 and 19",
        _has_rules("the only mismatch is at position 17", "the only mismatch is at position 19"),
    ),
    "arena/sorted_list_model.pt": ("wide gaps", _has_rules("the right answer minus the current token is")),
    "gross/undertrained.safetensors": ("all 50 mistakes", lambda found: _own(found) == 50),
    "arena/sum_model.pt": ("a mistake", lambda found: _own(found) > 0),
    "huang/interleaved-brittle": ("the collapse with length", _collapses_with_length),
}


def recovered_failures(name: str, found: Failures, model: nn.Module, task: wb.Task) -> tuple[str, bool]:
    """What was found in a few words, and whether that is what is known, with every example a real failure."""
    words, holds = KNOWN.get(name, ("", lambda _: True))
    sound, examples = True, found.examples
    if len(examples):
        targets = task.label(examples.tokens, examples.mask).targets[:, : examples.tokens.shape[1]]
        # Every such model is causal and is padded on the right, so it needs no mask.
        with torch.no_grad():
            wrong = (model(examples.tokens).argmax(-1) != targets) & (targets != UNSCORED)
        sound = targets.equal(examples.targets) and bool(wrong.any(1).all())
    rate = repr(found.rate).partition(" (")[0]
    return f"{rate}; {words}" if words else rate, sound and holds(found)
