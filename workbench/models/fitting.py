"""Whether a model can read a task's inputs and answer them, found by running it. Each misfit is one line."""

from bisect import bisect_left
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import torch
from torch import Tensor, nn

from probes.hooks.limits import guarded
from probes.hooks.running import Feed, device_of, evaluating, forward, logits_of
from workbench.errors import InputError
from workbench.models.adapting import Adapted
from workbench.task import UNSCORED, Batch, Task, answers


def _run(model: nn.Module, task: Task, batch: Batch) -> Tensor | Exception:
    """The logits, or whatever the model raised."""
    try:
        with evaluating(model), guarded(model, Feed(batch.tokens, batch.mask, {}), InputError):
            return task.forward(model, batch.to(device_of(model)))[0]
    except Exception as error:
        return error


def longest_first(batch: Batch) -> Batch:
    return batch if batch.mask is None else batch[batch.mask.sum(1).argsort(descending=True, stable=True)]


def unpadded(batch: Batch) -> Batch:
    """Inputs as long as the batch's first sequence, with every token counted as real."""
    if batch.mask is None:
        return batch
    tokens = batch.tokens[:, batch.mask[0].bool()]
    return replace(batch, tokens=tokens, mask=torch.ones_like(tokens, dtype=torch.bool))


def _filled(batch: Batch, token: int, length: int) -> Batch:
    return replace(batch, tokens=batch.tokens.new_full((len(batch), length), token), mask=None)


def longest_input(model: nn.Module, task: Task, batch: Batch, most: int) -> int | None:
    """The most tokens that the model reads, given that it reads the batch's. None if it reads `most`."""
    lengths = range(batch.tokens.shape[1], most + 1)

    def fails(length: int) -> bool:
        return isinstance(_run(model, task, _filled(batch[:1], 0, length)), Exception)

    return lengths[0] + bisect_left(lengths[1:], True, key=fails) if fails(most) else None


def unreadable(model: nn.Module, task: Task, batch: Batch) -> str | None:
    """Why the model cannot be run on a batch whose longest sequence is first, or None if it can."""
    if not isinstance(error := _run(model, task, batch), Exception):
        return None
    length, size = unpadded(batch).tokens.shape[1], int(batch.tokens.max()) + 1

    def fails(token: int, length: int) -> bool:
        return isinstance(_run(model, task, _filled(batch, token, length)), Exception)

    if (
        not fails(0, length)
        and (known := bisect_left(range(size), True, key=lambda t: fails(t, length))) < size
    ):
        return _small_vocabulary(model, task, known)
    if fails(0, length) and length > 1 and not fails(0, 1):
        context = bisect_left(range(1, length + 1), True, key=lambda n: fails(0, n))
        return (
            f"the input has {length} tokens, and the model's context holds only {context}: "
            "use a shorter length"
        )
    cause = " ".join(f"{type(error).__name__}: {error}".removeprefix("InputError: ").split())
    return (
        f"the model cannot be run on tokens of shape {list(batch.tokens.shape)} ({cause:.200}); "
        "it must take [batch, pos] token numbers, at the task's length, and return logits. "
        "If it needs more, such as lengths or a decoder's input, wrap it in a module that supplies them"
    )


def _small_vocabulary(model: nn.Module, task: Task, known: int) -> str:
    if isinstance(model, Adapted) and model.table is not None:
        if known >= len(model.table):
            return (
                f"the task has {len(task.vocab)} tokens, and `tokens` lists {known}: give a number for each"
            )
        return f"`tokens` names token {int(model.table[known])}, which is outside the model's vocabulary"
    return (
        f"the task has {len(task.vocab)} tokens, and the model's vocabulary only {known}: "
        "check the task's `vocab`, or map its tokens with wb.adapt(model, tokens=[...])"
    )


def fitted(model: nn.Module, task: Task, batch: Batch) -> nn.Module:
    """The model, or a wrapper if it must be called another way. Refuses one that does not fit.

    The batch needs a few sequences, and a different number of positions.
    """
    _check_batch(task, batch)
    adapted = model if isinstance(model, Adapted) else Adapted(model)
    ways = model, adapted.changed(time_major=True), adapted.changed(needs_targets=True)
    working = next((way for way in ways if _answers_each_alone(way, task, batch)), None)
    model = model if working is None else working
    last_token = replace(batch, tokens=torch.full_like(batch.tokens, len(task.vocab) - 1))
    if reason := unreadable(model, task, batch) or unreadable(model, task, last_token):
        raise InputError(reason)
    logits = _run(model, task, batch)
    assert isinstance(logits, Tensor)
    answers(model, task, batch)
    if logits.shape[-1] < task.n_classes:
        raise InputError(
            f"the task has {task.n_classes} classes, and the model gives {logits.shape[-1]} logits: "
            "check the task's `n_classes`, and that the model returns one logit for each class"
        )
    if logits.shape[-1] > task.n_classes and _gives_a_hidden_state(model, task, batch):
        raise InputError(
            f"the model's first output has width {logits.shape[-1]}, for {task.n_classes} classes, and looks "
            "like a hidden state: use a model with a head, and return its logits first or as `logits`"
        )
    if logits.cpu()[batch.targets != UNSCORED].isnan().any():
        raise InputError("the model's logits hold NaN: check its weights, and whether its training diverged")
    if working is None:
        raise InputError(
            "the model's output for one sequence is random, or depends on the others in its batch: "
            "check `batch_first`, and that dropout follows the module's `training` flag"
        )
    return model


def _gives_a_hidden_state(model: nn.Module, task: Task, batch: Batch) -> bool:
    """Whether the first of several outputs is named as one, or a later one has a value for each class."""
    # The task's own `forward` may be the only way to call it.
    with suppress(Exception), evaluating(model):
        output = forward(model, Feed.beside(model, batch))
        named = dict(enumerate(output)) if isinstance(output, tuple | list) else output
        if isinstance(named, Mapping) and "logits" not in named and not hasattr(output, "logits"):
            wanted = (*logits_of(output).shape[:-1], task.n_classes)
            return "last_hidden_state" in named or wanted in [getattr(x, "shape", 0) for x in named.values()]
    return False


def _answers_each_alone(model: nn.Module, task: Task, batch: Batch) -> bool:
    """Whether the model runs, with logits that line up, and a sequence's do not depend on its neighbours."""
    order = torch.arange(len(batch)).roll(1)
    first, second = _run(model, task, batch), _run(model, task, batch[order])
    if isinstance(first, Exception) or isinstance(second, Exception) or len(first) != len(batch):
        return False
    if first.shape[1:-1] == (1,) != batch.targets.shape[1:]:
        return False
    rounding = max(1e-3, 8 * torch.finfo(first.dtype).eps) if first.is_floating_point() else 0
    first, second = (x.cpu().double().nan_to_num(0, 0, 0) for x in (first, second))
    return bool((first[order] - second).abs().max() <= rounding * first.abs().max())


def _check_batch(task: Task, batch: Batch) -> None:
    name, tokens, targets = type(task).__name__, batch.tokens, batch.targets
    if tokens.ndim != 2 or targets.ndim not in (1, 2) or len(tokens) != len(targets):
        raise InputError(
            f"{name} drew tokens of shape {list(tokens.shape)} and targets of shape {list(targets.shape)}; "
            "they must be [batch, pos] and [batch, out]"
        )
    if tokens.is_floating_point() or targets.is_floating_point():
        raise InputError(f"{name} drew floats, and tokens and targets must be whole numbers: use .long()")
    if tokens.min() < 0 or tokens.max() >= len(task.vocab):
        stray = int(tokens.min() if tokens.min() < 0 else tokens.max())
        raise InputError(f"{name} drew the token {stray}, and its `vocab` names 0 to {len(task.vocab) - 1}")
    # A built-in task that was varied keeps its classes, and may have answers beyond them.
    if targets.max() >= task.n_classes and not type(task).__module__.startswith("workbench."):
        raise InputError(f"{name} drew the target {int(targets.max())}: correct its draw or its n_classes")
    if (negative := targets[(targets < 0) & (targets != UNSCORED)]).numel():
        raise InputError(f"{name} drew the target {int(negative[0])}; mark what is not scored with -100")
