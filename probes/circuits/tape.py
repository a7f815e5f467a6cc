"""Record the torch calls of a forward pass, so that any stretch of it can be run again on other values."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor
from torch.overrides import TorchFunctionMode

_ASSIGNS = ("__iadd__", "__isub__", "__imul__", "__itruediv__", "__setitem__")
_LAYOUT = ("view", "reshape", "view_as", "flatten", "unflatten", "transpose", "getitem", "unsqueeze")


class _Number(int):
    """Stands for a recorded value among a call's arguments."""


def _mapped(function: Callable[[Any], Any], x: Any) -> Any:
    if type(x) is dict:
        return dict(zip(x, _mapped(function, list(x.values())), strict=True)) if x else x
    return type(x)([_mapped(function, y) if type(y) in (tuple, list, dict) else function(y) for y in x])


@dataclass(frozen=True, eq=False)
class Step:
    """A call. Arguments that do not depend on the tokens, such as weights and masks, stay as they are."""

    name: str
    function: Callable[..., Any]
    arguments: tuple[tuple[Any, ...], dict[str, Any]]
    parents: list[int]
    outputs: range
    in_place: bool = False


class Tape(TorchFunctionMode):
    """Numbers every tensor that depends on the tokens, and keeps the step that made it."""

    def __init__(self, tokens: Tensor) -> None:
        super().__init__()
        self.values, self.steps = [tokens], [Step("tokens", Tensor.clone, ((), {}), [], range(1))]
        self.numbers = {id(tokens): 0}

    def __torch_function__(self, func: Any, _: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, spelt, parents = kwargs or {}, getattr(func, "__name__", ""), list[int]()
        name = spelt.strip("_")

        def refer(x: Any) -> Any:
            # `expand_as` and its like take only a shape or a type from their second tensor.
            borrowed = (name.endswith("_as") or name == "to") and x is not args[0]
            if id(x) not in self.numbers or borrowed:
                return x if not isinstance(x, Tensor) else x.clone() if x.is_inference() else x.detach()
            parents.append(self.numbers[id(x)])
            return _Number(parents[-1])

        arguments = _mapped(refer, (args, kwargs))
        if not parents or name.endswith("_like") or name.startswith("new_"):
            return func(*args, **kwargs)
        in_place = spelt in _ASSIGNS or spelt == f"{name}_" or bool(kwargs.get("inplace"))
        if in_place and id(args[0]) in self.numbers:
            self.values[self.numbers[id(args[0])]] = args[0].clone()
        result = func(*args, **kwargs)
        made = [args[0]] if in_place else list(result) if isinstance(result, tuple | list) else [result]
        if (
            made
            and all(isinstance(x, Tensor) for x in made)
            and (in_place or id(made[0]) not in self.numbers)
        ):
            numbers = range(len(self.values), len(self.values) + len(made))
            # Another value in the same place may not have the strides that `view` needs.
            function = Tensor.reshape if name == "view" else func
            self.steps += [Step(name, function, arguments, parents, numbers, in_place)] * len(made)
            self.values += made
            self.numbers.update(zip(map(id, made), numbers, strict=True))
        return result

    def behind(self, ends: Collection[int], stops: Collection[int] = ()) -> list[int]:
        """These values and all that they were made from, in order, going no further back than `stops`."""
        found, waiting = set(), list(ends)
        while waiting:
            if (number := waiting.pop()) not in found:
                found.add(number)
                waiting += [] if number in stops else self.steps[number].parents
        return sorted(found)


class Replay:
    """The stretch of a tape from some values to others, as a function.

    With `by_row` it takes any number of vectors in place of the recorded shape, which is right only for a
    stretch that treats each position alone.
    """

    def __init__(self, tape: Tape, starts: Sequence[int], ends: Sequence[int], by_row: bool = False) -> None:
        self.starts, self.ends, self.by_row = starts, ends, by_row
        self.shapes = [tape.values[number].shape for number in starts]
        self.steps: list[Step] = []
        changing = set(starts)
        for number in tape.behind(ends, starts):
            step, value = tape.steps[number], tape.values[number]
            if number in changing or not changing.intersection(step.parents):
                continue
            before = tape.values[step.parents[0]]
            if by_row and step.name in _LAYOUT and (before.numel(), before.size(-1)) == _size(value):
                shape = (_Number(step.parents[0]), _as_rows(value.shape))
                step = Step(step.name, Tensor.reshape, (shape, {}), step.parents, step.outputs)
            self.steps.append(step)
            changing.update(step.outputs)
        read = {*ends, *(parent for step in self.steps for parent in step.parents)}
        self.fixed = {number: tape.values[number] for number in read - changing}

    def __call__(self, *given: Tensor) -> list[Tensor]:
        values = dict(self.fixed)
        for number, x, shape in zip(self.starts, given, self.shapes, strict=True):
            values[number] = x.reshape(_as_rows(shape) if self.by_row else shape)
        for step in self.steps:
            args, kwargs = _mapped(lambda x: values[x] if type(x) is _Number else x, step.arguments)
            args = (args[0].clone(), *args[1:]) if step.in_place else args
            result = step.function(*args, **kwargs)
            made = [args[0]] if step.in_place else [result] if isinstance(result, Tensor) else result
            values.update(zip(step.outputs, made, strict=True))
        ends = [values[number] for number in self.ends]
        return [x.reshape(*given[0].shape[:-1], x.shape[-1]) for x in ends] if self.by_row else ends


def _size(x: Tensor) -> tuple[int, int]:
    return x.numel(), x.size(-1)


def _as_rows(shape: Sequence[int]) -> tuple[int, ...]:
    return (*[1] * (len(shape) - 2), -1, shape[-1])
