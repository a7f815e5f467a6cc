"""A program's variables on the sequences that a model is tested on."""

from collections.abc import Mapping
from dataclasses import replace

import torch
from jaxtyping import Int
from torch import Tensor

from workbench.errors import InputError, Unsupported
from workbench.rasp.graph import Op
from workbench.rasp.language import SOp
from workbench.rasp.task import Rasp, as_labels
from workbench.rasp.values import identity, numbering
from workbench.subject import Subject
from workbench.task import UNSCORED


class TracedSample:
    """Sequences on which `program_task`, the program under test, is defined. `real` has no BoS column."""

    def __init__(self, subject: Subject[Rasp], program: SOp | str | None, n: int) -> None:
        self.task = program_task = subject.task
        if program is not None or type(program_task) is not Rasp:
            # A plain task, since a subclass's own `label` need not give the program's answers.
            settings = {name: getattr(program_task, name) for name in Rasp.model_fields}
            settings["program"] = program_task.definition if program is None else program
            program_task = Rasp(**settings)
        self.program_task = program_task
        self.layout, self.values = program_task.evaluator.layout, program_task.evaluator.tables.values
        batch = replace(subject.sample(n, stream=0), latents={})
        try:
            outputs = program_task.label(batch.tokens, batch.mask).targets
        except InputError as error:
            raise Unsupported(f"the program cannot read the task's inputs: {error}") from None
        if outputs.shape != batch.targets.shape:
            raise Unsupported(f"{type(self.task).__name__} has no target at each position, as a program has")
        self.batch = batch[(outputs >= 0).any(1)]
        if len(self.batch) < n / 4:
            raise Unsupported(
                f"the program is undefined on {1 - len(self.batch) / n:.0%} of the task's sequences"
            )
        self.trace = program_task.trace(self.batch)
        self.real = self.trace.codes[program_task.definition] >= 0

    def expected(self, codes: Mapping[Op, Tensor]) -> Int[Tensor, "batch pos"]:
        return as_classes(codes[self.program_task.definition], self.program_task, self.task)


def share_right(given: Tensor, wanted: Tensor) -> float:
    """The share of the scored answers that are the wanted ones."""
    return float((given == wanted)[wanted != UNSCORED].double().mean())


def as_classes(
    outputs: Int[Tensor, "batch pos"], program_task: Rasp, task: Rasp
) -> Int[Tensor, "batch pos_and_bos"]:
    """A program's outputs as the task's classes. One that it lacks is `n_classes`, which no model gives."""
    # True may stand for 1, unless the task has both.
    same, equal = numbering(task.classes), {value: number for number, value in enumerate(task.classes)}
    classes = [same.get(identity(value), equal.get(value, task.n_classes)) for value in program_task.classes]
    table = torch.tensor(classes, device=outputs.device)
    return as_labels(table[outputs.clamp(min=0)].where(outputs >= 0, -1))
