"""What a scripted model says in the tests of agents' APIs, and the same conversation as Chat Completions has it."""

import json

REASONING = "Let me ponder."
TEXT = "Let me look."
COMMAND = 'echo "é😀" \\ 2>&1\nls'

# In V4's markup: a call of `run` whose argument spans three tokens, then a call of `ide.wait`.
CALLS = [
    TEXT,
    '\n\n<｜DSML｜tool_calls>\n<｜DSML｜invoke name="run">\n<｜DSML｜parameter name="input" string="true">'
    + COMMAND[:7],
    COMMAND[7:11],
    COMMAND[11:] + '</｜DSML｜parameter>\n</｜DSML｜invoke>\n<｜DSML｜invoke name="ide.wait">\n',
    "\n</｜DSML｜invoke>\n</｜DSML｜tool_calls>",
]

SCHEMA = {"type": "object", "properties": {"input": {"type": "string"}}, "required": ["input"]}
SCHEMA["additionalProperties"] = False
FUNCTIONS = [
    {"name": "run", "description": "Runs it.", "parameters": SCHEMA},
    {"name": "ide.wait", "parameters": {"type": "object"}},
]
SYSTEM, QUESTION = "Be brief. " * 20, "What is here?"


def second_turn(*more):
    """After both calls have been answered, with "one" and "two"."""
    arguments = {"run": json.dumps({"input": COMMAND}), "ide.wait": "{}"}
    calls = [{"id": name, "function": {"name": name, "arguments": text}} for name, text in arguments.items()]
    messages = [
        {"role": "system", "content": SYSTEM},
        {"role": "user", "content": QUESTION},
        {"role": "assistant", "content": TEXT, "reasoning_content": REASONING, "tool_calls": calls},
        {"role": "tool", "tool_call_id": "run", "content": "one"},
        {"role": "tool", "tool_call_id": "ide.wait", "content": "two"},
        *more,
    ]
    return {"messages": messages, "tools": [{"function": function} for function in FUNCTIONS], "thinking": True}


def is_same_prompt(gateway, chat, prompt_tokens):
    """Whether the latest request had the prompt of `chat`: it is as long, and all its whole pages are cached."""
    usage = json.loads(gateway.ask("/v1/chat/completions", {**chat, "max_tokens": 1}).text)["usage"]
    return usage["prompt_tokens"] == prompt_tokens <= usage["prompt_tokens_details"]["cached_tokens"] + 64
