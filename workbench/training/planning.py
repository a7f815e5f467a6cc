"""From a task and a user's changes to a full model config and recipe, checked before anything is written."""

from collections.abc import Mapping
from typing import Any

import torch

from workbench.errors import InputError
from workbench.models.base import ModelConfig
from workbench.models.kinds import config_for
from workbench.task import Task
from workbench.training.recipe import Recipe

ModelSettings = ModelConfig | Mapping[str, Any] | None
RecipeSettings = Recipe | Mapping[str, Any] | None


def plan(task: Task, model: ModelSettings, recipe: RecipeSettings) -> tuple[ModelConfig, Recipe]:
    """Fill in the task's defaults, and refuse a model that cannot be built or does not fit the task."""
    config = model if isinstance(model, ModelConfig) else config_for(task, model or {})
    config.replace(device="meta").build()
    _check_sizes(task, config)
    if config.kind != task.default_model()["kind"] or not is_built_in(task):
        _check_outputs(task, config)
    if not isinstance(recipe, Recipe):
        recipe = Recipe(**{**task.default_recipe(), **(recipe or {})})
    return config, recipe


def is_built_in(task: Task) -> bool:
    return type(task).__module__.startswith("workbench.")


def _check_sizes(task: Task, config: ModelConfig) -> None:
    needs = task.model_shape()
    learns_positions = getattr(config, "positions", None) == "learned"
    for name in ["d_vocab", "d_vocab_out"] + ["n_ctx"] * learns_positions:
        if (has := getattr(config, name)) < needs[name]:
            raise InputError(f"the task needs {name} = {needs[name]}, and the model has {has}")


@torch.no_grad()
def _check_outputs(task: Task, config: ModelConfig) -> None:
    batch = task.draw(1, torch.Generator().manual_seed(0))
    logits, _ = task.forward(config.replace(device="cpu").build(seed=0), batch)
    if (outputs := logits.shape[1]) != (targets := batch.targets.shape[1]):
        raise InputError(f"a {config.kind} gives {outputs} outputs here, and the task has {targets} targets")
