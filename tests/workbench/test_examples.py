import itertools
import pickle

import numpy as np
import pandas as pd
import pytest
import torch
from torch import nn

import workbench as wb
from workbench import example_table, example_tokens
from workbench.examples import Examples

SUMS = [(f"{a} + {b}", str((a + b) % 12)) for a in range(12) for b in range(12)]
BITS = ["".join(bits) for n in range(1, 6) for bits in itertools.product("01", repeat=n)]
PARITIES = [(s, "".join(str(s[: i + 1].count("1") % 2) for i in range(len(s)))) for s in BITS]
DIGIT_SUMS = [(f"{a}+{b}", str(a + b)) for a in range(15) for b in range(15)]


def frame(rows):
    return pd.DataFrame(rows, columns=["input", "output", "split"][: len(rows[0])])


def from_text(folder, text, **settings):
    (folder / "data.csv").write_bytes(text if isinstance(text, bytes) else text.encode())
    return Examples(folder / "data.csv", **settings)


def spelled(task, batch):
    """Each row's tokens, and its scored positions with their classes, by name."""
    mask = torch.ones_like(batch.tokens, dtype=torch.bool) if batch.mask is None else batch.mask
    return [
        (
            [task.vocab[token] for token in tokens[real]],
            {place: task.classes[target] for place, target in enumerate(targets.tolist()) if target != -100},
        )
        for tokens, targets, real in zip(batch.tokens, batch.targets, mask, strict=True)
    ]


def inputs(task, batch):
    return [" ".join(tokens) for tokens, _ in spelled(task, batch)]


def test_no_input_is_on_both_sides_even_when_rows_repeat():
    task = Examples(frame(SUMS * 2), test_share=0.25)
    test, train = (set(inputs(task, t.sample(500, device="cpu"))) for t in (task, task.for_training()))
    assert (len(test), len(train)) == (36, 108)
    assert test | train == {text for text, _ in SUMS}
    assert sorted(inputs(task, task.sample(36, seed=5, device="cpu"))) == sorted(test)


def test_the_split_follows_its_seed_and_not_the_order_of_rows_or_tokens():
    def held_out(rows, **settings):
        task = Examples(frame(rows), **settings)
        return set(inputs(task, task.sequences("test")))

    assert held_out(SUMS) == held_out(SUMS[::-1], vocab=["+", *range(11, -1, -1)])
    assert held_out(SUMS) != held_out(SUMS, split_seed=1)


def test_a_split_column_decides():
    task = Examples(frame([("a b", "x", "Train"), ("b a", "y", "VAL"), ("a a", "y", "test")]))
    assert inputs(task, task.sequences("train")) == ["a b"]
    assert inputs(task, task.sequences("test")) == ["a a", "b a"]


def test_a_class_stands_at_each_rows_last_token():
    task = Examples(frame([(s, "odd" if s.count("1") % 2 else "even") for s in BITS]))
    assert (task.answer_kind, task.vocab, task.classes) == ("class", ("0", "1"), ("even", "odd"))
    for tokens, answers in spelled(task, task.sample(40, device="cpu")):
        assert answers == {len(tokens) - 1: task.classes[tokens.count("1") % 2]}


def test_a_classifier_with_one_output_is_scored():
    class Parity(nn.Module):
        def forward(self, tokens, mask):
            return nn.functional.one_hot((tokens * mask).sum(1) % 2, 2).float()

    rows = frame([(s, s.count("1") % 2) for s in BITS])
    assert wb.accuracy(Parity(), Examples(rows), n=50) == 1
    assert wb.accuracy(Parity(), Examples(rows, classes=[1, 0]), n=50) == 0


def test_labels_stand_at_every_token_and_a_causal_model_is_the_default_only_where_it_can_work():
    task = Examples(frame(PARITIES))
    for tokens, answers in spelled(task, task.sample(40, device="cpu")):
        assert "".join(answers.values()) == dict(PARITIES)["".join(tokens)]
    assert task.default_model()["causal"]
    assert not Examples(frame([(s, s[::-1]) for s in BITS])).default_model()["causal"]


def test_a_continuation_is_predicted_one_token_ahead():
    task = Examples(frame(DIGIT_SUMS))
    assert spelled(task, task.encode(["12+7", "1+2"], device="cpu")) == [
        (["1", "2", "+", "7", "<sep>", "1", "9"], {4: "1", 5: "9", 6: "<end>"}),
        (["1", "+", "2", "<sep>", "3"], {3: "3", 4: "<end>"}),
    ]
    marked = Examples(frame([(f"{text}=", f"{int(total):02}") for text, total in DIGIT_SUMS]))
    assert spelled(marked, marked.encode("1+2=", device="cpu")) == [(list("1+2=0"), {3: "0", 4: "3"})]


class Peeking(nn.Module):
    def __init__(self, task, shift):
        super().__init__()
        self.embed, self.shift = nn.Embedding.from_pretrained(torch.eye(len(task.vocab))), shift

    def forward(self, tokens, mask=None):
        return self.embed(tokens.roll(self.shift, 1))


def test_a_model_that_could_read_the_continuation_is_refused():
    task = Examples(frame(DIGIT_SUMS))
    with pytest.raises(wb.InputError, match="sees later tokens"):
        wb.accuracy(Peeking(task, -1), task, n=20)
    with pytest.raises(wb.InputError, match="sees later tokens"):
        wb.train(task, {"causal": False}, {"steps": 1}, progress=False)
    assert wb.accuracy(Peeking(task, 0), task, n=50) < 0.2


@pytest.mark.parametrize("rows", [SUMS, PARITIES, DIGIT_SUMS], ids=["class", "labels", "continuation"])
def test_label_gives_a_samples_own_targets_and_leaves_other_inputs_unscored(rows):
    task = Examples(frame(rows))
    batch = task.sample(30, device="cpu")
    again = task.label(batch.tokens, batch.mask)
    assert torch.equal(again.tokens, batch.tokens) and torch.equal(again.targets, batch.targets)
    assert (task.encode("1 1 1 1 1 1", device="cpu").targets == -100).all()


def test_label_follows_padding_on_the_left():
    batch = Examples(frame(PARITIES)).label(torch.tensor([[0, 1, 1]]), torch.tensor([[False, True, True]]))
    assert batch.targets.tolist() == [[-100, 1, 0]]


@pytest.mark.parametrize(
    ("text", "vocab", "classes"),
    [
        ("12 + 7,NA\n2 + 7,null", ("2", "7", "12", "+"), ("NA", "null")),
        ("0110,007\n01,7\n1,1.0", ("0", "1"), ("007", "7", "1.0")),
        ('"[10, 2]",1\n"[2]",0', ("2", "10"), ("0", "1")),
        ("[10  2],1\n[ 2 10],0", ("2", "10"), ("0", "1")),
        ("10.0,1.0\n2.0,0.0", ("0", "1", "2"), ("0", "1")),
        ("[ 1 ],y\n[ ],n", ("1", "[", "]"), ("n", "y")),
        ("\u00e9 a,x\ne\u0301\u00a0\u200bb,x", ("a", "b", "\u00e9"), ("x",)),
    ],
)
def test_cells_split_into_tokens(tmp_path, text, vocab, classes):
    task = from_text(tmp_path, f"input,output\n{text}")
    assert (task.answer_kind, task.vocab, task.classes) == ("class", vocab, classes)


def test_a_dataframe_may_hold_numbers_lists_and_empty_rows():
    table = pd.DataFrame({"Input": [[10, 2], None, np.array([2, 3])], "Output": [12, None, 5]})
    task = Examples(table)
    assert (task.vocab, task.classes) == (("2", "3", "10"), ("5", "12"))


def test_vocab_and_classes_set_the_numbering_and_the_splitting():
    task = Examples(frame(SUMS), vocab=["+", "unused", *range(12)], classes=range(11, -1, -1))
    batch = task.encode("11+3", device="cpu")
    assert (batch.tokens.tolist(), batch.targets.tolist()) == ([[13, 0, 5]], [[-100, -100, 9]])
    with pytest.raises(wb.InputError, match="unknown token '100'"):
        task.encode("100 + 3")
    assert Examples(frame(SUMS), vocab="0123456789+").tokenize("11 + 3") == [1, 1, 10, 3]


@pytest.mark.parametrize(
    "text",
    [
        "\ufeffinput;output\r\n1 | 2;a\r\n;\r\n2 | 1;b\r\n",
        "Sums, second try\n\n OUTPUT \tInputs\tnote\na\t1 | 2\nb\t2 | 1\tchecked\n",
        ',input,output\n0,"1 | 2", a\n,input,output\n1,2  |  1,b',
    ],
)
def test_a_file_as_people_save_it_gives_the_clean_files_task(tmp_path, text):
    assert from_text(tmp_path, text) == from_text(tmp_path, "input,output\n1 | 2,a\n2 | 1,b\n")


@pytest.mark.parametrize(
    ("text", "settings", "cause"),
    [
        ("", {}, "is empty"),
        ("a,b\n1,2", {}, "named input and output"),
        ("input,output", {}, "0 examples"),
        ("input,output,output\n1,2,3", {}, "two columns"),
        ("input,output\n1,2\n3,", {}, "line 3 has no output"),
        ("input,output\n1,2,3", {}, "line 2 has more cells"),
        ("input,output\n1.1E+11,1", {}, "rounded number"),
        ("input;output\n1,200;a\n7;b", {}, "one number or several"),
        ("input,output\n1,a\0", {}, "control character"),
        ("input,output\n1 2,a\n1  2,b", {}, "two outputs, 'a' and 'b'"),
        ("input,output\n1,yes\n2,Yes", {}, "look alike"),
        ("input,output\n1,1\n2,1.0", {}, "look alike"),
        ("input,output,split\n1,a,train\n1,a,test", {}, "both the train and the test"),
        ("input,output,split\n1,a,train", {}, "holds nothing out"),
        ("input,output,split\n1,a,0", {}, "write train or test"),
        ("input,output\n\xe9,a".encode("cp1252"), {}, "UTF-8"),
        ("input,output\n1 2,a", {"answer": "labels"}, "2 tokens and 1 labels"),
        ("input,output\n1 2,a", {"answer": "sequence"}, "continuation"),
        ("input,output\n1 2,a", {"vocab": ["1"]}, "unknown token '2'"),
        ("input,output\n1 2,a", {"vocab": "121"}, "twice"),
        ("input,output\n1 2,a", {"classes": ["b"]}, "unknown class 'a'"),
        ("input,output\n1 2,a", {"length": 8}, "their length is 2"),
        ("input,output\n1,11\n12,2", {"vocab": "12"}, "add <sep>"),
    ],
)
def test_bad_data_gets_one_line(tmp_path, text, settings, cause):
    with pytest.raises(wb.InputError, match=cause) as error:
        from_text(tmp_path, text, **settings)
    assert "\n" not in str(error.value)


@pytest.mark.parametrize(
    ("module", "limit"),
    [(example_table, "MAX_ROWS"), (example_tokens, "MAX_NAMES"), (example_tokens, "MAX_TOKENS")],
)
def test_data_past_a_limit_is_refused(monkeypatch, module, limit):
    monkeypatch.setattr(module, limit, 5)
    with pytest.raises(wb.InputError, match=r"(to|limit of) 5\b"):
        Examples(frame([(f"{n} {limit}", "a") for n in range(6)]))


def test_the_reading_is_printed_once(capsys):
    task = Examples(frame(SUMS))
    assert pickle.loads(pickle.dumps(task.vary(length=3).for_training())).vocab == task.vocab
    printed = capsys.readouterr()
    assert not printed.err and printed.out.count("\n") == 1
    assert '144 examples, 43 held out; 13 tokens, 12 classes; answer="class"' in printed.out


def test_other_rows_keep_the_numbering():
    task = Examples(frame(SUMS))
    longer = task.vary(data=frame([("1 + 2 + 11", "2")]), test_share=1)
    assert (longer.vocab, longer.classes, longer.length) == (task.vocab, task.classes, 5)
    with pytest.raises(wb.InputError, match="train split is empty"):
        longer.for_training().sample(1)


def test_a_run_learns_its_rows_and_reloads_without_the_file(tmp_path):
    task = from_text(tmp_path, frame([(s, s[0]) for s in BITS]).to_csv(index=False))
    model, recipe = {"n_layers": 1, "d_model": 16}, wb.Recipe(steps=60, warmup=5, lr=0.02)
    trained = wb.train(task, model, recipe, out=tmp_path / "run", progress=False)
    changed = from_text(tmp_path, frame([(s, s[-1]) for s in BITS]).to_csv(index=False))
    with pytest.raises(wb.InputError, match="another run"):
        wb.train(changed, model, recipe, out=tmp_path / "run", progress=False)
    (tmp_path / "data.csv").unlink()
    run = wb.load(tmp_path / "run")
    assert run.task == task
    assert wb.accuracy(run.model, run.task) == trained.record.accuracy > 0.9


def test_a_label_of_minus_100_is_not_scored():
    rows = [([a, b, 9], [-100, -100, max(a, b)]) for a in range(3) for b in range(3)]
    task = Examples(frame(rows), test_share=1)
    assert task.classes == ("0", "1", "2")
    assert task.encode("0 2 9").targets.tolist() == [[-100, -100, 2]]


@pytest.mark.parametrize(
    "form",
    ["tensor([{:2}, {}])", "array([{}, {}], dtype=int32)", "[np.int64({}), np.int64({})]"],
)
def test_the_name_of_a_number_type_is_no_token(tmp_path, form):
    rows = [f'"{form.format(a, b)}",tensor({max(a, b)})' for a in (1, 10) for b in (1, 10)]
    task = from_text(tmp_path, "\n".join(["text,label", *rows]))
    assert task.vocab == task.classes == ("1", "10")
