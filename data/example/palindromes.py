import torch

import workbench as wb


class Palindromes(wb.Task):
    length: int = 12
    noise: float = 0.5  # in half the inputs, the chance that a token of the second half is redrawn
    vocab, n_classes = (*"abcdefgh", "END"), 2

    def draw(self, n: int, generator: torch.Generator) -> wb.Batch:
        size, on = (n, self.length // 2), {"generator": generator, "device": generator.device}
        half, other = torch.randint(8, (2, *size), **on)
        redrawn = (torch.rand(n, 1, **on) < 0.5) & (torch.rand(size, **on) < self.noise)
        second = other.where(redrawn, half.flip(1))
        tokens = torch.cat([half, second, half.new_full((n, 1), 8)], 1)
        mismatches = (second != half.flip(1)).sum(1)
        targets = torch.full_like(tokens, -100)  # -100 is not scored
        targets[:, -1] = mismatches == 0
        return wb.Batch(tokens, targets, latents={"mismatches": mismatches})

    def shifts(self) -> dict[str, wb.Task]:
        return {"near misses": self.vary(noise=0.15), "length 8": self.vary(length=8)}
