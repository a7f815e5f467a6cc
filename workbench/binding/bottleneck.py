"""Where a model holds a whole sequence: sites that all of its answer passes through."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Literal

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

from probes.hooks.sites import find_site
from probes.precision import widened
from workbench.binding.splits import all_right, real
from workbench.diagnosis.editing import answers_with
from workbench.errors import InputError, Unsupported
from workbench.models.adapting import Adapted
from workbench.models.gru import StepSite
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch

_FOLLOWED = 0.95


@dataclass(frozen=True)
class Bottleneck:
    """One vector a sequence: an encoding, a recurrent state after the last digit, or a stream end to end."""

    subject: Subject
    name: str
    sites: tuple[str, ...]
    kind: Literal["encoding", "state", "stream"]

    @staticmethod
    def of(subject: Subject, stepwise: bool = False) -> "Bottleneck":
        """The first that works. With `stepwise`, it must be a state that can be replaced after any digit."""
        for candidate in _candidates(subject):
            # A site that never fires, or cannot be edited, is no candidate.
            with suppress(ValueError):
                if (candidate.kind == "state" or not stepwise) and candidate._decides_the_answers():
                    return candidate
        cause = "the model shows no recurrent state or residual stream that its answers all come from"
        if stepwise:
            cause = "this analysis needs a GRU encoder-decoder, or a state that can be read at each digit"
        raise Unsupported(f"{cause}; if it has one, name it with wb.adapt(model, streams=[...])")

    @staticmethod
    def at(subject: Subject, site: str) -> "Bottleneck":
        """A site that the user names, as the user's own module has it."""
        own, name = subject.model, site
        if isinstance(own, Adapted):
            own, name = own.module, site.removeprefix("module.")
        found = find_site(own, name)
        if isinstance(found.module, StepSite):
            raise InputError(f"{site!r} fires once per step; use every_state=True for a GRU's states")
        path = next(path for path, module in subject.anatomy.model.named_modules() if module is own)
        if found.is_attention:
            raise InputError(f"{site!r} has no vector for each position: it is an attention pattern")
        stream = Bottleneck(subject, site, (f"{path}.{found.name}".removeprefix("."),), "stream")
        is_vector = stream._capture(subject.sample(2, stream=0))[0].ndim == 2
        return replace(stream, kind="encoding") if is_vector else stream

    def _capture(self, batch: Batch) -> list[Tensor]:
        found = self.subject.capture(batch, self.sites, store=False)
        return [widened(found[site]) for site in self.sites]

    def by_position(self, batch: Batch) -> Float[Tensor, "batch pos d"]:
        """The sites side by side, and zero on padding."""
        parts = [x[:, self.subject.offset :] for x in self._capture(batch)]
        if any(x.ndim < 3 or x.shape[:2] != batch.tokens.shape for x in parts):
            raise InputError(
                f"{self.name!r} has no vector for each position: its shape is {list(parts[0].shape)}"
            )
        return torch.cat([x.flatten(2) for x in parts], 2) * real(batch)[..., None]

    def read(self, batch: Batch) -> Float[Tensor, "batch d"]:
        if self.kind == "encoding":
            return self._capture(batch)[0]
        vectors, last = self.by_position(batch), real(batch).sum(1) - 1
        return vectors[range(len(batch)), last] if self.kind == "state" else vectors.flatten(1)

    def answers(
        self, batch: Batch, vectors: Float[Tensor, "batch d"], position: Tensor | int | None = None
    ) -> Int[Tensor, "batch out"]:
        """With `vectors` for the model's own. A state goes in at `position`, and the encoder reads on."""
        mask, width = real(batch), batch.tokens.shape[1]
        if self.kind == "encoding":
            return answers_with(self.subject, batch, self.sites, vectors[:, None])
        if self.kind == "stream":
            return answers_with(self.subject, batch, self.sites, vectors.unflatten(1, (width, -1)), mask)
        at = torch.as_tensor(mask.sum(1) - 1 if position is None else position).expand(len(batch))
        states = vectors[:, None].expand(-1, width, -1)
        return answers_with(self.subject, batch, self.sites, states, torch.arange(width) == at[:, None])

    def _decides_the_answers(self) -> bool:
        """Whether a sequence that is given another's vector gets that one's answers."""
        batch = self.subject.sample(128, stream=1)
        lengths = real(batch).sum(1)
        alike = lengths == lengths.mode().values
        # All are read, since a packed input of several lengths cannot be read step by step.
        batch, vectors = batch[alike], self.read(batch)[alike]
        if vectors.ndim != 2:
            return False
        donors = self.subject.answers(batch).where(real(batch), UNSCORED).roll(1, 0)
        followed = all_right(self.answers(batch, vectors.roll(1, 0)), replace(batch, targets=donors))
        return bool(followed.double().mean() >= _FOLLOWED)


def _candidates(subject: Subject) -> Iterator[Bottleneck]:
    anatomy = subject.anatomy
    for path, module in anatomy.model.named_modules():
        name = path.removeprefix("model.")
        if path.endswith("hook_encoding"):
            yield Bottleneck(subject, name, (path,), "encoding")
        elif isinstance(module, nn.RNNBase):
            # This can be read even if the module is bidirectional, or its input packed.
            yield Bottleneck(subject, f"{name}[1]", (f"{path}[1]",), "encoding")
        elif isinstance(module, nn.RNNCellBase):
            sites = (path, f"{path}[1]") if isinstance(module, nn.LSTMCell) else (path,)
            yield Bottleneck(subject, name, sites, "state")
    # An encoder's states come first, and the anatomy need not know where a decoder's begin.
    for n in range(len(anatomy.state_sites) * anatomy.recurrent):
        yield Bottleneck(subject, "the encoder's last state", anatomy.state_sites[: n + 1], "state")
    for label, site in anatomy.streams[-1:]:
        # An embedding is left-to-right by design, and a recurrent module's last states may be a decoder's.
        if label != "embedding" and ("hook_" in site or not anatomy.recurrent):
            yield Bottleneck(subject, site if "hook_" in site else f"the stream ({label})", (site,), "stream")
