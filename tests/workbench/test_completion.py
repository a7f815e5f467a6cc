"""Prompt-and-answer tasks, and generating from them."""

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import probes
import workbench as wb


class Reverse(wb.Completion):
    length: int = 4
    symbols = "abc"

    def prompt(self, rng):
        return rng.choices(self.symbols, k=rng.randint(1, self.length))

    def solve(self, prompt):
        return prompt[::-1]


class Plain(nn.Module):
    """Causal, with ten positions and no mask."""

    def __init__(self):
        super().__init__()
        self.embed, self.place, self.head = (
            nn.Embedding(5, 8),
            nn.Parameter(torch.zeros(10, 8)),
            nn.Linear(8, 5),
        )

    def forward(self, tokens):
        return self.head((self.embed(tokens) + self.place[: tokens.shape[1]]).cumsum(1).sin())


def randomised(model):
    generator = torch.Generator().manual_seed(3)
    for weight in model.requires_grad_(False).parameters():
        weight.copy_(torch.randn(weight.shape, generator=generator))
    return model.eval()


GPT2 = {
    "vocab_size": 5,
    "n_positions": 10,
    "n_embd": 8,
    "n_layer": 1,
    "n_head": 2,
    "bos_token_id": 0,
    "eos_token_id": 0,
}
MODELS = {
    "ours": lambda: wb.TransformerConfig(
        n_layers=1, d_model=8, n_heads=2, d_vocab=5, n_ctx=10, device="cpu"
    ).build(),
    "gpt2": lambda: transformers.GPT2LMHeadModel(transformers.GPT2Config(**GPT2)),
    "plain": Plain,
}


def by_hand(model, prompt, stop):
    tokens = list(prompt)
    while len(tokens) <= 10 and (len(tokens) == len(prompt) or tokens[-1] not in stop):
        output = model(
            torch.tensor([tokens]),
            **{"attention_mask": torch.ones(1, len(tokens))} if hasattr(model, "lm_head") else {},
        )
        tokens.append(int(getattr(output, "logits", output)[0, -1].argmax()))
    return tokens[len(prompt) :]


def test_a_sequence_is_its_prompt_and_answer():
    task = Reverse()
    batch = task.encode(["abc", "b a | c c c c"], "cpu")
    assert task.decode(batch) == ["a b c | c b a", "b a | a b"]
    assert task.decode(batch.targets) == ["c b a <end>", "a b <end>"]
    assert batch.latents["scored"].equal(batch.targets != -100)
    assert task.decode(batch.tokens[0][batch.latents["answer"][0]]) == "c b a"
    drawn = task.sample(200, 1, "cpu")
    assert drawn.tokens.shape[1] == task.model_shape()["n_ctx"] == 9 == task.sample(1).tokens.shape[1]
    for text in task.decode(drawn):
        prompt, answer = text.split(" | ")
        assert prompt.split() == answer.split()[::-1]
    assert task.vary(length=6).width == 13


def test_symbols_may_be_numbers_and_a_setting():
    class Sum(wb.Completion):
        length: int = 2
        base: int = 5

        @property
        def symbols(self):
            return range(self.base)

        def prompt(self, rng):
            return rng.choices(self.symbols, k=self.length)

        def solve(self, prompt):
            return [sum(prompt)]

    assert Sum().decode(Sum().encode("1 2")) == ["1 2 | 3"]
    with pytest.raises(wb.InputError, match="unknown symbol '7'"):
        Sum().encode("3 4")


def test_decode_refuses_what_is_no_token():
    for tokens in ([0, 5], [0.5], "abc"):
        with pytest.raises(wb.InputError, match="cannot decode"):
            Reverse().decode(tokens)


@pytest.mark.parametrize("kind", MODELS)
def test_every_prompt_of_an_unequal_batch_generates_what_it_generates_alone(kind):
    model, task, endings = randomised(MODELS[kind]()), Reverse(), set()
    batch = task.sample(24, 0, "cpu")
    prompts = [task.tokenize(text.split("|")[0] + "|") for text in task.decode(batch)]
    for stop in ([0], [1], [2], [3, 4]):
        alone = [by_hand(model, prompt, stop) for prompt in prompts]
        endings |= {row[-1] in stop for row in alone}
        assert task.decode(wb.generate(model, batch, stop=stop)) == task.decode(alone)
        assert task.decode(wb.generate(model, batch, 2, stop=stop)) == task.decode([row[:2] for row in alone])
    assert endings == {True, False}
    as_long = [by_hand(model, prompt, [])[: len(prompt)] for prompt in prompts]
    assert task.decode(wb.generate(model, batch)) == task.decode(as_long)


@pytest.mark.parametrize(
    ("kind", "site"), [("ours", "hook_embed"), ("gpt2", "transformer.wte"), ("plain", "embed")]
)
def test_an_edit_counts_positions_from_the_prompts_first_token(kind, site):
    def change(x):
        x[:, 0] = 0
        x[:, 4:5] *= -3

    model, task = randomised(MODELS[kind]()), Reverse()
    batch = task.sample(24, 0, "cpu")
    with probes.edit(model, site, change):
        alone = [
            by_hand(model, task.tokenize(text.split("|")[0] + "|"), [])[:4] for text in task.decode(batch)
        ]
        assert wb.generate(model, batch, 4).tolist() == alone
    assert wb.generate(model, batch, 4).tolist() != alone


def test_answers_are_cut_off_before_unmasked_padding_and_a_bare_prompt_is_continued():
    model = randomised(MODELS["ours"]())
    tokens = torch.tensor([[0, 1, 3, 1, 0, 2], [1, 1, 0, 1, 1, 3]])
    targets = torch.tensor([[-100, -100, 1, 0, 4, -100], [-100] * 6])
    alone = [by_hand(model, prompt, [])[:3] for prompt in ([0, 1, 3], [1, 1, 0, 1, 1, 3])]
    assert wb.generate(model, wb.Batch(tokens, targets)).tolist() == alone


def test_an_edit_that_raises_is_not_taken_for_a_full_context():
    model = randomised(MODELS["ours"]())
    with pytest.raises(RuntimeError), probes.edit(model, "hook_embed", lambda x: x.view(1, 2, 8)):
        wb.generate(model, [[0, 1]], stop=sorted({0, 1, 2, 3, 4} - set(by_hand(model, [0, 1], []))))


def test_a_bad_stop_and_a_time_major_module_are_refused():
    class TimeMajor(Plain):
        def forward(self, tokens):
            return super().forward(tokens.T).transpose(0, 1)

    for model, stop, cause in (
        (Plain(), "<end>", "number"),
        (Plain(), 9, "can write"),
        (TimeMajor(), 1, "mixes"),
    ):
        with pytest.raises(ValueError, match=cause):
            wb.generate(randomised(model), [[0, 1]], stop=stop)


def test_a_length_that_counts_items_gets_a_context_that_fits():
    class Pairs(wb.Task):
        length: int = 3
        vocab, n_classes = ("a", "b"), 2

        def draw(self, n, generator):
            tokens = torch.randint(2, (n, 2 * self.length + 1), generator=generator)
            return wb.Batch(tokens, tokens)

    assert wb.train(Pairs(), None, {"steps": 2}, progress=False, device="cpu").model.cfg.n_ctx == 7


def test_stacked_weights_have_upstreams_layout():
    model = wb.TransformerConfig(n_layers=2, d_model=8, n_heads=2, d_vocab=5, n_ctx=10, device="cpu").build(0)
    attention, mlp = model.blocks[1].attn, model.blocks[1].mlp
    for name in ("W_Q", "W_K", "W_V", "W_O"):
        assert getattr(model, name)[1].equal(getattr(attention, name))
    assert model.W_in[1].equal(mlp.W_in) and model.W_out[1].equal(mlp.W_out) and model.W_pos.shape == (10, 8)
    assert_close(model.QK.AB[1, 0], attention.W_Q[0] @ attention.W_K[0].T)
    assert_close(model.OV.AB[1, 0], attention.W_V[0] @ attention.W_O[0])
