"""The settings that the transformers share."""

from typing import Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from workbench.models.base import ModelConfig


class StackConfig(ModelConfig):
    """Settings of a stack of transformer blocks."""

    n_layers: int = Field(ge=1, le=1024)
    """Number of blocks."""
    d_model: PositiveInt
    """Width of the residual stream."""
    n_heads: PositiveInt
    """Attention heads per block."""
    d_head: PositiveInt = Field(
        default_factory=lambda given: given.get("d_model", 1) // given.get("n_heads", 1)
    )
    """Width of a head; d_model // n_heads unless given."""
    d_mlp: NonNegativeInt = Field(default_factory=lambda given: 4 * given.get("d_model", 1))
    """Width of the MLPs; 4 × d_model unless given, and 0 for none."""
    n_ctx: PositiveInt
    """Rows of the learned position table. No other position code limits the length."""
    positions: Literal["none", "learned", "sinusoidal", "rotary", "alibi", "window"] = "learned"
    """Position code. `window` gives each head a score for the newest key, the oldest and the rest."""
    causal: bool = True
    """Whether a position sees only itself and earlier ones."""
    window: PositiveInt | None = None
    """Attend only to keys fewer than this many places away."""
    norm: bool = True
    """Parameter-free layer norm before each sublayer and at the end."""
    act_fn: Literal["relu", "gelu", "gelu_new"] = "relu"
    """The MLPs' activation."""
    attn_scale: PositiveFloat = Field(default_factory=lambda given: given.get("d_head", 1) ** 0.5)
    """Scores are divided by this; √d_head unless given."""
    alibi_slope: PositiveFloat | None = None
    """One ALiBi slope for all heads, in place of the geometric series."""

    @model_validator(mode="after")
    def _possible(self) -> Self:
        if self.d_head < 1:
            raise ValueError(f"{self.n_heads} heads do not fit in d_model = {self.d_model}")
        if self.positions == "rotary" and self.d_head % 2:
            raise ValueError(f"rotary positions need an even d_head, not {self.d_head}")
        if self.positions == "window" and not (self.causal and (self.window or 0) > 1):
            raise ValueError("window positions need causal attention and a window of 2 or more")
        return self

    # TransformerLens's tools read the next three under these names.
    @property
    def attn_only(self) -> bool:
        return self.d_mlp == 0

    @property
    def normalization_type(self) -> str | None:
        return "LNPre" if self.norm else None

    @property
    def n_key_value_heads(self) -> None:
        return None
