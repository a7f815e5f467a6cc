"""Our GRUs beside `torch.nn.GRU`, forward and backward, with nothing hooked."""

from collections.abc import Callable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from benchmarks.comparison import Comparison
from workbench.binding.task import Binding
from workbench.models.gru import GRUConfig, GRUEncoderDecoderConfig, GRULayer

# The same kernel does the work on both sides, so the target only allows for noise.
REACH = 0.85


def comparisons(device: torch.device) -> Iterator[Comparison]:
    yield per_position(device)
    yield encoder_decoder(device)


def per_position(device: torch.device, length: int = 100, batch_size: int = 64) -> Comparison:
    model = GRUConfig(d_vocab=5, d_model=128, device=str(device)).build(seed=0)
    gru = _as_torch(model.layers[0])
    tokens = torch.randint(5, (batch_size, length), generator=torch.Generator().manual_seed(0)).to(device)

    def peer() -> Tensor:
        return model.unembed(gru(F.embedding(tokens, model.embed.W_E))[0])

    work = f"GRU forward and backward: width 128, length {length}, batch {batch_size}"
    return _compare(work, lambda: model(tokens), peer, tokens, model.embed.W_E)


def encoder_decoder(device: torch.device, batch_size: int = 128) -> Comparison:
    """The peer packs its sequences, which is how torch handles different lengths."""
    model = GRUEncoderDecoderConfig(d_vocab=10, d_embed=10, d_model=60, device=str(device)).build(seed=0)
    encoder, decoder = _as_torch(model.encoder), _as_torch(model.decoder)
    batch = Binding(operation="reverse").sample(batch_size, device=device)
    lengths = (batch.targets >= 0).sum(1).cpu()

    def peer() -> Tensor:
        embedded = F.embedding(batch.tokens, model.embed.W_E)
        packed = nn.utils.rnn.pack_padded_sequence(embedded, lengths, batch_first=True, enforce_sorted=False)
        return model.unembed(decoder(embedded.new_zeros(*batch.tokens.shape, 1), encoder(packed)[1])[0])

    work = f"GRU encoder-decoder forward and backward: width 60, lengths 1 to 6, batch {batch_size}"
    return _compare(work, lambda: model(batch.tokens, batch.mask), peer, batch.targets, model.embed.W_E)


def _as_torch(layer: GRULayer) -> nn.GRU:
    gru = nn.GRU(layer.W_ih.shape[1], layer.W_hh.shape[1], batch_first=True)
    weights = layer.W_ih, layer.W_hh, layer.b_ih, layer.b_hh
    gru.load_state_dict(dict(zip(gru.state_dict(), weights, strict=True)))
    return gru.to(layer.W_ih.device)


def _compare(
    work: str, ours: Callable[[], Tensor], peer: Callable[[], Tensor], targets: Tensor, shared: nn.Parameter
) -> Comparison:
    def with_backward(logits: Callable[[], Tensor]) -> Callable[[], Tensor | None]:
        def step() -> Tensor | None:
            shared.grad = None
            F.cross_entropy(logits().flatten(0, 1), targets.flatten()).backward()
            return shared.grad

        return step

    # The embedding's gradient has passed through everything else.
    torch.testing.assert_close(with_backward(ours)(), with_backward(peer)(), atol=1e-5, rtol=1e-2)
    return Comparison(work, "torch.nn.GRU", with_backward(ours), with_backward(peer), REACH)
