"""Lark grammars, as `x-lark` in a schema: just the texts that a grammar derives can be written."""

import itertools
import json
import os
import random

import grammars
import pytest
from grammars import calling, can_write, drive, dsml, tool

SEED = int(os.environ.get("LATENT_TEST_SEED", "0"))

# In the manner of coding agents' grammars for patches.
PATCH = """
start: "*** Begin" LF file+ "*** End" LF?
file: "*** Add: " path LF added+ | "*** Change: " path LF edit?
path: /(.+)/
added: "+" /(.*)/ LF -> line
edit: (("@@" | "@@ " /(.+)/) LF | ("+" | "-" | " ") /(.*)/ LF)+

%import common.LF
"""
SUMS = """
?start: sum  // left-recursive
?sum: product
    | sum "+" product -> add
product.2: atom ("*" atom)*
!atom: NUMBER | TEXT | "(" sum ")" | "max"i "[" [sum ("," sum) ~ 1..2] "]"
%import common (NUMBER, WS_INLINE)
%import common.ESCAPED_STRING -> TEXT
%ignore WS_INLINE
"""
CASES = [
    (
        PATCH,
        ["*** Begin\n*** Add: a\n+x｜y < \\\r\n+\n*** End", '*** Begin\n*** Change: é\n@@ f\n-"a"\n b\n*** End\n'],
        ["*** Begin\n*** End", "*** Begin\n*** Add: a\nx\n*** End", "*** Begin\n*** Add: a\n+x\n", ""],
    ),
    (
        SUMS,
        ["1", " 1.5e3 + (2*(3 +4)) ", 'MAX[1, "a\\"｜", (2)]', "max[]"],
        ["", "1 2", "(1", "1)", "1+", "max[1]", "max[1,2,3,4]", "1\n", '"a'],
    ),
    ('start: _A{2,} # two\n_A: ("a".."c" | "\\x41\\t" | /\\/\\d/)', ["aA\t", "/1/2c"], ["a", "ad", "/a"]),
    ("start: /a.b/s | /[^c]é/i", ["a\nb", "xÉ"], ["Cé", "ab"]),
    ('start: "<" start ">" | /[\\s\\S]+/', ["<<a\n>>", ">"], [""]),
]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return grammars.write_tokenizer(tmp_path_factory.mktemp("lark"), [*grammars.WORDS, "))", "(2", "\n+", "ba"])


def following(grammar):
    return {"type": "string", "x-lark": grammar}


def test_grammars_in_json_and_in_dsml(folder):
    quoted = can_write(folder, [(following(grammar), good + bad) for grammar, good, bad in CASES])
    requests = [
        calling(
            tool("f", {"properties": {"input": following(grammar)}}),
            texts=[dsml("f", ("input", "true", text)) for text in [*good, *bad, good[0].replace("a", "<｜") + "<｜"]],
        )
        for grammar, good, bad in CASES
    ]
    for (grammar, good, bad), in_json, raw in zip(CASES, quoted, drive(folder, requests, "v4"), strict=True):
        wanted = [True] * len(good) + [False] * len(bad)
        assert (in_json.get("accepts"), raw.get("accepts")) == (wanted, [*wanted, False]), (grammar, in_json, raw)


LONGEST = 4


def joined(firsts, seconds):
    return {a + b for a in firsts for b in seconds if len(a + b) <= LONGEST}


def short_texts(rules):
    """The start rule's texts of up to LONGEST characters, as the least fixed point of the rules."""
    texts = {name: set() for name in rules} | {'"a"': {"a"}, '"b"': {"b"}, '"ab"': {"ab"}}
    while True:
        before = sum(map(len, texts.values()))
        for name, alternatives in rules.items():
            for alternative in alternatives:
                found = {""}
                for symbol, mark in alternative:
                    once = joined(found, texts[symbol])
                    for _ in range(LONGEST if mark in ("*", "+") else 0):
                        once |= joined(once, texts[symbol])
                    found = once | (found if mark in ("*", "?") else set())
                texts[name] |= found
        if sum(map(len, texts.values())) == before:
            return texts["start"]


def test_random_grammars(folder):
    rng = random.Random(SEED)
    names, marks = ["start", "x", "y"], ["", "", "", "", "?", "*", "+"]

    def alternative():
        return [(rng.choice([*names, '"a"', '"b"', '"ab"']), rng.choice(marks)) for _ in range(rng.randrange(4))]

    def written(alternatives):
        return " | ".join(" ".join(map("".join, each)) for each in alternatives)

    drawn = [{name: [alternative() for _ in range(rng.randint(1, 3))] for name in names} for _ in range(60)]
    sources = ["\n".join(f"{name}: {written(each)}" for name, each in rules.items()) for rules in drawn]
    texts = ["".join(letters) for size in range(LONGEST + 1) for letters in itertools.product("ab", repeat=size)]
    results = can_write(folder, [(following(source), texts) for source in sources])
    for rules, source, result in zip(drawn, sources, results, strict=True):
        assert set(itertools.compress(texts, result["accepts"])) == short_texts(rules), source


def test_what_cannot_be_enforced_is_refused_by_name(folder):
    chain = "".join(f"r{i}: r{i + 1}\n" for i in range(2000))
    causes = {
        'rule: "a"': "start is not defined",
        'start: "a"\n\nb: c': "line 3 of the Lark grammar: c is not defined",
        'start: "a"\nstart: "b"': "start is defined twice",
        'start: "a': "a string is not closed",
        'start: ("a"': ") is missing",
        'start: "a" )': "should have ended before )",
        "start: /(/": "line 1 of the Lark grammar: a pattern has a group that is not closed",
        "start: A\nA: start": "a terminal cannot hold the rule start",
        'start: "z".."a"': "a range needs",
        "start: /a.*?b/": "a lazy quantifier in a pattern is not supported",
        "start: /(?<!a)b/": "a lookbehind in a pattern is not supported",
        "start: /a/x": "the flag x is not supported",
        'start: /a$/ | "(" start ")"': "an anchor or a lookahead in a recursive",
        'start: list{"a"}': "a template is not supported",
        'start[lazy]: "a"': "an attribute of a rule is not supported",
        "start: <|end|>": "a special token is not supported",
        "start: %json {}": "%json within a rule is not supported",
        "%import python.NAME": "%import from a module other than common is not supported",
        "%import common.NOUN": "common has no terminal NOUN",
        f'start: r0\n{chain}r2000: "a"': "nested too deep",
    }
    schemas = [following(grammar) for grammar in causes]
    schemas += [following(SUMS) | {"maxLength": 9}, {"not": following(SUMS)}, {"propertyNames": following(SUMS)}]
    results = drive(folder, [{"json_schema": schema} for schema in schemas])
    for cause, result in zip([*causes.values(), *["x-lark"] * 3], results, strict=True):
        assert cause in result.get("error", json.dumps(result))
