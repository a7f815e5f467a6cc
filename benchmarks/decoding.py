"""Incremental decoding against the ordinary forward pass over the window, on the four-state busy beaver.

`python -m benchmarks.decoding` prints tokens a second on one core, and the memory over a million tokens.
"""

import time
from collections.abc import Iterator
from functools import partial
from itertools import islice

import psutil
import torch
from torch import Tensor

from benchmarks.comparison import Comparison
from workbench import turing
from workbench.models.generate import generate
from workbench.models.transformer import HookedTransformer
from workbench.turing.direct import Direct
from workbench.turing.encoding import Reader
from workbench.turing.running import decode

TOKENS = 500


def comparisons(device: torch.device) -> Iterator[Comparison]:
    machine = turing.load("bb4")
    for window, reach in ((16, 3.0), (256, 8.0)):
        model = turing.construct(machine, window, device=device)
        prompt = turing.trace(machine, space=window, stage="queue").tokens[None, :window].to(device)
        ours, peer = partial(generate, model, prompt, TOKENS), partial(by_forward_pass, model, prompt)
        if not torch.equal(ours(), peer()):
            raise RuntimeError("incremental decoding and the forward pass disagree")
        work = f"decode {TOKENS} busy beaver tokens, window {window}"
        yield Comparison(work, "forward pass over the window", ours, peer, reach)


@torch.no_grad()
def by_forward_pass(model: HookedTransformer, prompt: Tensor) -> Tensor:
    tokens = prompt
    for _ in range(TOKENS):
        tokens = torch.cat([tokens, model(tokens[:, -prompt.shape[1] :])[:, -1:].argmax(-1)], 1)
    return tokens[:, prompt.shape[1] :]


def print_rates() -> None:
    machine = turing.load("bb4")
    model = turing.construct(machine, device="cpu")
    for window, runs in ((16, 20), (256, 2), (4096, 1)):
        started = time.process_time()
        tokens = sum(turing.run(machine, space=window, model=model).tokens for _ in range(runs))
        print(f"window {window:>5,}: {tokens / (time.process_time() - started):,.0f} tokens a CPU-second")


def print_memory() -> None:
    # It paces over two cells for ever.
    encoding = Direct(turing.load("1RB0RB_1LA0LA"))
    reader, model = Reader(encoding, "", 16), turing.construct(encoding.machine, device="cpu")
    tokens = reader.follow(decode(encoding.queue, model, reader.prompt), max_steps=10**6)
    for count in (10_000, 90_000, 900_000):
        sum(1 for _ in islice(tokens, count))
        print(f"{reader.tokens:>9,} tokens: {psutil.Process().memory_info().rss / 2**20:.1f} MiB resident")


if __name__ == "__main__":
    torch.set_num_threads(1)
    print_rates()
    print_memory()
