"""Put a user's module behind a task's numbering of tokens and classes."""

import copy
from collections.abc import Iterable, Sequence

import torch
from jaxtyping import Bool, Float, Int
from torch import Tensor, nn

from probes.hooks.running import Feed, device_of, forward, logits_of
from probes.hooks.sites import find_sites
from workbench.errors import InputError

Mask = Bool[Tensor, "batch pos"] | None


class Adapted(nn.Module):
    """Reads the task's tokens and gives the task's classes. The user's module, shared, is `module`."""

    table: Tensor | None
    classes: Tensor | None
    prefix: Tensor

    def __init__(
        self,
        module: nn.Module,
        tokens: Sequence[int] | None = None,
        prefix: Sequence[int] = (),
        classes: Sequence[int] | None = None,
        streams: Sequence[str] = (),
        max_length: int | None = None,
    ) -> None:
        super().__init__()
        self.module, self.streams, self.max_length = module, tuple(streams), max_length
        self.training = module.training
        self.time_major, self.needs_targets, self.prepares = False, False, True
        self._classes_needed = max(classes or [-1]) + 1
        for name, values in (("table", tokens), ("prefix", prefix), ("classes", classes)):
            tensor = None if values is None else torch.tensor(values, device=device_of(module)).long()
            self.register_buffer(name, tensor, persistent=False)

    def prepare(self, tokens: Int[Tensor, "batch pos"], mask: Mask = None) -> tuple[Tensor, Mask]:
        """What the module reads: the prefix, then the tokens in its own numbering."""
        tokens = tokens.to(self.prefix.device)
        if self.table is not None:
            tokens = nn.functional.embedding(tokens, self.table[:, None])[..., 0]
        if len(self.prefix):
            tokens = torch.cat([self.prefix.expand(len(tokens), -1), tokens], 1)
            mask = None if mask is None else nn.functional.pad(mask, (len(self.prefix), 0), value=True)
        return tokens, mask if mask is None else mask.to(tokens.device)

    def changed(self, **flags: bool) -> "Adapted":
        """A view of the same module. Without `prepares`, it takes what `prepare` gives and keeps all."""
        view = copy.copy(self)
        vars(view).update(flags)
        return view

    def forward(self, tokens: Int[Tensor, "batch pos"], mask: Mask = None) -> Float[Tensor, "batch ..."]:
        if self.prepares:
            if self.max_length is not None and tokens.shape[1] > self.max_length:
                raise InputError(
                    f"the input has {tokens.shape[1]} tokens, and max_length is {self.max_length}"
                )
            tokens, mask = self.prepare(tokens, mask)
        if self.time_major:
            logits = logits_of(self.module(tokens.T))
            logits = logits.transpose(0, 1) if logits.shape[:-1] == tokens.T.shape else logits
        else:
            # nanoGPT gives only the last position's logits, unless it is asked for a loss.
            keywords = (
                {"input_ids": tokens, "targets": torch.zeros_like(tokens)} if self.needs_targets else {}
            )
            logits = logits_of(forward(self.module, Feed(tokens, mask, keywords)))
        if self.prepares and logits.shape[1:-1] == tokens.shape[1:]:
            logits = logits[:, len(self.prefix) :]
        if logits.shape[-1] < self._classes_needed:
            raise InputError(
                f"`classes` names class {self._classes_needed - 1}, and the module has {logits.shape[-1]}"
            )
        return logits if self.classes is None else logits.index_select(-1, self.classes)


def adapt(
    module: nn.Module,
    tokens: Iterable[int] | None = None,
    prefix: Iterable[int] | None = None,
    classes: Iterable[int] | None = None,
    streams: str | Iterable[str] | None = None,
    max_length: int | None = None,
) -> Adapted:
    """Wrap a module that numbers its tokens or classes differently from the task. It is not changed.

    Args:
        tokens: the module's number for each of the task's tokens.
        prefix: what the module reads first, such as its BoS, in its numbers. Those outputs are dropped.
        classes: the module's number for each of the task's classes. Its other outputs are dropped.
        streams: the module's sites that carry the residual stream into each layer, or its recurrent state,
            where they cannot be inferred.
        max_length: the most tokens of the task's that it can read, where a longer input raises no error.
    """
    if not isinstance(module, nn.Module):
        raise InputError(f"adapt takes a torch.nn.Module, not a {type(module).__name__}")
    numbers = _numbers("classes", classes)
    if numbers is not None and len(set(numbers)) < len(numbers):
        raise InputError("`classes` names one class twice; give each of the task's classes its own")
    if max_length is not None and not (isinstance(max_length, int) and max_length > 0):
        raise InputError(f"max_length must be a positive whole number, not {max_length!r}")
    try:
        sites = [site.name for site in find_sites(module, streams)] if streams else []
    except ValueError as error:
        raise InputError(f"streams: {error}") from None
    first = _numbers("prefix", prefix, may_be_empty=True) or ()
    return Adapted(module, _numbers("tokens", tokens), first, numbers, sites, max_length)


def _numbers(name: str, given: Iterable[int] | None, may_be_empty: bool = False) -> list[int] | None:
    if given is None:
        return None
    try:
        # A set or a dict has no order to go by.
        numbers = [] if isinstance(given, set | dict) else [number.__index__() for number in given]
    except (TypeError, AttributeError):
        numbers = [-1]
    if min(numbers, default=0 if may_be_empty else -1) < 0:
        raise InputError(f"`{name}` must be a list of whole numbers from 0, not {given!r:.60}")
    return numbers
