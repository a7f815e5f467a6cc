"""Look inside a model on one typed input, with some of its heads or neurons ablated."""

import re
from collections.abc import Iterable
from contextlib import ExitStack, suppress
from functools import partial

import pandas as pd
import torch
from torch import Tensor, nn

import probes
from probes.causal.interventions import Editor, unit_numbers
from probes.causal.lens import stream_editor, through_the_head
from probes.hooks.running import Feed, evaluating, forward, logits_of
from probes.hooks.sites import beside_pattern
from probes.hooks.tracing import Opened
from workbench.errors import InputError, unknown
from workbench.looking.result import Look
from workbench.looking.typed_input import TypedInput
from workbench.models.adapting import Adapted
from workbench.models.fitting import unreadable
from workbench.subject import Subject
from workbench.task import UNSCORED, Batch, Task
from workbench.threads import free_threads

MOST_ACTIVE, LONGEST = 6, 2048


def look(model: nn.Module, task: Task, text: str, ablate: str | Iterable[str] = ()) -> Look:
    """The answers, attention, most active neurons and logit lens on one input, typed as the task's tokens.

    A prompt typed without its answer is completed. `ablate` names heads and neurons to set to zero, such as
    "L0H1" and "L1N42". The model comes back as it was.
    """
    return Looker(Subject.of(model, task)).at(text, [ablate] if isinstance(ablate, str) else list(ablate))


class _Outside(nn.Module):
    """`anatomy.model`, whose sites can be edited, behind the task's tokens and positions."""

    def __init__(self, subject: Subject) -> None:
        super().__init__()
        self.model, self.subject = subject.anatomy.model, subject

    def forward(self, tokens: Tensor, mask: Tensor | None = None) -> Tensor:
        feed = Feed.of(self.subject.inside(Batch(tokens, tokens, mask=mask)))
        logits = logits_of(forward(self.model, feed))
        return logits[:, self.subject.offset :] if logits.shape[1:-1] == (feed.length,) else logits


class Looker:
    """What every look at one model shares."""

    def __init__(self, subject: Subject) -> None:
        self.subject, self.reader, anatomy = subject, TypedInput(subject), subject.anatomy
        is_plain = not subject.offset and not isinstance(subject.model, Adapted)
        self.model = anatomy.model if is_plain else _Outside(subject)
        self.heads = {
            f"{layer.name}H{head}": (pattern, number)
            for layer in anatomy.layers
            for pattern, heads in layer.heads.items()
            for number, head in enumerate(heads)
        }
        self.units = {layer.name: layer.neurons for layer in anatomy.layers if layer.neurons}

    @free_threads()
    def at(self, text: str, ablated: list[str]) -> Look:
        subject, task, inner = self.subject, self.subject.task, self.subject.anatomy.model
        if isinstance(text, str) and (length := len(task.tokenize(text))) > min(subject.longest, LONGEST):
            who = "the model reads" if length > subject.longest else "a look shows"
            raise InputError(
                f"the input has {length} tokens, and {who} at most {min(subject.longest, LONGEST)}"
            )
        with evaluating(inner), ExitStack() as stack:
            for name in dict.fromkeys(ablated):
                stack.enter_context(probes.edit(inner, *self._ablation(name)))
            batch, written = self.reader.read(text, self.model)
            batch = batch.to(subject.device)
            if reason := unreadable(self.model, task, batch):
                raise InputError(reason)
            feed, call = Feed.of(subject.inside(batch)), lambda: task.forward(self.model, batch)[0]
            logits = call()[0].float().cpu()
            # On a scratchpad, `answer` would read the model's own notes, and not the text that is shown.
            given = logits.argmax(-1) if self.reader.stride > 1 else task.answer(self.model, batch)[0].cpu()
            sites = [*dict(self.heads.values()), *self.units.values()]
            seen = Editor(inner, sites, feed, only_reads=True).examples if sites else {}
            lens = {}
            with suppress(ValueError):
                each = through_the_head(stream_editor(subject.anatomy, feed), feed, call)
                lens = {
                    label: x[0].float().cpu()
                    for (label, _), x in zip(subject.anatomy.streams, each, strict=True)
                }
        tokens = [task.vocab[token] for token in batch.tokens[0].tolist()]
        inside = ["(prefix)"] * subject.offset + tokens
        answers = self._answers(batch.to("cpu"), tokens, logits, given)
        readings = [
            (label, position, self._name(int(row.argmax())), float(row.softmax(0).max()))
            for label, x in lens.items()
            for position, row in zip(answers["position"], x[answers["position"].tolist()], strict=True)
        ]
        return Look(
            " ".join(tokens),
            answers,
            self._neurons(seen, inside),
            pd.DataFrame(readings, columns=["stream", "position", "predicted_name", "probability"]),
            None if written is None else " ".join(map(self._name, written)),
            tuple(dict.fromkeys(ablated)),
            tuple(inside),
            {head: seen[site][0, :, number].float().cpu() for head, (site, number) in self.heads.items()},
        )

    def _ablation(self, name: str) -> tuple[str, partial[Tensor]]:
        def zeroed(x: Tensor, axis: int, number: int) -> Tensor:
            try:
                index = unit_numbers(number, x.shape[axis], "neuron", name.rpartition("N")[0])
            except ValueError as error:
                raise InputError(str(error)) from None
            return x.index_fill(axis, index.to(x.device), 0)

        if name in self.heads:
            site, number = beside_pattern(self.heads[name][0], "z"), self.heads[name][1]
            return site, partial(zeroed, axis=2, number=number)
        if (match := re.fullmatch(r"(.+)N(\d+)", str(name))) and (site := self.units.get(match[1], "")):
            return site, partial(zeroed, axis=-1, number=int(match[2]))
        raise unknown("head or neuron", name, [*self.heads, *(f"{layer}N0" for layer in self.units)])

    def _name(self, number: int) -> str:
        task = self.subject.task
        is_token = self.reader.is_prompted and number < len(task.vocab)
        return task.vocab[number] if is_token else task.name_class(number)

    def _answers(self, batch: Batch, tokens: list[str], logits: Tensor, given: Tensor) -> pd.DataFrame:
        """The outputs that have a target, or all of them if none has."""
        targets = (
            batch.targets[0] if batch.targets[0].shape == given.shape else torch.full_like(given, UNSCORED)
        )
        scored = targets != UNSCORED
        per_token = len(given) == len(tokens) and self.reader.answers_each_token
        table = pd.DataFrame(
            {
                "position": range(len(given)),
                "token": tokens if per_token else None,
                "target": pd.array(targets.numpy(), "Int64"),
                "predicted": given.numpy(),
                "probability": logits.softmax(-1).gather(1, given[:, None])[:, 0].numpy(),
            }
        )
        table["target"] = table["target"].where(scored.numpy())
        table = table[(scored | ~scored.any()).numpy()].reset_index(drop=True)
        names = {
            f"{x}_name": [None if pd.isna(n) else self._name(n) for n in table[x]]
            for x in ("target", "predicted")
        }
        return table.assign(**names)

    def _neurons(self, seen: dict[str, Tensor], tokens: list[str]) -> pd.DataFrame:
        rows = []
        for layer, site in self.units.items():
            x = seen[site][0].float().cpu()
            peaks, places = x.abs().max(0)
            # A value that no module takes or returns has no site in the user's own model.
            is_wrapped = isinstance(self.subject.anatomy.model, Opened)
            public = site if not is_wrapped else site.partition("model.")[2] or None
            for number in peaks.topk(min(MOST_ACTIVE, int(peaks.count_nonzero()))).indices.tolist():
                place, is_input = (
                    int(places[number]),
                    len(x) == len(tokens) and not layer.startswith("decoder"),
                )
                where = (place - self.subject.offset, tokens[place]) if is_input else (place, None)
                rows.append((f"{layer}N{number}", layer, public, float(x[place, number]), *where))
        return pd.DataFrame(rows, columns=["neuron", "layer", "site", "activation", "position", "token"])
