"""An `EncoderDecoder` cut in two: the encoder's output, and the decoder's answers to it."""

from typing import cast

from jaxtyping import Float
from torch import Tensor

from probes.hooks.running import evaluating, moved
from workbench.models.encoder_decoder import EncoderDecoder
from workbench.subject import Subject
from workbench.task import Batch


def encode(
    subject: Subject, batch: Batch, store: bool = False, untrained: bool = False
) -> Float[Tensor, "batch pos d_model"]:
    """All that the decoder sees."""
    cfg = cast(EncoderDecoder, subject.model).cfg
    last = f"encoder.blocks.{cfg.n_layers - 1}.hook_resid_post"
    site = "encoder.ln_final.hook_normalized" if cfg.norm else last
    return subject.capture(batch, site, untrained, store=store)[site]


def decode(
    subject: Subject, memory: Float[Tensor, "batch pos d_model"]
) -> Float[Tensor, "batch region classes"]:
    """The logits for the task's regions."""
    with evaluating(subject.model):
        logits = cast(EncoderDecoder, subject.model).decoder(moved(memory, subject.device))
    return logits[:, : subject.task.regions].cpu()
