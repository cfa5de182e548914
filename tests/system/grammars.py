"""Runs tests/drivers/grammar.c, spells values as the grammars do, and makes seeded random schemas and values."""

import decimal
import itertools
import json
import subprocess

import text_folders
from harness import BUILD, PATIENCE_SECONDS, json_lines
from parrot import byte_level

# Tokens that run across the ends of strings, numbers, members and escapes.
WORDS = ['":', '",', '"}', '"]', '{"', '["', "},", "]}", "}}", '\\"', "\\n", 'a"', "ab", "12", "00", "1,", "0}", ".5"]
WORDS += [', "', ': "', "  ", "é", "</", '">', "aaaa", "aaaaaaaa", "｜", 'a"}']


def write_tokenizer(folder, words=WORDS):
    merges = {}
    for word in (byte_level(word.encode()) for word in words):
        merges |= {(word[:size], word[size]): None for size in range(1, len(word))}
    whole_texts = {**text_folders.BYTE_LEVEL, "use_regex": False}
    return text_folders.write(folder, text_folders.tokenizer(list(merges), pre_tokenizer=whole_texts))


def drive(folder, requests, chat_format="v3.1"):
    """One result for each request. A `json_schema` is given as a value."""
    requests = [{**r, "json_schema": json.dumps(r["json_schema"])} if "json_schema" in r else r for r in requests]
    line = [BUILD / "tests/drivers/grammar", folder, chat_format]
    done = subprocess.run(
        line, input=json_lines(requests), capture_output=True, encoding="utf-8", timeout=PATIENCE_SECONDS, check=False
    )
    results = [json.loads(each) for each in done.stdout.split("\n") if each]
    assert done.returncode == 0, (done.stderr, requests[len(results) : len(results) + 1])
    return results


def spellings(value):
    """The value as JSON, with its members in every order and its numbers as plain decimals."""
    if isinstance(value, dict):
        members = [[f"{json.dumps(key)}: {text}" for text in spellings(part)] for key, part in value.items()]
        orders = itertools.islice(itertools.permutations(members), 120)
        return ["{" + ", ".join(texts) + "}" for order in orders for texts in itertools.product(*order)][:600]
    if isinstance(value, list):
        return ["[" + ", ".join(texts) + "]" for texts in itertools.product(*map(spellings, value))][:600]
    if isinstance(value, float):
        return [str(int(value)) if value.is_integer() else format(decimal.Decimal(repr(value)), "f")]
    return [json.dumps(value)]


def can_write(folder, cases, samples=0):
    """For each (schema, values): the driver's result, whose `accepts` says for each value whether some spelling can be
    written."""
    spelled = [[spellings(value) for value in values] for _, values in cases]
    requests = [
        {"json_schema": schema, "texts": [*itertools.chain(*texts)], "samples": samples}
        for (schema, _), texts in zip(cases, spelled, strict=True)
    ]
    results = drive(folder, requests)
    for result, texts in zip(results, spelled, strict=True):
        if "no value satisfies" in result.get("error", ""):
            del result["error"]
            result |= {"accepts": [False] * len(texts), "samples": []}
        elif "error" not in result:
            accepted = iter(result["accepts"])
            result["accepts"] = [any(list(itertools.islice(accepted, len(each)))) for each in texts]
    return results


def tool(name, parameters, strict=True):
    return {"type": "function", "function": {"name": name, "parameters": parameters, "strict": strict}}


def calling(*tools, **more):
    return {"messages": [{"role": "user", "content": "Hi"}], "tools": tools, **more}


def dsml(name, *parameters):
    lines = [f'<｜DSML｜parameter name="{k}" string="{s}">{v}</｜DSML｜parameter>\n' for k, s, v in parameters]
    call = f'<｜DSML｜invoke name="{name}">\n{"".join(lines)}</｜DSML｜invoke>'
    return f"<｜DSML｜tool_calls>\n{call}\n</｜DSML｜tool_calls>"


KEYS = ["a", "b", "ab", "é", 'q"']
STRINGS = ["", "a", "b", "ab", "ba", "aab", "a\nb", 'a"', "\\", "é", "😀", "12", "a" * 33, "a\t" * 35]
NUMBERS = [-10, -2.5, -1, 0, 0.25, 0.5, 1, 2, 3, 4.5, 10, 12, 100, 1e-9, 2**53 + 2]
PATTERNS = ["a", "^a", "b$", "^[ab]*$", "^(ab)+$", r"^[^a]", r"\\", '"', "^(?!a)", r"^[0-9]+$", "a|^$", r"\n", "^.{2}$"]
TYPES = ["null", "boolean", "integer", "number", "string", "array", "object"]


def random_value(rng, depth=2):
    kind = rng.choice(TYPES if depth else TYPES[:5])
    if kind == "array":
        return [random_value(rng, depth - 1) for _ in range(rng.randrange(4))]
    if kind == "object":
        return {key: random_value(rng, depth - 1) for key in rng.sample(KEYS, rng.randrange(3))}
    return rng.choice({"null": [None], "boolean": [False, True], "string": STRINGS}.get(kind, NUMBERS))


def random_schema(rng, depth=3):
    def part():
        return random_schema(rng, depth - 1)

    def parts():
        return [part() for _ in range(rng.randint(1, 3))]

    def numbers(*names):
        return {name: lambda: rng.choice(NUMBERS[:-1]) for name in names}

    def counts(what, *choices):
        return {bound + what: lambda: rng.choice(choices) for bound in ("min", "max")}

    keywords = {
        "type": lambda: rng.choice([rng.choice(TYPES), rng.sample(TYPES, 2)]),
        "const": lambda: random_value(rng, 1),
        "enum": lambda: [random_value(rng, 1) for _ in range(4)],
        "multipleOf": lambda: rng.choice([0.25, 0.5, 2, 3, 10]),
        "pattern": lambda: rng.choice(PATTERNS),
        "required": lambda: rng.sample(KEYS, rng.randint(1, 2)),
        "dependentRequired": lambda: {rng.choice(KEYS): [rng.choice(KEYS)]},
        **numbers("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum"),
        **counts("Length", 0, 1, 2, 3, 33, 70),
        **counts("Items", 0, 1, 2, 3),
        **counts("Properties", 0, 1, 2),
    }
    nested = {
        **dict.fromkeys(["items", "additionalProperties", "propertyNames", "not", "if", "then", "else"], part),
        **dict.fromkeys(["prefixItems", "allOf", "anyOf", "oneOf"], parts),
        "properties": lambda: {key: rng.choice([part, part, part, lambda: {"$ref": "#"}])() for key in KEYS[:2]},
        "patternProperties": lambda: {rng.choice(PATTERNS): part()},
    }
    if depth < 3 and rng.random() < 0.1:
        return rng.random() < 0.7
    names = rng.sample(list(keywords), rng.randrange(3)) + ["type"] * (rng.random() < 0.4)
    names += rng.sample(list(nested), rng.randint(depth == 3, min(depth, 2)))
    return {name: (keywords | nested)[name]() for name in names}
