import random
import re
from itertools import product

import pytest

from workbench.automata import from_regex, load
from workbench.errors import InputError

LONG = "source,symbol,target\nshut,coin,open\nshut,push,shut\nopen,coin,open\nopen,push,shut\n"
WIDE = "state,coin,push\nshut,open,shut\nopen,open,shut\n"
TURNSTILE = ("shut", "open"), ("coin", "push"), ((1, 0), (1, 0))


@pytest.fixture
def read(tmp_path):
    def read(text, suffix="csv", **options):
        path = tmp_path / f"machine.{suffix}"
        path.write_bytes(text.encode() if isinstance(text, str) else text)
        return load(path, **options)

    return read


def shape(automaton):
    return automaton.states, automaton.symbols, automaton.table


def language(automaton, longest=4):
    words = (w for n in range(longest + 1) for w in product(range(automaton.n_symbols), repeat=n))
    accepted = (w for w in words if (automaton.run(w)[-1] if w else automaton.start) in automaton.accepting)
    return {"".join(automaton.symbols[token] for token in word) for word in accepted}


def jflap(moves, kind="fa", states=("3", "7", "8")):
    marks = {states[0]: "<initial/>", states[-1]: "<final/>"}
    nodes = "".join(
        f'<state id="{q}" name="q{q}"><x>{q}0</x><y>5</y>{marks.get(q, "")}</state>' for q in states
    )
    edges = "".join(
        f"<transition><from>{a}</from><to>{b}</to><read>{s}</read></transition>" for a, s, b in moves
    )
    return f"<structure><type>{kind}</type><automaton>{nodes}{edges}</automaton></structure>"


SAVED = {
    "as it is": lambda text: text,
    "semicolons": lambda text: text.replace(",", ";"),
    "tabs": lambda text: text.replace(",", "\t"),
    "spaces": lambda text: text.replace(",", " , "),
    "byte-order mark": lambda text: "\ufeff" + text,
    "CRLF": lambda text: text.replace("\n", "\r\n"),
    "upper-case headers": lambda text: re.sub("source|symbol|target|state", lambda m: m[0].upper(), text),
    "quotes": lambda text: re.sub(r"\w+", r'"\g<0>"', text),
    "title": lambda text: "Turnstile\n\n" + text,
    "padded title": lambda text: "Turnstile,,\n,,\n" + text,
    "title with commas": lambda text: "Turnstile, second try, May\n" + text,
    "title and semicolons": lambda text: "Turnstile, second try\n" + text.replace(",", ";"),
    "empty rows": lambda text: text.replace("\n", "\n,,\n\n"),
    "empty columns": lambda text: "".join(f",{line},\n" for line in text.splitlines()),
    "reordered": lambda text: re.sub(r"(?m)^(\w+),(.*)$", r"\2,\1", text),
    "notes column": lambda text: text.replace("\n", ",checked\n").replace("checked", "Notes", 1),
    "footnote": lambda text: text + "\nExported on Monday\n",
}


@pytest.mark.parametrize("saved", SAVED)
@pytest.mark.parametrize("text", [LONG, WIDE], ids=["long", "wide"])
def test_a_table_as_people_save_it(read, text, saved):
    assert shape(read(SAVED[saved](text))) == TURNSTILE


def test_long_columns_go_by_name_and_cells_stay_text(read):
    automaton = read("Next State,Input,Current_State\nNA,01,null\nnull,01,NA\n")
    assert shape(automaton) == (("null", "NA"), ("01",), ((1,), (0,)))


def test_numbered_states_and_symbols_keep_their_numbers(read):
    automaton = read("from,input,to\n1,1,0\n1,0,1\n0,1,1\n0,0,0\n")
    assert (automaton.table, automaton.start) == (load("parity").table, 1)


def test_whole_numbers_from_a_data_frame_with_gaps(read):
    for text in ("state,a,b\n0,1.0,1\n1,,0\n", "from,input,to\n0,a,1.0\n0,b,1.0\n1,a,\n1,b,0.0\n"):
        assert read(text).table == ((1, 1), (2, 0), (2, 2))


def test_the_start_is_marked_given_or_announced(read):
    assert "no start state" in read(WIDE).notices[0]
    assert (read(WIDE, start="open").start, read(WIDE, start="open").notices) == (1, ())
    for text in (",a\n*p,q\n-> q,p\n", "state,a,Initial,Final\np,q,no,yes\nq,p,yes,\n"):
        assert (read(text).start, read(text).accepting, read(text).symbols) == (1, (0,), ("a",))
    with pytest.raises(InputError, match="unknown state 'opne'"):
        read(WIDE, start="opne")


def test_a_nondeterministic_table(read):
    automaton = read('state,a,b,ε\n->p,"{p,q}",p,\nq,-,r,\nr,,,s\n*s,,,\n')
    assert language(automaton, 3) == {"ab", "aab", "bab"}
    assert "determinised" in automaton.notices[0]


def test_jflap_partial_with_lists_and_gaps_in_its_ids(read):
    automaton = read(jflap([(3, "a, b", 7), (7, "[0-1]", 8)]), "jff")
    assert automaton.states == ("q3", "q7", "q8", "sink")
    assert language(automaton) == {"a0", "a1", "b0", "b1"}
    assert automaton.layout[1] == (70, -5)
    assert "partial" in automaton.notices[0]


def test_jflap_empty_moves_start_from_the_chosen_state(read):
    text = jflap([(3, "c", 3), (3, "", 7), (7, "a", 8), (7, "a", 7)])
    assert language(read(text, "JFF"), 2) == {"a", "aa", "ca"}
    assert language(read(text, "jff", start="q7"), 2) == {"a", "aa"}


def test_jflap_moore_outputs_after_a_blank_line(read):
    text = jflap([(3, "a", 7), (7, "a", 3)], "moore", ("3", "7")).replace("<y>", "<output>on</output><y>", 1)
    assert read('\n<?xml version="1.0"?>' + text, "jff").outputs == ("on", "")


def test_jflap_words(read):
    assert language(read(jflap([(3, "ab", 7), (7, "a,b", 8)]), "jff")) == {"aba", "abb"}
    assert read(jflap([(3, "coin", 7), (7, "push", 8)]), "jff").symbols == ("coin", "push")
    for first, second in (("x", "yy"), ("ab", "ba"), ("01", "cab")):
        automaton = read(jflap([(3, first, 7), (7, second, 8)]), "jff")
        assert automaton.symbols == tuple(sorted(set(first + second)))
        assert language(automaton, 5) == {first + second}


@pytest.mark.parametrize(
    "body",
    [
        '__start0 [label="" shape=none]; shut; __start0 -> open; EDGES',
        'node [shape=point]; in; node [shape=circle]; shut; in -> open [label="start"]; EDGES',
        '/* { */ subgraph cluster { shut } "" -> "open":w // a, b\n EDGES',
    ],
)
@pytest.mark.parametrize("label", ["{}", '"{} / ACK+RST(V,V,0)"', '"{}/x,y"', "<{}<br />beep>"])
def test_dot_dialects(read, body, label):
    moves = (line.split(",") for line in LONG.splitlines()[1:])
    edges = "\n".join(f"{a} -> {b} [label={label.format(s)}]" for a, s, b in moves)
    automaton = read(f"digraph {{ {body.replace('EDGES', edges)} }}", "dot")
    assert (shape(automaton), automaton.start) == (TURNSTILE, 1)


@pytest.mark.parametrize(
    "shapes",
    ["node [shape=doublecircle]; a c; node [shape=circle];", 'a, "c" [shape=doublecircle];'],
)
def test_dot_accepting_states_follow_the_order_of_defaults(read, shapes):
    automaton = read(f'digraph {{ {shapes} a -> b -> c [label="x,y"]; c -> a [label="x\\ny"] }}', "gv")
    assert [automaton.states[q] for q in automaton.accepting] == ["a", "c"]
    assert automaton.symbols == ("x", "y")
    assert automaton.sink is None


def test_dot_moore_outputs_and_commas_inside_symbols(read):
    nodes = 'n0 [label="{ A | quiet }"] n1 [label="<script>|loud"]'
    automaton = read(f'digraph {{ {nodes} n0, n1 -> n1 [label="SYN(V,V,0)"] }}', "dot")
    assert shape(automaton) == (("A", "<script>"), ("SYN(V,V,0)",), ((1,), (1,)))
    assert automaton.outputs == ("quiet", "loud")


def dot(*edges, nodes=""):
    return f"digraph {{ {nodes} " + " ".join(f'{a} -> {b} [label="{label}"]' for a, label, b in edges) + "}"


@pytest.mark.parametrize(
    "empty",
    ["ɛ", "ϵ", "𝜀", "∈", "Λ", "&epsilon;", "&#949;", "\\varepsilon", "$\\lambda$", "<eps>", "ε\u200b"],
)
def test_spellings_of_an_empty_move(read, empty):
    text = dot(("p", empty, "q"), ("q", "x", "q"), nodes="p; q [shape=doublecircle];")
    assert language(read(text, "dot"), 2) == {"", "x", "xx"}


@pytest.mark.parametrize("label", ["left | right", "left; right", "left|right", "left | right / beep"])
def test_dot_symbols_between_bars_and_semicolons(read, label):
    automaton = read(dot(("p", label, "p"), ("p", "a|b", "p"), ("p", "|", "p")), "dot")
    listed = ("left|right",) if label == "left|right" else ("left", "right")
    assert automaton.symbols == ("a", "b", *listed, "|")
    assert any("single symbols" in notice for notice in automaton.notices) == (label == "left|right")


@pytest.mark.parametrize("sign", ["/", "|", " | ", " ; ", ":", " -> "])
def test_dot_mealy_outputs_after_other_signs(read, sign):
    edges = [(q, f"{bit}{sign}{q ^ bit}", q ^ bit) for q in (0, 1) for bit in (0, 1)]
    assert shape(read(dot(*edges), "dot")) == (("0", "1"), ("0", "1"), ((0, 1), (1, 0)))


def test_dot_labels_that_only_resemble_outputs_or_a_stack(read):
    assert read(dot(("p", "a | b", "q"), ("q", "a | b", "p")), "dot").symbols == ("a", "b")
    assert read(dot(("p", "a,b/0", "q"), ("q", "a,b/1", "p")), "dot").symbols == ("a", "b")
    mixed = dot(("p", "go, run / beep; flash", "p"), ("p", "SYN/ACK", "p"), ("p", "x", "p"))
    assert read(mixed, "dot").symbols == ("SYN/ACK", "go", "run", "x")
    assert read(dot(("p", "f(a,b)/g(a,b)", "p")), "dot").symbols == ("f(a,b)",)
    assert read(dot(("p", "coin, push bar", "p")), "dot").symbols == ("coin", "push bar")
    assert read(dot(("p", "push(1), pop(1) / ok", "p")), "dot").symbols == ("pop(1)", "push(1)")


@pytest.mark.parametrize("label", ['"{} / {}"', '"{}/{}"', "<{}<br/>{}>"])
def test_dot_moore_outputs_after_a_slash(read, label):
    nodes = f"p [label={label.format('A', 'off')}] q [label={label.format('B', 'on')}]"
    automaton = read(dot(("p", "t", "q"), ("q", "t", "p"), nodes=nodes), "dot")
    assert (automaton.states, automaton.outputs) == (("A", "B"), ("off", "on"))


@pytest.mark.parametrize(
    "labels",
    [
        ["c", "a / push(A)", "b / pop(A)"],
        ["( / push(()", ") / pop())"],
        ["a, push X", "b, pop X"],
        ["a,Z/AZ", "b,A/A"],
        ["a, A | ε", "ε"],
        ["a, Z ; AZ"],
        ["a -> Z / [A]"],
        ["0→1,R", "1"],
        ["0 → R"],
        ["0/1,R", "1/1,L"],
        ["a ; b , R"],
    ],
    ids=lambda labels: labels[0],
)
def test_stack_and_tape_machines_are_refused(read, labels):
    table = "from,input,to\n" + "".join(f'p,"{label}",p\n' for label in labels)
    for text, suffix in ((dot(*(("p", label, "p") for label in labels)), "dot"), (table, "csv")):
        with pytest.raises(InputError, match="stack or tape"):
            read(text, suffix)


def test_a_long_tables_cell_lists_symbols_only_if_other_rows_have_them(read):
    assert read('from,input,to\np,a,q\np,b,p\nq,"a, b",p\n').table == ((1, 0), (0, 0))
    assert read('from,input,to\np,"0,1",p\np,"1,0",p\n').symbols == ("0,1", "1,0")


@pytest.mark.parametrize("other", ["ne\u0301 1", "n\u00e9\u00a01", "\u200en\u00e9 1\u200b"])
def test_names_that_look_the_same_are_the_same(read, other):
    name = "n\u00e9 1"
    files = {
        "csv": f"from,input,to\nq,{other},{other}\n{name},{name},q\n",
        "dot": dot(("q", other, f'"{other}"'), (f'"{name}"', name, "q")),
        "jff": jflap([(3, other, 7), (7, name, 3)], states=("3", "7"))
        .replace("q7", other)
        .replace("q3", "q"),
    }
    for suffix, text in files.items():
        automaton = read(text, suffix, start=other)
        assert (shape(automaton), automaton.start) == ((("q", name), (name,), ((1,), (0,))), 1)
    assert from_regex(other).symbols == from_regex(name).symbols


EXPLODING = "from,input,to\n0,a,0\n0,b,0\n0,a,1\n" + "".join(
    f"{q},{s},{q + 1}\n" for q in range(1, 30) for s in "ab"
)
BAD_FILES = [
    ("jff", jflap([], "pda"), "pushdown"),
    ("jff", jflap([], "turing"), "Turing machine"),
    ("jff", "<structure><type>fa</type>", "malformed XML"),
    ("jff", "<html/>", "not a JFLAP file"),
    ("jff", jflap([(3, "a", 4)]), "'4', and no state has that id"),
    ("jff", jflap([]), "no symbols"),
    ("jff", '<structure type="fsa"><structure type="state_set"/></structure>', "JFLAP 8"),
    ("csv", "from,input,pop,push,to\np,a,Z,AZ,p\n", "'pop' works a stack"),
    ("csv", "from,input,to,probability\np,a,p,0.5\np,a,q,0.5\n", "carry probabilities"),
    ("csv", "source,target\na,b\nb,a\n", "symbol column is missing"),
    ("csv", "source,symbol,note\na,x,hello\n", "target column is missing"),
    ("csv", "a,b,c\np,x,q\np,y,q\n", "line 3 repeats the state 'p'"),
    ("csv", "state,a\np,q\n", "'q', and that state has no row"),
    ("csv", LONG + "open,,shut\n", "line 6 has no symbol"),
    ("csv", "state,start,stop\n0,1,0\n1,1,0\n", "a symbol or a flag"),
    ("csv", LONG.replace("coin,open", "coin,Open", 1), "'open' and 'Open' look alike"),
    ("csv", "", "no table"),
    ("csv", LONG.encode("utf-16"), "not UTF-8"),
    ("csv", "x" * 2_000_001, "larger than the limit"),
    ("csv", EXPLODING, "more than 5,040 states"),
    ("dot", "digraph { a -> }", "malformed DOT"),
    ("dot", "graph { a -- b }", "undirected"),
    ("dot", "digraph { a -> b }", "no label"),
    ("dot", 'digraph { a -> a [label="go:0.5"]; a -> b [label="go:0.5"] }', "probabilities"),
    ("dot", 'digraph { a -> a [label="x, Z -> AZ"] }', "stack"),
    ("dot", "digraph " + "{" * 40 + "}" * 40, "nest more than 4"),
    ("pdf", "", "ends in .jff"),
]


@pytest.mark.parametrize(("suffix", "text", "cause"), BAD_FILES, ids=[cause for *_, cause in BAD_FILES])
def test_bad_files_get_one_line(read, capsys, suffix, text, cause):
    with pytest.raises(InputError, match=cause) as raised:
        read(text, suffix)
    assert "\n" not in str(raised.value)
    assert capsys.readouterr().out == ""


def random_pattern(rng, depth):
    if depth == 0:
        return rng.choice(["a", "b", "c", ".", "[ab]", "[^a]", "[^abc]", ""])
    a, b = random_pattern(rng, depth - 1), random_pattern(rng, rng.randrange(depth))
    repeat = rng.choice(["*", "+", "?", "{2}", "{0}", "{1,2}", "{,2}", "{2,}", "+?"])
    return rng.choice([a + b, f"({a}|{b})", f"(?:{a}){repeat}", f"({a}){repeat}{b}"])


def test_patterns_accept_what_python_matches():
    words = ["".join(word) for n in range(5) for word in product("abc", repeat=n)]
    for seed in range(150):
        pattern = random_pattern(random.Random(seed), 3)
        assert language(from_regex(pattern, "abc")) == {w for w in words if re.fullmatch(pattern, w)}, pattern


def test_a_pattern_gives_the_minimal_automaton_on_its_own_letters():
    assert load("regex:^(0|10*1)*$").table == load("parity").table
    assert from_regex(r"[a-c]{2}\.&").symbols == ("&", ".", "a", "b", "c")
    assert from_regex("(a|b)*a(a|b){3}").n_states == 16
    assert "'ε' was read as a letter" in from_regex("a|ε").notices[0]


@pytest.mark.parametrize(
    ("pattern", "cause"),
    [
        ("a(", "malformed"),
        (r"(a)\1", "not supported"),
        ("a(?=b)", "not supported"),
        (".*", "must name"),
        ("(a|b)*a(a|b){20}", "more than 5,040 states"),
        ("((a{999}){999}){999}", "limit of 50,000"),
        ("a(){999999999}", "limit of 50,000"),
        ("(" * 60 + "a" + ")" * 60, "nest"),
    ],
)
def test_bad_patterns(pattern, cause):
    with pytest.raises(InputError, match=cause):
        from_regex(pattern)
