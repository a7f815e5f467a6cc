"""A model and a program on the same sequences."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from jaxtyping import Int
from torch import Tensor

import probes
from workbench.errors import InputError
from workbench.models.transformer import HookedTransformer
from workbench.rasp.language import SOp
from workbench.rasp.task import Rasp, as_labels
from workbench.rasp.values import identity, numbering
from workbench.task import UNSCORED


class Subject:
    """`task` is what the model was made for, and `theory` the same task with the program under test.

    `untrained` has the model's config and fresh weights. `real` marks the tokens, and has no BoS column.
    """

    def __init__(self, model: HookedTransformer, task: Rasp, theory: Rasp, n: int, seed: int) -> None:
        self.model, self.task, self.theory, self.seed = model, task, theory, seed
        self.untrained = model.cfg.build(seed)
        self.layout, self.values = theory.evaluator.layout, theory.evaluator.tables.values
        batch = task.sample(n, seed, device="cpu")
        self.batch = batch[(theory.label(batch.tokens, batch.mask).targets >= 0).any(1)]
        if len(self.batch) < n / 4:
            raise InputError(
                f"the program is undefined on {1 - len(self.batch) / n:.0%} of the task's sequences"
            )
        self.batch = replace(self.batch, latents={})
        self.trace = theory.trace(self.batch)
        self.real = self.trace.codes[theory.definition] >= 0

    def capture(self, model: HookedTransformer, sites: list[str]) -> Mapping[str, Tensor]:
        """Activations on the CPU, with BoS."""
        found = probes.capture(model, self.batch.tokens, sites, mask=self.batch.mask, store=False)
        return {site: found[site].cpu() for site in sites}

    def expected(self, codes: Mapping[SOp, Tensor]) -> Int[Tensor, "batch pos"]:
        return as_classes(codes[self.theory.definition], self.theory, self.task)


def share_right(given: Tensor, wanted: Tensor) -> float:
    """The share of the scored answers that are the wanted ones."""
    return float((given == wanted)[wanted != UNSCORED].double().mean())


def as_classes(
    outputs: Int[Tensor, "batch pos"], theory: Rasp, task: Rasp
) -> Int[Tensor, "batch pos_and_bos"]:
    """A program's outputs as the task's classes. One that it lacks is `n_classes`, which no model gives."""
    # True may stand for 1, unless the task has both.
    same, equal = numbering(task.classes), {value: number for number, value in enumerate(task.classes)}
    classes = [same.get(identity(value), equal.get(value, task.n_classes)) for value in theory.classes]
    table = torch.tensor(classes, device=outputs.device)
    return as_labels(table[outputs.clamp(min=0)].where(outputs >= 0, -1))
