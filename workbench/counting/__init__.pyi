from .checkpoints import development
from .construction import construct
from .instruments.attention import attention_profile, sequence_attention
from .instruments.bias import bias_tokens
from .instruments.regions import region_code
from .instruments.values import role_values, two_shapes
from .task import Counting

__all__ = [
    "Counting",
    "attention_profile",
    "bias_tokens",
    "construct",
    "development",
    "region_code",
    "role_values",
    "sequence_attention",
    "two_shapes",
]
