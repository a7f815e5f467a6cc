"""The table of architectures."""

from collections.abc import Mapping
from typing import Any

from workbench.errors import unknown
from workbench.models.base import ModelConfig
from workbench.models.config import EncoderDecoderConfig, TransformerConfig
from workbench.models.gru import GRUConfig, GRUEncoderDecoderConfig
from workbench.task import Task

CONFIGS: dict[str, type[ModelConfig]] = {
    "transformer": TransformerConfig,
    "encoder-decoder": EncoderDecoderConfig,
    "gru": GRUConfig,
    "gru-encoder-decoder": GRUEncoderDecoderConfig,
}


def config_type(kind: Any) -> type[ModelConfig]:
    if not isinstance(kind, str) or kind not in CONFIGS:
        raise unknown("model kind", kind, CONFIGS)
    return CONFIGS[kind]


def config_for(task: Task, settings: Mapping[str, Any]) -> ModelConfig:
    """The task's default model with some settings changed. Another `kind` keeps the defaults that it has."""
    kind = settings.get("kind", task.default_model()["kind"])
    defaults = {**task.default_model(), **task.defaults_for(kind), **task.model_shape()}
    config = config_type(kind)
    kept = {name: value for name, value in defaults.items() if name in config.model_fields}
    return config(**{**kept, **settings, "kind": kind})
