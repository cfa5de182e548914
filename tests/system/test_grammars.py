"""The grammars in both directions: whatever can be written is valid, and whatever is valid can be written."""

import datetime
import decimal
import enum
import ipaddress
import json
import os
import random
import re
import uuid
from typing import Annotated, Literal

import grammars
import jsonschema
import pydantic
import pytest
from grammars import calling, can_write, drive, dsml, tool
from harness import ROOT

SUITE = ROOT.parent / "shared/json-schema-tests"
SEED = int(os.environ.get("LATENT_TEST_SEED", "0"))


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return grammars.write_tokenizer(tmp_path_factory.mktemp("grammars"))


def is_valid(schema, value):
    return jsonschema.validators.validator_for(schema, jsonschema.Draft202012Validator)(schema).is_valid(value)


def values_of(result):
    return [json.loads(sample["text"]) for sample in result["samples"]]


def assert_exact(folder, cases, samples=6):
    """Of each (schema, values), just the valid values can be written, and samples are valid. Returns the refusals."""
    refusals = []
    for (schema, values), result in zip(cases, can_write(folder, cases, samples), strict=True):
        if "error" in result:
            refusals.append(result["error"])
            continue
        wrong = [v for v, accepted in zip(values, result["accepts"], strict=True) if accepted != is_valid(schema, v)]
        assert wrong + [value for value in values_of(result) if not is_valid(schema, value)] == [], json.dumps(schema)
    return refusals


@pytest.mark.skipif(not SUITE.exists(), reason="needs JSON Schema's test suite")
def test_the_published_suite(folder):
    groups = [group for file in sorted(SUITE.glob("*.json")) for group in json.loads(file.read_text(encoding="utf-8"))]
    results = can_write(folder, [(group["schema"], [test["data"] for test in group["tests"]]) for group in groups], 4)
    refused = []
    for group, result in zip(groups, results, strict=True):
        if "error" in result:
            refused.append(result["error"])
            continue
        assert result["accepts"] == [test["valid"] for test in group["tests"]], group["description"]
        # Python's patterns have no \p, and its multipleOf divides doubles.
        if not re.search(r"\\\\p|multipleOf\": [^}]*[.e]", json.dumps(group["schema"])):
            assert all(is_valid(group["schema"], value) for value in values_of(result)), group["description"]
    assert all(
        re.search(r"(\$ref|uniqueItems|multipleOf|unevaluated|within not).* not supported", why) for why in refused
    )
    assert len(refused) < 0.12 * len(groups)


def test_random_schemas(folder):
    rng = random.Random(SEED)
    cases = [(grammars.random_schema(rng), [grammars.random_value(rng) for _ in range(25)]) for _ in range(200)]
    refusals = assert_exact(folder, cases)
    assert all(why.endswith("is not supported") for why in refusals) and len(refusals) < len(cases) / 5


def test_bounds_on_numbers(folder):
    bounds = [-1e21, -120, -0.05, 0, 1e-9, 0.1, 1, 9.99, 10, 1050, 2**53 + 1, 2**63 - 1, 1.5e300]
    spelled = ["0", "0.0", "-1", "1.0", "1e0", "1e-9", "1.1e-9", "9e-10", "1e+21", "-1.01e21", "1.05E3", "1.4e300"]
    spelled += [grammars.spellings(bound + step)[0] for bound in bounds[1:-1] for step in (-1, 0, 1)]
    spelled += ["0.10", "0.099", "-0.051", "-0.0499", "9.990001", "1049.999", "1.6e300", "0.99999999999999999999999"]
    keywords = ["minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"]
    schemas = [{"type": "number", keyword: bound} for keyword in keywords for bound in bounds]
    for schema, result in zip(
        schemas, drive(folder, [{"json_schema": s, "texts": spelled} for s in schemas]), strict=True
    ):
        # The last is read back as 1, so it may be refused although it is valid.
        valid = [is_valid(schema, json.loads(text)) for text in spelled]
        assert result["accepts"][:-1] == valid[:-1] and result["accepts"][-1] <= valid[-1], schema


def test_lengths_count_characters_however_they_are_written(folder):
    # Long minimums are counted in blocks of 128 characters, and in a second row of them that is shifted by 64.
    sizes = [0, 1, 63, 64, 65, 127, 128, 129, 191, 192, 193, 255, 256, 257, 384, 385, 600, 601]
    texts = [('aaaaaaaa\n😀é"\\\x00' * 50)[:size] for size in sizes]
    ranges = [(1, None), (129, None), (256, None), (0, 128), (0, 129), (1, 256), (65, 384), (192, 192), (257, 600)]
    ranges += [(0, 10**6)]
    schemas = [{"minLength": low} | ({"maxLength": high} if high else {}) for low, high in ranges]
    schemas += [{"pattern": "^aaa", **schema} for schema in schemas[:-1]]
    assert assert_exact(folder, [(schema, texts) for schema in schemas], 0) == []


@pytest.mark.parametrize(("low", "high"), [(0, 300), (100, 290), (270, 10**6), (270, None)])
def test_a_token_may_cross_a_block_of_a_long_string_anywhere(tmp_path, low, high):
    # One token is longer than half a block, and one ends the string.
    long = bytes(range(ord("~"), ord("#"), -1)).decode().replace("\\", "")
    folder = grammars.write_tokenizer(tmp_path, [long, 'xAB"'])
    schema = {"minLength": low} | ({"maxLength": high} if high else {})
    texts = [" " * size + end for size in range(305) for end in (long, "xAB")]
    assert assert_exact(folder, [(schema, texts)], 0) == []


def sized(*sizes, start="", unit='aaaaaaaa\n😀é"\\\x00<'):
    return [(start + unit * size)[:size] for size in sizes]


def test_each_of_several_possible_strings_keeps_its_own_bound(folder):
    def holding(key, schema):
        return {"properties": {"s": schema}, "required": ["s", key]}

    bounds = {"a": {"maxLength": 60}, "b": {"maxLength": 61}, "c": {"maxLength": 90, "pattern": "^a"}, "d": {}}
    bounds |= {"e": {"minLength": 130}, "f": {"pattern": "^a[^z]*$"}, "g": {"maxLength": 40}}
    schema = {"anyOf": [holding(key, bound) for key, bound in bounds.items()]}
    values = [{"s": text, key: 1} for text in sized(40, 44, 45, 60, 61, 62, 90, 91, 130) for key in bounds]
    assert assert_exact(folder, [(schema, values)], 0) == []


def test_a_long_token_cannot_pass_a_bound(tmp_path):
    # One is within a string, and one opens it.
    long = bytes(range(ord("~"), ord("#"), -1)).decode().replace("\\", "")
    folder = grammars.write_tokenizer(tmp_path, [long[:40], '"' + long[30:]])
    values = [" " * size + long[:40] for size in (0, 10, 11, 49)] + [long[30:]]
    assert assert_exact(folder, [({"maxLength": bound}, values) for bound in (50, 70)], 0) == []


def test_a_bounded_pattern_can_always_be_finished(folder):
    schema = {"type": "string", "pattern": r"^a+(-a+)*\.example$", "maxLength": 70}
    values = ["a" * size + end for size in range(58, 65) for end in (".example", "-a.example")]
    assert assert_exact(folder, [(schema, values)]) == []


def test_counts_of_items_and_members(folder):
    lists = [[1] * size for size in range(26)]
    objects = [dict.fromkeys(keys, 1) for keys in ("", "a", "x", "ab", "bx", "abc", "abx", "abcx", "wxyz")]
    ranges = [(0, 0), (0, 7), (1, 1), (2, 3), (5, 21), (13, 13), (24, 10**9)]
    cases = [({"minItems": low, "maxItems": high}, lists) for low, high in ranges]
    members = {"properties": {key: {} for key in "abc"}, "required": ["b"]}
    cases += [({**members, "minProperties": low, "maxProperties": high}, objects) for low, high in ranges[:4]]
    cases += [({**members, "minProperties": 3, "additionalProperties": False}, objects)]
    assert assert_exact(folder, cases) == []


def test_patterns_agree_with_python(folder):
    patterns = [
        r"\bab\b",
        r"^(?=.*\d)(?=.*[a-z]).{3,}$",
        r"^(?:a\\){2}$",
        r"^[^\W\d]+$",
        r"a{2,3}b?$",
        r"^(a|ab)(c|bcd)$",
    ]
    patterns += [r"^(\w+ ?){1,3}$", r"[\u00e0-😀]", r"^(?P<x>a)+?\Z", r".\Ba", "a{,2}b", "(?i)[^B]B", "(?i:A)b|(?s:.)"]
    texts = [
        "",
        "ab",
        "x ab y",
        "xab",
        "a1b",
        "a\\a\\",
        "aab",
        "aaaa",
        "abcd",
        "a b c",
        "a b c d",
        "é",
        "😀",
        "😁",
        "b_",
        "AB",
        "Ab",
        "\n",
    ]
    for pattern, result in zip(patterns, drive(folder, [{"regex": p, "texts": texts} for p in patterns]), strict=True):
        assert result["accepts"] == [bool(re.fullmatch(pattern, text, re.ASCII)) for text in texts], pattern
    results = can_write(folder, [({"pattern": pattern}, texts) for pattern in patterns])
    for pattern, result in zip(patterns, results, strict=True):
        assert result["accepts"] == [bool(re.search(pattern, text, re.ASCII)) for text in texts], pattern


class Colour(enum.Enum):
    RED = "red"
    GRUN = "grün"


class Cat(pydantic.BaseModel):
    kind: Literal["cat"]
    lives: int = pydantic.Field(ge=0, le=9)


class Dog(pydantic.BaseModel):
    kind: Literal["dog"]
    friends: list["Dog"] = []


PYDANTIC_TYPES = [
    (datetime.datetime, "2024-02-29T23:59:01.5Z"),
    (datetime.date, "2000-02-29"),
    (datetime.time, "07:30:00+01:00"),
    (datetime.timedelta, "P1DT2H"),
    (uuid.UUID, "123e4567-e89b-12d3-a456-426614174000"),
    (pydantic.UUID4, "123e4567-e89b-42d3-a456-426614174000"),
    (decimal.Decimal, "-1.50"),
    (pydantic.condecimal(max_digits=5, decimal_places=2), "123.45"),
    (ipaddress.IPv4Address, "10.0.255.1"),
    (ipaddress.IPv6Address, "fe80::1:2"),
    (pydantic.HttpUrl, "https://example.com/a?b=c#d"),
    (pydantic.AnyUrl, "postgres://me@db:5432/x"),
    (pydantic.constr(min_length=2, max_length=255, pattern=r"^[a-z0-9_]+$"), "user_1"),
    (pydantic.confloat(gt=0, lt=1), 0.25),
    (pydantic.conint(multiple_of=5, ge=10), 15),
    (Colour | None, "grün"),
    (tuple[int, str], [1, "a"]),
    (dict[Colour, list[float]], {"red": [1.5]}),
    (Annotated[Cat | Dog, pydantic.Field(discriminator="kind")], {"kind": "dog", "friends": [{"kind": "dog"}]}),
]
# Pydantic checks more than the schemas of these say.
BEYOND_THEIR_SCHEMAS = ("timedelta", "Decimal", "Url")


def test_the_schemas_of_pydantic(folder):
    adapters = [pydantic.TypeAdapter(kind) for kind, _ in PYDANTIC_TYPES]
    cases = [(adapter.json_schema(), [value]) for adapter, (_, value) in zip(adapters, PYDANTIC_TYPES, strict=True)]
    for adapter, (kind, _), result in zip(adapters, PYDANTIC_TYPES, can_write(folder, cases, 8), strict=True):
        assert result.get("accepts") == [True] and result["samples"], (kind, result.get("error"))
        for sample in [] if any(name in str(kind) for name in BEYOND_THEIR_SCHEMAS) else result["samples"]:
            adapter.validate_json(sample["text"])


def test_schemas_in_the_shapes_of_zod_and_of_older_drafts(folder):
    draft_7, draft_4 = ({"$schema": f"http://json-schema.org/draft-0{n}/schema#"} for n in (7, 4))
    closed = {"type": "object", "additionalProperties": False}
    email = r"^(?!\.)(?!.*\.\.)[\w.]+@([a-z]+\.)+[a-z]{2,}$"
    cases = [
        ({"type": "integer", "minimum": 1 - 2**53, "maximum": 2**53 - 1}, [0, 2**53 - 1, 2**53, 1.5]),
        ({"type": "string", "format": "email", "pattern": email}, ["a.b@c.de", "a..b@c.de", ".a@c.de"]),
        ({"type": "string", "format": "time", "pattern": r"^[0-9]{2}:[0-9]{2}$"}, ["12:30", "1230"]),
        ({"type": "string", "allOf": [{"pattern": "^a.*"}, {"pattern": ".*b$"}]}, ["ab", "axb", "ba"]),
        ({"anyOf": [{"not": {}}, {"type": "string"}]}, ["a", None]),
        ({"oneOf": [{**closed, "properties": {k: {}}, "required": [k]} for k in "ab"]}, [{"a": 1}, {"a": 1, "b": 1}]),
        ({**draft_7, "items": [{"const": 1}], "additionalItems": {"type": "null"}}, [[1, None], [1, 1], [2]]),
        ({**draft_4, "minimum": 1, "exclusiveMinimum": True}, [1, 1.5]),
    ]
    assert assert_exact(folder, cases) == []


def test_a_recursive_union_without_const_tags(folder):
    def node(tag):
        members = {"op": {"enum": [tag]}, "of": {"$ref": "#"}}
        return {"type": "object", "properties": members, "required": ["op", "of"], "additionalProperties": False}

    values = [1, {"op": "a", "of": {"op": "b", "of": 1}}, {"op": "c", "of": 1}, {"op": "a", "of": {}}]
    assert assert_exact(folder, [({"oneOf": [node("a"), node("b"), {"const": 1}]}, values)]) == []


def test_formats(folder):
    cases = {
        "date": (["2024-02-29", "1999-12-31"], ["2023-02-29", "1900-02-29", "2024-04-31", "2024-1-1"]),
        "duration": (["P1W", "PT5M", "P1Y2DT3S"], ["P", "PT", "P1H"]),
        "ipv6": (["::", "::ffff:1.2.3.4", "1:2:3:4:5:6:7:8", "1::"], ["1:2:3:4:5:6:7", "1::2::3"]),
        "email": (["a+b@c.example"], ["a", "a@", "a b@c"]),
        "hostname": (["a-b.c", "a" * 63, "a." * 126 + "a"], ["-a", "a..b", "a" * 64, "a." * 126 + "ab"]),
        "uri": (["urn:a:b", "http://[::1]:80/%20"], ["/a", "http://a b", "a:%2"]),
        "uri-reference": (["../a?b", ""], ["1:a", "a b"]),
        "uri-template": (["/a/{b}{?c,d*}"], ["{a"]),
        "json-pointer": (["", "/a~1b/0"], ["a", "/~2"]),
        "relative-json-pointer": (["0#", "1/a"], ["01", "/a"]),
        "unknown": (["anything"], []),
    }
    results = can_write(folder, [({"format": name}, good + bad) for name, (good, bad) in cases.items()])
    for (name, (good, bad)), result in zip(cases.items(), results, strict=True):
        assert result.get("accepts") == [True] * len(good) + [False] * len(bad), (name, result.get("error"))


def test_a_format_holds_beside_any_length_or_pattern(folder):
    url = "https://example.com/".ljust(2083, "a")
    host = r"^(?=.{1,253}\.?$)[a-z]{1,63}(?:\.[a-z]{1,63})*\.?$"
    cases = [
        ({"format": "uri", "minLength": 1, "maxLength": 2083}, [url, url[:-3] + "%20"], ["a b", url + "a"]),
        ({"format": "uri", "maxLength": 2**31 - 2}, [url], ["a b"]),
        ({"format": "uri", "minLength": 100}, [url[:100]], [url[:99], " " * 100]),
        ({"format": "email", "minLength": 5, "maxLength": 254}, ["a" * 252 + "@b"], ["a@b", "a" * 253 + "@b", "a" * 9]),
        ({"format": "ipv6", "maxLength": 39}, ["::1"], ["1"]),
        ({"format": "date-time", "maxLength": 1000}, ["2024-02-29T23:59:01Z"], ["2024-02-29T23:59"]),
        # Zod's times without an offset, or without seconds.
        ({"format": "time", "pattern": r"^\d\d:\d\d$"}, ["12:30"], ["25:30"]),
        ({"format": "date-time", "pattern": r"T\d\d:\d\dZ$"}, ["2024-02-29T23:59Z"], ["2023-02-29T23:59Z"]),
        ({"format": "hostname", "pattern": host}, ["a." * 126 + "a"], ["a." * 126 + "ab", "a.b."]),
        ({"pattern": host}, ["a." * 127, "a"], ["a." * 126 + "ab", "a." * 126 + "ab.", ""]),
        ({"not": {"format": "hostname"}}, ["a b", "a." * 126 + "ab"], ["a.b"]),
    ]
    results = can_write(folder, [({"type": "string", **schema}, good + bad) for schema, good, bad in cases])
    for (schema, good, bad), result in zip(cases, results, strict=True):
        assert result.get("accepts") == [True] * len(good) + [False] * len(bad), (schema, result.get("error"))


def test_a_format_that_cannot_hold_is_refused_by_name(folder):
    others = [{"pattern": "^x"}, {"maxLength": 32}, {"minLength": 37}, {"enum": ["none"]}]
    requests = [{"json_schema": {"properties": {"id": {"format": "uuid", **other}}}} for other in others]
    assert all("format uuid beside" in result["error"] for result in drive(folder, requests))


# ---- Calls ----


@pytest.mark.parametrize("chat_format", ["v3", "v3.1", "v4", "chatml"])
def test_forced_calls_of_random_tools_come_back_valid(folder, chat_format):
    rng = random.Random(SEED)
    schemas = [
        {"properties": {key: grammars.random_schema(rng, 2) for key in "ab"}, "required": ["a"]} for _ in range(25)
    ]
    # The answer's own schema holds because there is no answer.
    forced = {"tool_choice": "required", "json_schema": {"const": 1}, "samples": 4}
    schemas += [
        {"properties": {"a": {"const": "</｜DSML｜parameter></tool_call><｜tool▁call▁end｜>"}}, "required": ["a"]}
    ]
    requests = [calling(tool("f", schema), **forced) for schema in schemas]
    seen = 0
    for schema, result in zip(schemas, drive(folder, requests, chat_format), strict=True):
        assert re.search("^$|not supported|no object satisfies", result.get("error", ""))
        for sample in result.get("samples", []):
            assert sample["calls"] and not sample["text"], sample
            assert all(name == "f" and is_valid(schema, json.loads(text)) for name, text in sample["calls"]), schema
            seen += 1
    assert seen > 30


def test_dsml_strings_are_raw_and_hold_no_markup(folder):
    code = 'if a < b:\n\tprint("</p>\\n", "x｜y")\r\n'
    texts = [dsml("f", ("s", "true", value)) for value in (code, "", "a<｜DSML｜b", "a</｜DSML｜invoke>")]
    texts += [dsml("f", ("s", "false", json.dumps("<｜DSML｜"))), dsml("f", ("s", "false", "1")), dsml("f")]
    limits = [{}, {"maxLength": 40}, {"maxLength": 500}, {"pattern": "^[^#]*$"}]
    schemas = [{"properties": {"s": {"type": "string", "minLength": 1, **more}}, "required": ["s"]} for more in limits]
    for result in drive(folder, [calling(tool("f", s), tool_choice="required", texts=texts) for s in schemas], "v4"):
        assert result["accepts"] == [True, False, False, False, True, False, False]


def test_bounds_on_dsml_strings_hold_after_any_text(folder):
    schema = {"properties": {"k": {}, "s": {"type": "string", "maxLength": 50}}, "required": ["s"]}
    values = [text + end for text in sized(*range(30, 36), 48, 49, 50, 51, unit='a">é\\') for end in ("", "</")]
    calls = [dsml("f", ("k", "true", "x" * 40), ("s", "true", value)) for value in values]
    calls += [dsml("f", ("s", "false", json.dumps(value))) for value in values]
    # A milestone that falls in the text, or in the tag that ends it, is none.
    texts = ["\\" * (20 + i % 16) + call for i, call in enumerate(calls)]
    texts += ["x" * size + dsml("f") for size in range(36)]
    (result,) = drive(folder, [calling(tool("f", schema), texts=texts)], "v4")
    assert result["accepts"] == [len(value) <= 50 for value in values] * 2 + [False] * 36


def test_under_auto_the_text_is_free_and_strict_tools_are_enforced(folder):
    schema = {"properties": {"n": {"const": 1}}, "required": ["n"], "additionalProperties": False}
    tools = tool("strict", schema), tool("loose", schema, strict=False)
    one, two = ("n", "false", 1), ("n", "false", 2)
    texts = ["", "No <call> here.", "So:\n\n" + dsml("strict", one) + "Done.", dsml("loose", two, ("m", "true", "x"))]
    texts += [dsml("strict", two), "<" + dsml("strict"), dsml("other"), dsml("strict", one)[:-40]]
    only_loose = {"type": "allowed_tools", "allowed_tools": {"mode": "auto", "tools": [tools[1]]}}
    both, narrowed = drive(
        folder, [calling(*tools, texts=texts), calling(*tools, texts=texts, tool_choice=only_loose)], "v4"
    )
    assert both["accepts"] == [True] * 4 + [False] * 4
    assert narrowed["accepts"] == [True, True, False, True] + [False] * 4


def test_a_tool_that_is_not_strict_may_have_any_schema(folder):
    def holding(schema):
        return {"properties": {"n": {"type": "integer"}, "x": schema}, "required": ["n"]}

    partly = [{"uniqueItems": True}, {"pattern": r"(a)\1"}, {"$ref": "other.json"}, {"not": {"items": {"const": 1}}}]
    not_at_all = [{"type": "dict"}, {"$ref": "#/missing"}, {"pattern": "^(a|b)*a(a|b){30}$"}]
    texts = [dsml("f", ("n", "false", 1)), dsml("f", ("n", "true", "one")), dsml("g", ("n", "true", "one"))]
    after = tool("g", holding({}), strict=False)
    requests = [
        calling(tool("f", holding(schema), strict), after, tool_choice="required", texts=texts)
        for strict in (False, True)
        for schema in partly + not_at_all
    ]
    results = drive(folder, requests, "v4")
    assert [result.get("accepts") for result in results[:6]] == [[True, False, False]] * 4 + [[True, True, False]] * 2
    assert results[6]["accepts"][:2] == [True, True]
    assert all(result["error"].startswith("tool f: ") for result in results[7:])


def test_names_that_a_format_cannot_write_are_refused(folder):
    requests = [calling(tool("f", {"required": [key]}, strict=False), tool_choice="required") for key in ('a"', "a\n")]
    requests += [calling(tool('f">', {}), tool_choice="required")]
    for result in drive(folder, requests, "v4"):
        assert re.search("cannot write|name", result["error"])
