"""What the instruments share: the sites they read, the sequences they draw, and the parts tokens play."""

from collections.abc import Iterable
from typing import cast

import torch
from jaxtyping import Float, Int
from torch import Tensor, nn

import probes
from workbench.counting.task import ONE, Counting, regions_of
from workbench.errors import InputError
from workbench.models.encoder_decoder import EncoderDecoder
from workbench.task import UNSCORED, Batch, Task
from workbench.training.runs import Run

ENCODER_SCORES = "encoder.blocks.0.attn.hook_attn_scores"
ENCODER_PATTERN = "encoder.blocks.0.attn.hook_pattern"
DECODER_SCORES = "decoder.blocks.0.attn.hook_attn_scores"
DECODER_PATTERN = "decoder.blocks.0.attn.hook_pattern"
MAX_LENGTH = 4096


def checked(model: nn.Module, task: Task) -> EncoderDecoder:
    """The model, if it is an encoder-decoder whose inputs and outputs are those of the task."""
    if not isinstance(task, Counting):
        raise InputError(f"the counting instruments need a Counting task, not {type(task).__name__}")
    if not isinstance(model, EncoderDecoder):
        raise InputError(f"the counting instruments need an EncoderDecoder, not a {type(model).__name__}")
    if task.length > MAX_LENGTH:
        raise InputError(f"the counting instruments take lengths up to {MAX_LENGTH}, not {task.length}")
    for what, has, needs in (
        ("token types", model.cfg.d_vocab, len(task.vocab)),
        ("regions", model.cfg.n_prompts, task.max_regions),
    ):
        if has != needs:
            raise InputError(f"the model was made for {has} {what}, and the task has {needs}; use `vary`")
    if not all(weight.isfinite().all() for weight in model.parameters()):
        raise InputError("the model's weights hold NaN or infinity")
    return model


def model_and_task(run: Run) -> tuple[EncoderDecoder, Counting]:
    return checked(run.model, run.task), cast(Counting, run.task)


def draw(task: Counting, n: int, seed: int) -> Batch:
    """n sequences, or fewer if they are long. They are drawn on the CPU, and so the same on any device."""
    return task.sample(min(n, max(32, n * 512 // task.length)), seed, device="cpu")


def memory_site(model: EncoderDecoder) -> str:
    """The encoder's output, which is all that the decoder sees."""
    last = f"encoder.blocks.{model.cfg.n_layers - 1}.hook_resid_post"
    return "encoder.ln_final.hook_normalized" if model.cfg.norm else last


def record(model: nn.Module, tokens: Int[Tensor, "batch pos"], site: str, store: bool = False) -> Tensor:
    return probes.capture(model, tokens, site, store=store, progress=False, device="cpu")[site]


@torch.no_grad()
def decode(model: EncoderDecoder, memory: Float[Tensor, "batch pos d_model"]) -> Int[Tensor, "batch region"]:
    """The decoder's answers, given the encoder's output."""
    return model.decoder(memory.to(model.decoder.W_E.device)).argmax(-1).cpu()


def regions_of_ones(tokens: Int[Tensor, "batch pos"]) -> Int[Tensor, "batch pos"]:
    """The region of each 1 that lies in one, and -100 on every other token."""
    region = regions_of(tokens)
    return region.where((region > 0) & (tokens == ONE), UNSCORED)


def decoder_roles(
    task: Counting, tokens: Int[Tensor, "batch pos"]
) -> tuple[Int[Tensor, "batch pos"], list[str]]:
    """Each token's type, with the ones of each region set apart, and the names of these roles."""
    region = regions_of_ones(tokens)
    names = ["1 outside" if name == "1" else name for name in task.vocab]
    names += [f"1 in region {number}" for number in range(1, task.regions + 1)]
    return tokens.where(region == UNSCORED, len(task.vocab) - 1 + region), names


def share(hits: Tensor) -> float:
    """The mean of some booleans; NaN if there are none."""
    return float(hits.double().mean())


def listed(items: Iterable[object]) -> str:
    """`a`, `a and b`, or `a, b and c`."""
    *rest, last = map(str, items)
    return f"{', '.join(rest)} and {last}" if rest else last
