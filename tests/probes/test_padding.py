"""Two properties of every instrument: padded equals alone, and batched equals one by one."""

import inspect

import pytest
import torch
import transformers
from torch import nn
from torch.testing import assert_close

import probes
from probes.hooks.running import Feed, batches, forward
from workbench.models.config import TransformerConfig
from workbench.models.gru import GRUConfig

LENGTH, VOCABULARY = 5, 7
LENGTHS = [3, 5, 4, 1, 3, 2, 4, 2]
SIDES = ["left", "right"]
SMALL = {"vocab_size": VOCABULARY, "bos_token_id": 0, "eos_token_id": 0, "pad_token_id": 0}
SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}


class Plain(nn.Module):
    """Takes no mask, numbers its own positions, and lets every token see every other."""

    def __init__(self):
        super().__init__()
        self.embed, self.place = nn.Embedding(VOCABULARY, 8), nn.Embedding(12, 8)
        self.layer, self.head = nn.TransformerEncoderLayer(8, 2, 12), nn.Linear(8, VOCABULARY)

    def forward(self, tokens):
        x = self.embed(tokens) + self.place(torch.arange(tokens.shape[1], device=tokens.device))
        return self.head(self.layer(x.transpose(0, 1)).transpose(0, 1))


class PlainLSTM(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.lstm, self.head = (
            nn.Embedding(VOCABULARY, 8),
            nn.LSTM(8, 4),
            nn.Linear(4, VOCABULARY),
        )

    def forward(self, tokens):
        return self.head(self.lstm(self.embed(tokens.T))[0]).transpose(0, 1)


def hugging_face(config):
    return transformers.AutoModelForCausalLM.from_config(config)


# A model, a site in its stream, and an attention pattern.
MODELS = {
    "transformer": lambda: (
        TransformerConfig(
            n_layers=1, d_model=16, n_heads=2, d_vocab=VOCABULARY, n_ctx=12, device="cpu"
        ).build(),
        "blocks.0.hook_resid_pre",
        "blocks.0.attn.hook_pattern",
    ),
    "gru": lambda: (
        GRUConfig(d_vocab=VOCABULARY, d_model=8, device="cpu").build(),
        "layers.0.hook_state",
        None,
    ),
    "plain": lambda: (Plain(), "layer:input", "layer.self_attn:pattern"),
    "plain lstm": lambda: (PlainLSTM(), "lstm:state0", None),
    "learned": lambda: (
        hugging_face(transformers.GPT2Config(**SMALL, **SIZES)),
        "transformer.h.0:input",
        "transformer.h.0.attn:pattern",
    ),
    "rotary": lambda: (
        hugging_face(transformers.LlamaConfig(**SMALL, **SIZES, intermediate_size=24)),
        "model.layers.0.self_attn:input",
        "model.layers.0.self_attn:pattern",
    ),
    "relative": lambda: (
        hugging_face(transformers.BloomConfig(**SMALL, **SIZES)),
        "transformer.h.0:input",
        "transformer.h.0.self_attention:pattern",
    ),
}


def randomised(model):
    generator = torch.Generator().manual_seed(0)
    for weight in model.requires_grad_(False).parameters():
        weight.copy_(0.5 * torch.randn(weight.shape, generator=generator))
    return model.eval()


def padded(rows, side, length=LENGTH + 2, value=0):
    """The rows in one tensor, and its mask."""
    places, lengths = torch.arange(length), torch.tensor([len(row) for row in rows])[:, None]
    mask = places < lengths if side == "right" else places >= length - lengths
    return torch.full(mask.shape, value).masked_scatter(mask, torch.cat(list(rows))), mask


def draw(seed, lengths):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randint(1, VOCABULARY, [length], generator=generator) for length in lengths]


class Case:
    """Sequences and their sources, padded or not, for an instrument to run on."""

    def __init__(self, subject, lengths, side=None, batch_size=None, rows=slice(None)):
        self.model, self.site, self.pattern = subject
        length = LENGTH + 2 if side else max(lengths[rows])
        self.tokens, self.real = padded(draw(0, lengths)[rows], side, length)
        self.source = padded(draw(1, lengths)[rows], side, length)[0]
        self.mask = self.real if side else None
        self.options = {"mask": self.mask, "batch_size": batch_size}
        self.scored = self.options | {"targets": self.source, "metric": "loss"}

    def directions(self):
        width = probes.capture(self.model, self.tokens[:1], self.site, store=False)[self.site].shape[-1]
        return torch.randn(2, width, generator=torch.Generator().manual_seed(2))


def scores(effect):
    return torch.tensor(effect.table.score.to_numpy())


def numbers(table):
    return torch.tensor(table.select_dtypes("number").to_numpy())


def decomposed(c):
    parts = probes.value_decomposition(c.model, c.tokens, c.pattern, c.tokens * 0, **c.options)
    return [x[c.real] for x in (parts.contributions, parts.bypass, parts.remainder)]


def aligned(c):
    """On copies of the sequences, since a search needs many pairs."""
    tokens, source = (x.repeat(12, 1) for x in (c.tokens, c.source))
    mask = None if c.mask is None else c.mask.repeat(12, 1)
    size = c.options["batch_size"] and 30 * c.options["batch_size"]
    found = probes.find_subspace(
        c.model, tokens, source, c.site, source, rank=1, mask=mask, steps=10, batch_size=size
    )
    return numbers(found.table)


# These give something for each token or sequence, so they are also tried on unequal lengths.
BY_SEQUENCE = {
    "capture": lambda c: probes.capture(c.model, c.tokens, c.site, store=False, **c.options)[c.site][c.real],
    "logit_lens": lambda c: probes.logit_lens(c.model, c.tokens, **c.options).logits.movedim(0, 2)[c.real],
    "patch": lambda c: probes.patch(c.model, c.tokens, c.source, c.site, positions=-1, **c.options)[c.real],
    "patch_sweep": lambda c: probes.patch_sweep(
        c.model, c.tokens, c.source, c.site, positions=[-1], **c.scored
    ).patched.flatten(),
    "value_decomposition": lambda c: torch.cat([x.flatten(1) for x in decomposed(c)], 1),
}
POOLED = {
    "ablate": lambda c: scores(probes.ablate(c.model, c.tokens, c.site, method="resample", **c.scored)),
    "ablate_heads": lambda c: scores(probes.ablate_heads(c.model, c.tokens, **c.scored)),
    "ablate_roles": lambda c: scores(probes.ablate_roles(c.model, c.tokens, roles=c.tokens % 2, **c.scored)),
    "attention_pattern": lambda c: (
        probes.attention_pattern(c.model, c.tokens[0], c.pattern, mask=c.real[0]).pattern
    ),
    "attention_sinks": lambda c: numbers(probes.attention_sinks(c.model, c.tokens, **c.options).table),
    "describe_neurons": lambda c: numbers(
        probes.describe_neurons(c.model, c.tokens, c.site, **c.options).table.sort_values("neuron")
    ),
    "erase": lambda c: scores(probes.erase(c.model, c.tokens, c.site, c.tokens % 2, **c.scored)),
    "find_subspace": aligned,
    "ov_table": lambda c: probes.ov_table(c.model, c.tokens, c.pattern, **c.options).values,
    "qk_table": lambda c: probes.qk_table(c.model, c.tokens, c.pattern, **c.options).values,
    "role_attention": lambda c: numbers(probes.role_attention(c.model, c.tokens, **c.options).table),
    "steer": lambda c: scores(probes.steer(c.model, c.tokens, c.site, c.directions()[0], **c.scored)),
    "swap_subspace": lambda c: scores(
        probes.swap_subspace(c.model, c.tokens, c.source, c.site, c.directions(), **c.scored)
    ),
}
INSTRUMENTS = BY_SEQUENCE | POOLED
NEED_ATTENTION = {
    "value_decomposition",
    "ablate_heads",
    "ablate_roles",
    "attention_pattern",
    "attention_sinks",
}
NEED_ATTENTION |= {"logit_lens", "ov_table", "qk_table", "role_attention"}


def pairs(instruments):
    """A recurrent model has no attention or stream, and only known layouts have a path to the logits."""
    return [
        (kind, name)
        for kind in MODELS
        for name in instruments
        if not (kind in ("gru", "plain lstm") and name in NEED_ATTENTION)
        and not (kind == "plain" and name in ("value_decomposition", "ov_table"))
    ]


@pytest.fixture(scope="module")
def models():
    return {kind: (randomised(model), *sites) for kind, make in MODELS.items() for model, *sites in [make()]}


def same(found, expected):
    assert expected.nan_to_num(0).any()
    assert_close(found, expected, atol=2e-4, rtol=1e-3, equal_nan=True)


def test_every_instrument_that_takes_a_model_is_tried():
    functions = {name: x for name in probes.__all__ if inspect.isfunction(x := getattr(probes, name))}
    take_a_model = {name for name, x in functions.items() if "model" in inspect.signature(x).parameters}
    take_a_model -= {"find_circuit", "patch_path"}  # test_circuits.py and test_paths.py pad these
    # These give nothing that depends on the inputs.
    assert take_a_model - {"edit", "list_sites", "untrained_copy"} == set(INSTRUMENTS)


@pytest.mark.parametrize(("kind", "name"), pairs(INSTRUMENTS))
def test_neither_padding_nor_batches_change_a_result(models, kind, name):
    run, lengths = INSTRUMENTS[name], [LENGTH] * 8
    expected = run(Case(models[kind], lengths))
    for side, batch_size in ("left", None), ("right", 3), (None, 1):
        same(run(Case(models[kind], lengths, side, batch_size)), expected)


@pytest.mark.parametrize(("kind", "name"), pairs(BY_SEQUENCE))
def test_each_of_unequal_sequences_gives_what_it_gives_alone(models, kind, name):
    run = INSTRUMENTS[name]
    alone = [run(Case(models[kind], LENGTHS, rows=slice(row, row + 1))) for row in range(len(LENGTHS))]
    for side in SIDES:
        same(run(Case(models[kind], LENGTHS, side)), torch.cat(alone))


@pytest.mark.parametrize(("kind", "name"), pairs(POOLED))
def test_unequal_sequences_pool_alike_however_they_are_padded(models, kind, name):
    run = INSTRUMENTS[name]
    same(run(Case(models[kind], LENGTHS, "left")), run(Case(models[kind], LENGTHS, "right", 1)))


@pytest.mark.parametrize(
    ("kind", "side", "together"),
    [("learned", "left", True), ("plain lstm", "right", True), ("plain lstm", "left", False)],
)
def test_lengths_share_a_batch_where_padding_does_no_harm(models, kind, side, together):
    feed = Feed.of(*padded(draw(0, LENGTHS), side))
    assert (len(batches(models[kind][0], feed, None)) == 1) == together


def capture(*arguments, **options):
    return probes.capture(*arguments, store=False, **options)


def assert_as_alone(model, site, side, wrap=lambda model: model, prefix=""):
    rows = draw(0, LENGTHS)
    tokens, mask = padded(rows, side)
    found = capture(wrap(model), tokens, prefix + site, mask=mask)[prefix + site]
    alone = [capture(model, row[None], site)[site].flatten(0, -2) for row in rows]
    same(found[mask] if found.ndim > 2 else found, torch.cat(alone))


@pytest.mark.parametrize("side", SIDES)
def test_a_padded_sequence_is_as_alone_in_every_library(subject, side):
    assert_as_alone(subject.model, subject.stream.format(1), side)


class Passes(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, *arguments, **options):
        return self.inner(*arguments, **options)


class NamesItsMask(Passes):
    def forward(self, input_ids, attention_mask):
        return self.inner(input_ids, attention_mask=attention_mask).logits


class DropsItsMask(Passes):
    def forward(self, tokens, mask=None):
        return self.inner(tokens).logits


@pytest.mark.parametrize(
    ("wrap", "prefix"),
    [
        *((wrap, "inner.") for wrap in (Passes, NamesItsMask, DropsItsMask)),
        (nn.DataParallel, "module."),
        (lambda model: torch.compile(model, backend="eager"), "_orig_mod."),
    ],
)
def test_left_padding_inside_a_wrapper(models, wrap, prefix):
    model, _, pattern = models["learned"]
    assert_as_alone(model, "transformer.h.0", "left", wrap, prefix)
    tokens, mask = padded(draw(0, LENGTHS), "left")
    expected = probes.value_decomposition(model, tokens, pattern, mask=mask).contributions
    same(probes.value_decomposition(wrap(model), tokens, prefix + pattern, mask=mask).contributions, expected)


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize(
    ("kind", "site"), [("Roberta", "encoder.layer.0"), ("Bert", "pooler"), ("OPT", "decoder.layers.0.fc1")]
)
def test_models_that_number_their_positions_in_their_own_way(kind, site, side):
    config = getattr(transformers, f"{kind}Config")(**SMALL, **SIZES, intermediate_size=8, ffn_dim=8)
    assert_as_alone(randomised(transformers.AutoModel.from_config(config)), site, side)


class SquareMask(Plain):
    def forward(self, tokens, mask=None):
        return self.head(self.layer(self.embed(tokens.T), src_mask=mask)).transpose(0, 1)


class Classifier(PlainLSTM):
    def forward(self, tokens):
        return super().forward(tokens)[:, -1]


@pytest.mark.parametrize("kind", [SquareMask, Classifier])
@pytest.mark.parametrize("lengths", [[3, 1, 2], [3, 3, 3]], ids=str)
def test_another_kind_of_mask_or_a_last_position_gives_no_wrong_logits(kind, lengths):
    model, rows = randomised(kind()), draw(0, lengths)
    tokens, mask = padded(rows, "right", 3)
    logits = forward(model, Feed.of(tokens, mask))
    same(
        logits[mask] if logits.ndim > 2 else logits,
        torch.cat([model(row[None]).flatten(0, -2) for row in rows]),
    )


def test_a_model_of_one_length_is_refused_only_if_it_reads_the_padding():
    class OneLength(PlainLSTM):
        def forward(self, tokens):
            return super().forward(tokens.view(len(tokens), LENGTH + 2))

    model, rows = randomised(OneLength()), draw(0, LENGTHS)
    tokens, mask = padded(rows, "right")
    same(forward(model, Feed.of(tokens, mask)), model(tokens))
    with pytest.raises(ValueError, match="cannot run without"):
        forward(model, Feed.of(*padded(rows, "left")))


def test_a_required_mask_is_right_or_refused_if_it_marks_the_padding():
    class Requires(Plain):
        marks_padding = False

        def forward(self, tokens, mask):
            x = self.embed(tokens) + self.place(torch.arange(tokens.shape[1]))
            return self.layer(x.transpose(0, 1), src_key_padding_mask=mask == self.marks_padding).transpose(
                0, 1
            )

    model = randomised(Requires())
    assert_as_alone(model, "layer", "left")
    model.marks_padding = True
    with pytest.raises(ValueError, match="true at real tokens"):
        forward(model, Feed.of(*padded(draw(0, LENGTHS), "right")))


@pytest.mark.parametrize("side", SIDES)
def test_the_last_position_is_a_real_token_after_a_start_token_of_the_models_own(side):
    class Starts(PlainLSTM):
        def forward(self, tokens):
            return super().forward(nn.functional.pad(tokens, (1, 0), value=3))[:, 1:]

    model, rows = randomised(Starts()), draw(0, LENGTHS)
    tokens, mask = padded(rows, side)
    others = padded(draw(1, LENGTHS), side)[0]
    found = probes.patch(model, tokens, others, "lstm:state0", positions=-1, mask=mask)
    last = mask & (mask.cumsum(1) == mask.sum(1, keepdim=True))
    same(found[last], torch.cat([model(row[None])[:, -1] for row in draw(1, LENGTHS)]))


def test_a_shorter_source_gives_nothing_where_it_is_padding(models):
    model, site, pattern = models["transformer"]
    base, source = (
        dict(zip(("input_ids", "attention_mask"), padded(draw(seed, [n]), "left", 4), strict=True))
        for seed, n in ((0, 4), (1, 2))
    )
    same(probes.patch(model, base, source, site)[:, :2], model(base["input_ids"])[:, :2])
    with pytest.raises(ValueError, match="its base's padding"):
        probes.patch(model, source, base, pattern)


def translator(kind):
    if kind == "T5":
        config = transformers.T5Config(**SMALL, d_model=16, d_kv=8, d_ff=8, num_layers=1, num_heads=2)
        return randomised(transformers.T5ForConditionalGeneration(config))
    sizes = {"layers": 1, "attention_heads": 2, "ffn_dim": 8}
    both = {f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()}
    return randomised(
        transformers.BartForConditionalGeneration(transformers.BartConfig(**SMALL, d_model=16, **both))
    )


@pytest.mark.parametrize("side", SIDES)
@pytest.mark.parametrize("kind", ["T5", "Bart"])
def test_a_decoder_as_long_as_the_input_has_its_own_mask_and_tokens(kind, side):
    model, sentences, answers = translator(kind), draw(0, LENGTHS), draw(1, [3, 2, 5, 4, 1, 2, 1, 5])
    (tokens, mask), (written, own) = padded(sentences, side), padded(answers, "right")
    inputs = {"input_ids": tokens, "attention_mask": mask}
    inputs |= {"decoder_input_ids": written, "decoder_attention_mask": own.long()}
    table = probes.role_attention(model, inputs).table
    assert table.site.nunique() == 3
    for site, rows in table.groupby("site"):
        reads_itself = "decoder" in site and "self" in site.lower()
        total = 0
        for sentence, answer in zip(sentences, answers, strict=True):
            pattern = capture(model, {"input_ids": sentence[None], "decoder_input_ids": answer[None]}, site)[
                site
            ]
            total += (
                pattern[0].sum(1) @ nn.functional.one_hot(answer if reads_itself else sentence, 7).float()
            )
        expected = total / (own if "decoder" in site else mask).sum()
        same(
            torch.tensor(rows.attention.to_numpy()).float(),
            expected[rows["head"].tolist(), [*map(int, rows.role)]],
        )


def test_a_last_state_is_as_alone_though_the_logits_do_not_show_the_padding(models):
    assert_as_alone(models["plain lstm"][0], "lstm[1]", "right")
