"""The transformers' settings in one place. Each class is defined beside its model."""

from workbench.models.encoder_decoder import EncoderDecoderConfig
from workbench.models.stack_config import StackConfig
from workbench.models.transformer import TransformerConfig

__all__ = ["EncoderDecoderConfig", "StackConfig", "TransformerConfig"]
