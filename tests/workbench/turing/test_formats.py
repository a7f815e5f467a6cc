import json
import textwrap

import pytest

from workbench import turing
from workbench.errors import InputError
from workbench.turing.command import main

YAML = """\
# Flips bits, then steps back.
input: 0011
blank: ' '
start state: flip
synonyms:
  finish: {L: end}
table:
  flip:
    0: {write: 1, R}
    1: {write: 0, R: flip}
    [x, ',']: R
    'y,z': {S: end}
    ' ': finish
  end:
"""
YAML_RULES = {
    ("flip", "0"): ("1", "R", "flip"),
    ("flip", "1"): ("0", "R", "flip"),
    ("flip", "x"): ("x", "R", "flip"),
    ("flip", ","): (",", "R", "flip"),
    ("flip", "y"): ("y", "S", "end"),
    ("flip", "z"): ("z", "S", "end"),
    ("flip", " "): (" ", "L", "end"),
}
JFLAP = """<?xml version="1.0" encoding="UTF-8"?><structure>&#13;
<type>turing</type><automaton>
<state id="3" name="go"><x>1.0</x><initial/></state><state id="7" name="yes"><final/></state>
<transition><from>3</from><to>3</to><read>a</read><write/><move>R</move></transition>
<transition><from>3</from><to>7</to><read/><write>b</write><move>S</move></transition>
<transition><from>7</from><to>7</to><read>b</read><write>b</write><move>S</move></transition>
</automaton></structure>"""


@pytest.fixture
def saved(tmp_path):
    def save(name, content):
        (tmp_path / name).write_bytes(content if isinstance(content, bytes) else content.encode())
        return str(tmp_path / name)

    return save


@pytest.mark.parametrize(
    "text",
    [
        "1RB1LB_1LA1RZ",
        "\ufeff1rb1lb_1la1rz\r\n\r\n",
        "Two states, 6 steps\n\n# a comment\n  1RB 1LB _ 1LA 1RZ  # another\n",
        "1RB 1LB  1LA 1RZ",
        "1RB1LB\t1LA1RZ\t6\t4",
        "1RB 1LB 1LA 1RZ (halts)",
        "1RB1LB_1LA1RZ Halt 6 4",
        "1RB1LB_1LA1RZ,halt,6",
        "1RB\u00a01LB_\u200b1LA1RZ",
    ],
)
def test_bbchallenge_text_as_people_type_it(saved, text):
    assert turing.load(saved("m.txt", text)).rules == {
        ("A", "0"): ("1", "R", "B"),
        ("A", "1"): ("1", "L", "B"),
        ("B", "0"): ("1", "L", "A"),
        ("B", "1"): ("1", "R", "Z"),
    }


def test_typed_text_may_have_spaces_and_a_result():
    outcome = turing.run(turing.load("1RB 2LB 1RZ 2LA 2RB 1LB Halt 38 9"))
    assert (outcome.steps, outcome.marks) == (38, 9)


def test_yaml_and_jflap_have_one_spelling_for_what_looks_the_same(saved):
    text = YAML.replace("[x", "[e\u0301").replace("R: flip", "R: fl\u200bip").replace("Flips ", "Flips\u00a0")
    assert turing.load(saved("m.yaml", text)).rules["flip", "\u00e9"] == ("\u00e9", "R", "flip")
    assert ("go", "\u00e9") in turing.load(saved("m.jff", JFLAP.replace(">a<", ">e\u0301<"))).rules


def test_an_undefined_entry_is_a_step_that_writes_nothing():
    outcome = turing.run(turing.load("1RB1LB_1LA---"))
    assert (outcome.state, outcome.steps, outcome.marks) == ("halt", 6, 4)
    assert turing.run(turing.load("------")).marks == 0


def test_h_halts_only_while_it_has_no_row():
    assert len(list(turing.load("1RH1RH").configurations())) == 2
    assert len(list(turing.load("_".join(["1RH1RH"] * 7 + ["1RZ1RZ"])).configurations())) == 3


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("m.yaml", YAML),
        ("m.txt", YAML.replace("\n", "\r\n")),
        ("m.YML", YAML.replace("start state", "Start_State").replace("R}", "r}")),
        ("m.yaml", "name: m\nsource code: |\n" + textwrap.indent(YAML, "  ") + "positions: {flip: {x: 1}}"),
    ],
)
def test_yaml_with_list_keys_synonyms_and_leading_zeros(saved, name, text):
    machine = turing.load(saved(name, text))
    assert machine == turing.TuringMachine(YAML_RULES, "flip", " ", "m", "0011")


@pytest.mark.parametrize(
    "text",
    [
        JFLAP,
        "\n" + JFLAP,
        JFLAP.replace("<automaton>", "").replace("</automaton>", ""),
        JFLAP.replace("<state", "<block").replace("</state>", "<tag>Machine0</tag></block>"),
        JFLAP.replace("UTF-8", "UTF-16").encode("utf-16"),
    ],
)
def test_jflap_reads_empty_as_blank_and_stops_in_a_final_state(saved, text):
    machine = turing.load(saved("m.jff", text))
    assert machine.rules == {("go", "a"): ("□", "R", "go"), ("go", "□"): ("b", "S", "yes")}
    assert (machine.start, machine.accepting) == ("go", {"yes"})


def test_jflap_states_with_one_name_stay_apart_and_acceptance_is_reported(saved):
    machine = turing.load(saved("m.jff", JFLAP.replace('"yes"', '"go"')))
    assert len(machine.states) == 2
    assert (turing.run(machine, "aa").accepted, turing.run(machine, "ab").accepted) == (True, False)


@pytest.mark.parametrize(
    ("name", "content", "cause"),
    [
        ("m.txt", "", "found no machine"),
        ("m.txt", b"\xff\xfe1", "not UTF-8"),
        ("m.txt", "1RB1LB_1LA", "state B has 1 entries"),
        ("m.txt", "1RB1L_1LA1RZ", "state A is '1RB1L'"),
        ("m.txt", "1XB1LB_1LA1RZ", "state A on 0 has '1XB'"),
        ("m.txt", "1RB1LB_2LA1RZ", "writes 2"),
        ("m.txt", "1RB1LB 1LA1RZ", "put _ between"),
        ("m.txt", "1RB 1LB --- 1LA 1RZ ---", "put _ between"),
        ("m.txt", "1RB 1LB  1L 1R", "state B is '1L1R'"),
        ("m.txt", "1RB1LB _ halt", "state B is 'HALT'"),
        ("m.yaml", YAML.replace("input: ", "input:\u00a0"), "line 2 has U.00A0 .no-break space"),
        ("m.yaml", YAML.replace("  end", "\u2003end"), "line 14 has U.2003 .em space"),
        ("m.yaml", YAML.replace("0011", "‘0011’"), "line 2 has U.2018 .left single quotation mark"),
        ("m.jff", '<structure type="turing"/>', "JFLAP 8"),
        ("m.txt", "1RB1LB\n1LA1RZ", "one machine on one line"),
        ("m.txt", "_".join(["1RA1RA"] * 27), "27 states"),
        ("m.txt", "1RA" * 11, "11 symbols"),
        ("m.txt", " " * 1_000_001, "limit of 1,000,000 bytes"),
        ("m.yaml", "table: [", "line 1: not valid YAML"),
        ("m.yaml", "\0", "not valid YAML"),
        ("m.yaml", "[" * 5000, "nested more than 16"),
        ("m.yaml", "- a", "must be a mapping"),
        ("m.yaml", YAML.replace("blank: ' '", ""), "no 'blank'"),
        ("m.yaml", YAML.replace("input", "imput"), "did you mean 'input'"),
        ("m.yaml", YAML.replace("state: flip", "state: flop"), "unknown start state 'flop'"),
        ("m.yaml", YAML.replace("R: flip", "R: flop"), "line 10: unknown state 'flop'"),
        ("m.yaml", YAML.replace(": finish", ": finnish"), "did you mean 'finish'"),
        ("m.yaml", YAML.replace("1, R}", "1}"), "one of L, R and S"),
        ("m.yaml", YAML.replace("write: 1", "write: 10"), "one character"),
        ("m.yaml", YAML.replace("[x,", "[0,"), "two rules for '0'"),
        ("m.yaml", YAML + "  end:\n", "'end' twice"),
        ("m.yaml", YAML + "".join(f"  q{n}:\n" for n in range(255)), "257 states; the limit is 256"),
        ("m.yaml", YAML.replace("0011", "ABCDEFGHIJKLMNOPQRSTUVWXYZ"), "33 symbols; the limit is 32"),
        ("m.jff", JFLAP[:-3], "malformed XML"),
        ("m.jff", JFLAP.replace("turing", "fa"), "try the `automaton` command"),
        ("m.jff", JFLAP.replace("</type>", "</type><tapes>2</tapes>"), "'2' tapes"),
        ("m.jff", JFLAP.replace("<initial/>", ""), "one initial state"),
        ("m.jff", JFLAP.replace('id="7"', 'id="3"'), "two states have the id '3'"),
        ("m.jff", JFLAP.replace("<to>7", "<to>8"), "<to> is '8', and no state has that id"),
        ("m.jff", JFLAP.replace("<read/>", "<read>a</read>"), "nondeterministic"),
        ("m.jff", JFLAP.replace("<read/>", "<read>!a</read>"), "shorthands"),
        ("m.jff", JFLAP.replace("<move>R", "<move>U"), "move 'U'"),
        ("m.jff", JFLAP.replace("</automaton>", "<M><transition/></M></automaton>"), "building blocks"),
    ],
    ids=lambda value: value[:30] if isinstance(value, str) else None,
)
def test_a_malformed_file_gets_one_line_with_its_name_and_the_cause(saved, name, content, cause):
    with pytest.raises(InputError, match=cause) as error:
        turing.load(saved(name, content))
    assert name in str(error.value)
    assert "\n" not in str(error.value)


def test_what_is_not_there_is_named(tmp_path):
    for source, cause in (
        ("palindrom", "did you mean"),
        ("no.yaml", "cannot read"),
        (tmp_path, "cannot read"),
        (None, "takes a name"),
    ):
        with pytest.raises(InputError, match=cause):
            turing.load(source)


def test_a_path_may_start_at_home(saved, tmp_path, monkeypatch):
    saved("m.yaml", YAML)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert turing.load("~/m.yaml").rules == YAML_RULES


def test_the_command_prints_json_alone_and_progress_beside_it(saved, capsys):
    main([saved("m.yaml", YAML), "--input", "0100000000", "--json"])
    out, err = capsys.readouterr()
    expected = {"halted": True, "state": "end", "steps": 11, "tape": "1011111111", "marks": 10, "window": 12}
    assert expected.items() <= json.loads(out).items()
    assert "window 12" in err


def test_the_command_says_which_limit_stopped_it(capsys):
    main(["1RA1RA", "--space", "5"])
    assert "ran out of space" in capsys.readouterr().out
    main(["1RA1RA", "--max-steps", "40", "--json"])
    expected = {"halted": False, "status": "out of steps", "steps": 40, "tape": None, "window": 64}
    assert expected.items() <= json.loads(capsys.readouterr().out).items()
