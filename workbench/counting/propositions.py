"""The four propositions of Golkar et al., each as a measurement."""

from typing import cast

import pandas as pd
import torch
from jaxtyping import Float
from torch import Tensor, nn

from workbench.counting.construction import construct
from workbench.counting.encoder_output import decode, encode
from workbench.counting.requirements import counting_subject
from workbench.counting.samples import draw, share
from workbench.counting.task import Counting, regions_of_ones
from workbench.models.encoder_decoder import EncoderDecoder


def solves_given_regions(task: Counting, n: int = 128) -> float:
    """Proposition 1: the accuracy of the constructed decoder alone, on true regions and token types."""
    model = cast(EncoderDecoder, construct(task, device="cpu"))
    subject = counting_subject(model, task)
    batch = draw(subject, n, 0)
    memory = torch.zeros(*batch.tokens.shape, model.cfg.d_model, dtype=torch.float64)
    where = model.encoder.subspaces
    memory[..., where["token"]] = nn.functional.one_hot(batch.tokens, len(task.vocab)).double()
    memory[..., where["region"]] = _true_code(task, batch.tokens)
    return share(decode(subject, memory).argmax(-1) == batch.targets[:, : task.regions])


def region_code_error(task: Counting, n: int = 128) -> float:
    """Proposition 2: the largest difference between the constructed encoder's code and the true one."""
    model = cast(EncoderDecoder, construct(task, device="cpu"))
    subject = counting_subject(model, task)
    batch = draw(subject, n, 0)
    code = encode(subject, batch)[..., model.encoder.subspaces["region"]]
    return float((code - _true_code(task, batch.tokens)).abs().max())


def _true_code(task: Counting, tokens: Tensor) -> Float[Tensor, "batch pos region"]:
    return (regions_of_ones(tokens)[..., None] == torch.arange(1, task.max_regions + 1)).double()


def under_shuffling(model: nn.Module, task: Counting, n: int = 512, seed: int = 0) -> dict[str, float]:
    """Proposition 3: what changes when the same tokens are dealt in another valid order.

    The delimiters move to new places, and the bits are shuffled between them. `followed` is the share of
    the counts that change which the model gets right in both orders.
    """
    subject = counting_subject(model, task, decoder_only=False)
    batch, layout = draw(subject, n, seed), draw(subject, n, seed + 1).tokens
    is_bit, bits = layout <= 1, batch.tokens[batch.tokens <= 1].view(len(batch), -1)
    order = torch.rand(bits.shape, generator=torch.Generator().manual_seed(seed)).argsort(1)
    shuffled = task.label(layout.masked_scatter(is_bit, bits.gather(1, order)))
    before, after = (subject.logits(one)[:, : task.regions] for one in (batch, shuffled))
    old, new = (one.targets[:, : task.regions] for one in (batch, shuffled))
    return {
        "counts_changed": share(old != new),
        "followed": share(((before.argmax(-1) == old) & (after.argmax(-1) == new))[old != new]),
        "answers_changed": share(before.argmax(-1) != after.argmax(-1)),
        "largest_probability_change": float((before.softmax(-1) - after.softmax(-1)).abs().max()),
    }


def causal_imitation(length: int) -> pd.DataFrame:
    """Proposition 4: how well position codes of each width can imitate a causal mask.

    `pattern_error` is the share of the attention that fitted codes misplace, against uniform attention on the
    past. `score_error` is the relative error of the best scores of that rank, against the mask itself.
    """
    mask = torch.ones(length, length, dtype=torch.float64).tril()
    # Softmax ignores a constant in each row.
    values = torch.linalg.svdvals(mask - mask.mean(1, keepdim=True))
    rows = [
        (
            length,
            width,
            float(values[width:].norm() / values.norm()),
            _misplaced(mask / mask.sum(1, keepdim=True), width),
        )
        for width in (2**power for power in range(length.bit_length()))
    ]
    return pd.DataFrame(rows, columns=["length", "width", "score_error", "pattern_error"])


def _misplaced(target: Float[Tensor, "query key"], width: int) -> float:
    """Fit a query and a key to each position, and give the total variation that remains."""
    codes = 0.1 * torch.randn(2, len(target), width, generator=torch.Generator().manual_seed(0)).to(target)
    optimizer = torch.optim.LBFGS(
        [codes.requires_grad_()], max_iter=300, history_size=20, line_search_fn="strong_wolfe"
    )

    def loss() -> Tensor:
        optimizer.zero_grad()
        (value := nn.functional.cross_entropy(codes[0] @ codes[1].T, target, reduction="sum")).backward()
        return value.detach()

    optimizer.step(loss)
    return float(((codes[0] @ codes[1].T).detach().softmax(1) - target).abs().sum(1).mean() / 2)
