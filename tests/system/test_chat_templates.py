"""A folder's Jinja template is compared with the built-in format, and V4.1's formats with their templates."""

import itertools
import json
import random

import pytest
from harness import ROOT
from text_folders import (
    ASSISTANT,
    BOS,
    CHATML_TEMPLATE,
    EOS,
    USER,
    V3_TEMPLATE,
    V31_TEMPLATE,
    chat,
    tokenize,
    tokenizer,
    write,
)

PUBLISHED = ROOT.parent / "shared" / "published"
needs_published = pytest.mark.skipif(not PUBLISHED.is_dir(), reason="the published templates are not here")

TOOLS = [{"type": "function", "function": {"name": "f", "parameters": {"properties": {"a": {"type": "string"}}}}}]
QUESTION, SYSTEM = {"role": "user", "content": "q"}, {"role": "system", "content": "S"}
CALLER = {
    "role": "assistant",
    "content": "",
    "tool_calls": [{"function": {"name": "f", "arguments": {"a": "x", "b": [1]}}}],
}
RESULT = {"role": "tool", "content": "r"}
CHATS = {
    "question": {"messages": [QUESTION], "thinking": False},
    "unsaid": {"messages": [QUESTION]},
    "effort": {"messages": [QUESTION], "reasoning_effort": "high"},
    "system": {"messages": [SYSTEM, QUESTION], "thinking": False},
    "history": {"messages": [QUESTION, {"role": "assistant", "content": "a"}, QUESTION], "thinking": False},
    "tools": {"messages": [QUESTION], "tools": TOOLS, "thinking": False},
    "calls": {"messages": [QUESTION, CALLER, RESULT], "thinking": False},
}


def jinja_template(source):
    """As transformers sets it up."""
    sandbox = pytest.importorskip("jinja2.sandbox")
    environment = sandbox.ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    environment.filters["tojson"] = lambda value: json.dumps(value, ensure_ascii=False)
    return environment.from_string(source)


def with_template(folder, template, model_type="llama"):
    write(folder, tokenizer())
    (folder / "config.json").write_text(json.dumps({"model_type": model_type}))
    (folder / "chat_template.jinja").write_bytes(template.encode())
    return folder


def refusals(folder, *flags):
    replies = tokenize(folder, [*CHATS.values(), {"prompt": "q"}], *flags)
    assert replies.pop()["text"] == "q"
    return {name: reply["error"]["message"] for name, reply in zip(CHATS, replies, strict=True) if "error" in reply}


@pytest.mark.parametrize(
    ("template", "refused", "difference"),
    [
        (V3_TEMPLATE + "Sure,", set(CHATS), 'writes "Sure," where the format v3 writes nothing more'),
        (V3_TEMPLATE + r"{{ '<think>\n\n</think>' }}", set(CHATS), r'writes "\n</think>" where the format r1'),
        (V3_TEMPLATE.removeprefix("{{ bos_token }}"), set(CHATS), f'format v3 writes "{BOS}'),
        (V3_TEMPLATE.replace("in messages", "in messages if m.role != 'system'"), {"system"}, "a system message"),
        (V3_TEMPLATE.replace("eos_token if", "eos_token + ' ' if"), {"history", "calls"}, "an earlier answer"),
        (V3_TEMPLATE + "{{ tools | tojson if tools }}", {"tools"}, "given tools"),
        (V31_TEMPLATE.replace("'<think>'", r"'<think>\n'"), {"effort"}, r'writes "\n" where'),
        ("{% set thinking = thinking | default(true) %}" + V31_TEMPLATE, {"unsaid"}, 'writes "<think>" where'),
        (CHATML_TEMPLATE.replace("m.content", "m.content ~ (m.tool_calls or '')"), {"calls"}, "given tool calls"),
        (V3_TEMPLATE + "{{ strftime_now('%Y') }}", set(CHATS), "unknown function strftime_now"),
        (V3_TEMPLATE + "{% if true %}", set(CHATS), "it lacks endif"),
        (V3_TEMPLATE + "{% for i in range(2000000000) %}{% endfor %}", set(CHATS), "takes too long"),
        ("{% macro f() %}{{ f() }}{% endmacro %}{{ f() }}" + V3_TEMPLATE, set(CHATS), "nested too deeply"),
    ],
    ids=itertools.count(),
)
def test_an_edit_gets_the_chats_that_it_changes_refused(tmp_path, template, refused, difference):
    messages = refusals(with_template(tmp_path, template))
    assert set(messages) == refused
    assert any(difference in message for message in messages.values()), messages
    assert all("--chat-format" in message for message in messages.values())
    assert refusals(tmp_path, "--chat-format", "v3") == {}


@needs_published
@pytest.mark.parametrize("name", ["v3", "r1", "v3.1", "v4.1-flash", "v4.1-flash-1017"])
def test_published_templates_and_their_harmless_variants_are_served(tmp_path, name):
    source = PUBLISHED / f"deepseek-{name}"
    if name == "v3":
        template = json.loads((source / "tokenizer_config.json").read_text())["chat_template"]
    else:
        template = (source / "chat_template.jinja").read_text()
    variants = [
        template,
        "\ufeff{# Saved on Windows #}\r\n" + template.replace("\n", "\r\n") + "\r\n",
        template.replace("%}{%", "%}\n    {%").replace("message['content']", "(message.content or '') | trim", 1),
        template.replace("<｜Assistant｜><think>\\n", "<｜Assistant｜>"),
        template.replace("'<｜tool▁output▁begin｜>'", "'\\n<｜tool▁output▁begin｜>'") if name == "r1" else template,
    ]
    for variant in variants:
        assert refusals(with_template(tmp_path, variant, "deepseek_v41" if "v4.1" in name else "llama")) == {}


@pytest.mark.parametrize(
    "source",
    [
        "a \n  {% if 1 %}\n  b {# c #}\n {%- endif -%}\n d {{- ' e ' -}} f\n  {%+ if 1 +%}\ng{% endif %}",
        "{{ 1 + 2 * 3 - -7 // 2 }} {{ -7 % 3 }} {{ 'a' ~ 1 ~ none ~ x }} {{ 'ab' * 2 }} {{ 1 < 2 <= 2 != 3 }}",
        "{{ x.y if x is defined else 'n' }} {{ 0 or 'a' and 'b' }} {{ not 1 == 2 }} {{ 'a' if 0 }} {{ x or none }}",
        r"""{{ 'a\n\'\u00e9' "b\\" }} {{ 'abcd'[1:-1] ~ 'abc'[::-1] ~ 'abc'[-1] }} {{ [1, 2, 3][1:] | tojson }}""",
        "{{ 'b' in 'abc' }} {{ 2 not in (1, 2) }} {{ 'a' in {'a': {'b': 1}} }} {{ {'a': [5]}.a.0 }} {{ {}.get('a') }}",
        "{{ ' a,b,c '.strip().split(',', 1) | join('|') | upper }} {{ 'xax'.lstrip('x').replace('a', 'b') | length }}",
        "{{ 'ab'.startswith(('x', 'a')) }} {{ '' | default('d', true) }} {{ '-'.join(['a', 'b']) }} {{ 'ab' | last }}",
        "{% for a, b in {'x': 1, 'y': 2}.items() if b > 1 %}{{ a }}{{ loop.length }}{% else %}no{% endfor %}",
        "{% for i in range(9, 0, -2) %}{% if i == 7 %}{% continue %}{% elif i < 4 %}{% break %}{% endif %}"
        "{{ i }}{{ loop.previtem }}{{ loop.last }}{% endfor %}{% for i in x %}{% else %}empty{% endfor %}",
        "{% set a = 1 %}{% set n = namespace(a=1) %}{% for i in 'xy' %}{% set a = 2 %}{% set n.a = n.a + a %}"
        "{% endfor %}{{ a }}{{ n.a }}",
        "{% macro f(n, end='.') %}{{ n }}{{ i }}{{ f(n - 1, end=end) if n else end }}{% endmacro %}"
        "{% for i in [2] %}{{ f(i) }}{{ f(0, '!') }}{% endfor %}",
        "{% set m = [{'k': 2, 'v': 'a'}, {'k': 1, 'v': 'b'}, {'k': 2, 'v': 'c'}] %}"
        "{{ m | sort(attribute='k') | map(attribute='v') | join }}"
        "{{ m | selectattr('k', 'equalto', 2) | list | length }}"
        "{{ dict(m[0], **{'z': true}) | tojson }}",
    ],
    ids=itertools.count(),
)
def test_templates_are_read_as_jinja_reads_them(tmp_path, source):
    check = (
        "{% set got %}" + source + "{% endset %}{{ got if got != " + json.dumps(jinja_template(source).render()) + " }}"
    )
    assert refusals(with_template(tmp_path, V3_TEMPLATE + check)) == {}
    assert refusals(with_template(tmp_path, V3_TEMPLATE + check.replace("got != ", "got == ")))


# ---- V4.1 ----


def random_chat(generator):
    messages = [SYSTEM] * generator.randint(0, 1)
    for _ in range(generator.randint(1, 3)):
        if len(messages) > 1 or QUESTION in messages:
            messages.append({"role": "assistant", "content": "a", "reasoning_content": "so"})
        messages += [QUESTION, *generator.choices([QUESTION, SYSTEM], k=generator.randint(0, 2))]
        for _ in range(generator.randint(0, 2)):
            messages += [{**CALLER, "reasoning_content": "hm"}, RESULT]
            messages += generator.choices([QUESTION, SYSTEM], k=generator.randint(0, 1))
    namespaced = [{**TOOLS[0], "namespace": {"name": "n", "description": "N."}}]
    return {
        "messages": messages,
        "tools": generator.choice([[], [], TOOLS, namespaced]),
        "thinking": generator.random() < 0.7,
        "reasoning_effort": generator.choice(["low", "medium", "high", "max", 1, 37]),
    }


@needs_published
@pytest.mark.parametrize("name", ["v4.1-flash", "v4.1-flash-1017"])
def test_v41_writes_what_its_template_does(tmp_path, name):
    source = (PUBLISHED / f"deepseek-{name}" / "chat_template.jinja").read_text()
    requests = [random_chat(random.Random(seed)) for seed in range(150)]
    template = jinja_template(source)
    for request, reply in zip(
        requests, tokenize(with_template(tmp_path, source, "deepseek_v41"), requests), strict=True
    ):
        wanted = template.render(**request, enable_thinking=request["thinking"], add_generation_prompt=True)
        assert reply["text"] == wanted, request


@needs_published
@pytest.mark.parametrize("number", [1, 2, 3, 4])
def test_v41s_own_vectors(tmp_path, number):
    vectors = PUBLISHED / "deepseek-v4.1-flash" / "encoding"
    given = json.loads((vectors / f"test_input_{number}.json").read_text(encoding="utf-8"))
    request = {**(given if isinstance(given, dict) else {"messages": given}), "thinking": number == 1}
    request.pop("thinking_mode", None)
    (reply,) = tokenize(write(tmp_path, tokenizer()), [request], "--chat-format", "v4.1")
    assert reply["text"] + EOS == (vectors / f"test_output_{number}.txt").read_text(encoding="utf-8")


def test_v41s_efforts_system_marker_and_images(tmp_path):
    image = {"messages": [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]}
    efforts = [chat(("user", "q"), reasoning_effort=each) for each in ("minimal", "medium", "xhigh", 7, 101)]
    folder = write(tmp_path, tokenizer())
    for name, medium in ("v4.1", 62), ("v4.1-1017", 75):
        requests = [*efforts, image, chat(("developer", "D"), ("user", "q"), ("developer", "N"))]
        *thinking, excessive, refused, plain = tokenize(folder, requests, "--chat-format", name)
        assert [int(reply["text"].split()[2]) for reply in thinking] == [50, medium, 75, 7]
        assert "from 1 to 100" in excessive["error"]["message"]
        assert "image input is not supported" in refused["error"]["message"]
        assert plain["text"] == f"{BOS}<｜System｜>D{USER}q<｜System｜>N{ASSISTANT}</think>"
