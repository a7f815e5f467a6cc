"""From a task and a user's changes to a full model and recipe, checked before anything is written."""

from collections.abc import Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from probes.hooks.running import device_of, evaluating
from workbench.errors import InputError
from workbench.models.base import ModelConfig
from workbench.models.fitting import fitted
from workbench.models.kinds import config_for
from workbench.task import Batch, Task
from workbench.training.modules import copied, own_config, seeded
from workbench.training.recipe import Recipe

ModelSettings = ModelConfig | Mapping[str, Any] | None
RecipeSettings = Recipe | Mapping[str, Any] | None
Saved = Mapping[str, Any] | None
_BY_STEP = ("steps", "checkpoints", "stages", "full_length_share")
_OPTIMISER = ("optimizer", "lr", "muon_lr", "beta2", "weight_decay")
_ENDING = ("stop_at", "steps", "block_steps")


def plan(
    task: Task, model: ModelSettings, recipe: RecipeSettings, saved: Saved = None
) -> tuple[ModelConfig, Recipe]:
    """Fill in the task's defaults, and refuse a model that cannot be built or does not fit the task.

    `saved` is the recipe of the run that the folder holds already.
    """
    if not isinstance(model, ModelConfig | Mapping | None):
        raise InputError(f"the model must be a dict of settings, a config or a module, not {model!r:.60}")
    # Finding the context that a user's task needs draws from it.
    with nullcontext() if is_built_in(task) else seeded(0):
        config = model if isinstance(model, ModelConfig) else config_for(task, model or {})
        config.replace(device="meta").build()
        _check_sizes(task, config)
    if not is_built_in(task):
        with seeded(0):
            _fitted(config.replace(device="cpu").build(seed=0), task)
    elif config.kind != task.default_model()["kind"]:
        _check_outputs(task, config)
    if not isinstance(recipe, Recipe):
        is_usual = config.kind == task.default_model()["kind"]
        recipe = Recipe(**_with_defaults(task, recipe or {}, is_usual, saved))
    return config, recipe


def _with_defaults(task: Task, given: Mapping[str, Any], usual_model: bool, saved: Saved) -> dict[str, Any]:
    """The quick recipe, unless a setting counts in steps, or the saved run was begun with the other one."""
    defaults, quick = task.default_recipe(), task.quick_recipe()
    # What a user's task sets is as explicit as what they pass.
    is_explicit = _is_ours(task.quick_recipe) and not _is_ours(task.default_recipe)
    asked = {**(defaults if is_explicit else {}), **given}
    if not _is_ours(task.for_training):
        # On a fixed training set, the batches' accuracy says nothing of held-out inputs.
        quick = {}
    elif not usual_model or not asked.keys().isdisjoint(_OPTIMISER):
        # The rest was tuned together, on one architecture.
        quick = {name: value for name, value in quick.items() if name in _ENDING}
    by_step = any(asked.get(name) for name in _BY_STEP) or asked.get("curriculum") == "fixed"
    fixed, early = defaults | asked, defaults | quick | asked
    options = [early, fixed]
    if asked.get("stop_at", None if by_step else True) is None:
        options = [fixed, {**early, "stop_at": None}]

    def differences(option: Mapping[str, Any]) -> int:
        settings = Recipe(**option).model_dump(mode="json", exclude={"steps", "time_cap"})
        return sum((saved or {}).get(name, value) != value for name, value in settings.items())

    return min(options, key=differences)


def _is_ours(method: Any) -> bool:
    return str(method.__module__).startswith("workbench.")


def plan_copy(
    task: Task, model: nn.Module, recipe: RecipeSettings, saved: Saved = None
) -> tuple[nn.Module, Recipe]:
    """A copy of a model to train, and a recipe whose defaults suit it."""
    is_whole = isinstance(recipe, Recipe)
    given = recipe.model_dump(exclude_unset=True) if isinstance(recipe, Recipe) else dict(recipe or {})
    # A graph cannot replay a step that reads values on the host, as many modules do.
    graph: dict[str, Any] = {} if own_config(model) else {"cuda_graph": False}
    planned = Recipe(**graph | (given if is_whole else _with_defaults(task, given, False, saved)))
    with seeded(0, device_of(model)):
        twin = _fitted(copied(model), task)
        _check_trainable(task, twin, model)
        start = planned.length(0, 0, 0, task.shortest_length(), task.length)
        if start < task.length and not _takes_length(task, twin, start):
            planned = _without(planned, given, "curriculum", "none", f"the model fails at length {start}")
    if planned.readout != "plain" and not any(name.endswith("W_U") for name, _ in twin.named_parameters()):
        planned = _without(planned, given, "readout", "plain", "the model has no weight called W_U")
    return twin, planned


def is_built_in(task: Task) -> bool:
    return type(task).__module__.startswith("workbench.")


def _without(recipe: Recipe, given: Mapping[str, Any], name: str, plain: str, cause: str) -> Recipe:
    """Drop a default that cannot apply. What the user asked for is refused instead."""
    if name in given:
        raise InputError(f"{cause}: set the recipe's {name} to {plain!r}")
    return recipe.replace(**{name: plain})


def _check_sizes(task: Task, config: ModelConfig) -> None:
    needs = task.model_shape()
    learns_positions = getattr(config, "positions", None) == "learned"
    for name in ["d_vocab", "d_vocab_out"] + ["n_ctx"] * learns_positions:
        if (has := getattr(config, name)) < needs[name]:
            raise InputError(
                f"the task needs {name} = {needs[name]}, and the model has {has}: make it larger"
            )


@torch.no_grad()
def _check_outputs(task: Task, config: ModelConfig) -> None:
    batch = task.draw(1, torch.Generator().manual_seed(0))
    logits, _ = task.forward(config.replace(device="cpu").build(seed=0), batch)
    if (outputs := logits.shape[1]) != (targets := batch.targets.shape[1]):
        raise InputError(f"a {config.kind} gives {outputs} outputs here, and the task has {targets} targets")


def _check_trainable(task: Task, twin: nn.Module, original: nn.Module) -> None:
    with evaluating(twin), torch.enable_grad():
        logits, _ = task.forward(twin, _drawn(task).to(device_of(twin)))
        total = logits.sum()
    weights = [weight for weight in original.parameters() if weight.requires_grad]
    if not weights or not total.requires_grad:
        raise InputError("the model's logits depend on no trainable parameter: unfreeze some")
    if any(weight.is_complex() for weight in weights):
        raise InputError("the model has complex parameters: keep their real and imaginary parts apart")
    # Such a weight would silently stay as it is.
    if not set(map(id, weights)).isdisjoint(_leaves(total)):
        raise InputError(
            "a copy of the model still uses the original's weights, through a closure or a hook: "
            "use a method in its place"
        )


def _leaves(output: Tensor) -> set[int]:
    """The ids of the tensors that a backward pass would reach. Not all kernels have one in eval mode."""
    seen: set[Any] = set()
    waiting = [output.grad_fn]
    while waiting:
        if (node := waiting.pop()) is not None and node not in seen:
            seen.add(node)
            waiting += [child for child, _ in node.next_functions]
    return {id(node.variable) for node in seen if hasattr(node, "variable")}


def _takes_length(task: Task, model: nn.Module, length: int) -> bool:
    try:
        _fitted(model, task.vary(length=length))
    except InputError:
        return False
    return True


def _fitted(model: nn.Module, task: Task) -> nn.Module:
    batch = _drawn(task)
    if not is_built_in(task):
        # Training needs the logits of `forward` to line up, whatever a user's `answer` makes of them.
        task = task.model_copy(update={"answer": partial(Task.answer, task)})
    return fitted(model, task, batch)


def _drawn(task: Task) -> Batch:
    """A few sequences, and never as many as they have positions, so that swapped axes show."""
    batch = task.for_training().draw(4, torch.Generator().manual_seed(0))
    if not isinstance(batch, Batch) or not all(map(torch.is_tensor, (batch.tokens, batch.targets))):
        raise InputError(f"{type(task).__name__}.draw must return wb.Batch(tokens, targets), of two tensors")
    if len(batch) != 4:
        raise InputError(f"{type(task).__name__}.draw gave {len(batch)} sequences for n = 4: return n rows")
    return batch[:3] if batch.tokens.shape[1:] == (4,) else batch
