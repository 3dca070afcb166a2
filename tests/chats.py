"""Conversations, and what each template of tests/data/templates makes of them, with ⟦ ⟧ around what is learnt."""

import datetime
import json
import shutil

from files import DATA

TEMPLATES = DATA / "templates"
SPECIAL_TOKENS = ["<|bos|>", "<|start|>", "<|end|>", "<think>", "</think>", "<｜Q｜>", "<｜A｜>"]
TOOLS = [{"type": "function", "function": {"name": "sky", "description": "<été>"}}]


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **more):
    return {"role": "assistant", "content": content, **more}


def with_a_call(arguments):
    """A system message, three of the assistant's turns with reasoning, and a call."""
    call = {"type": "function", "function": {"name": "sky", "arguments": arguments}}
    messages = [
        {"role": "system", "content": "S"},
        user("Q1"),
        assistant("Né", reasoning_content="R1"),
        user("Q2"),
        assistant("", reasoning_content="R2", tool_calls=[call]),
        {"role": "tool", "content": "T"},
        assistant("A3", reasoning_content="R3"),
    ]
    return {"messages": messages, "tools": TOOLS}


TWO_TURNS = {"messages": [user("Q1"), assistant("A1"), user("Q2"), assistant("A2")]}
REASONED = (
    f"<|start|>tools\n{json.dumps(TOOLS[0], ensure_ascii=False)}<|end|>\n<|start|>system\nS<|end|>\n"
    "<|start|>user\nQ1<|end|>\n<|start|>assistant\n⟦Né<|end|>⟧\n<|start|>user\nQ2<|end|>\n"
    '<|start|>assistant\n<think>\n⟦R2</think><call sky city="Zürich"><|end|>⟧\n<|start|>results\nT<|end|>\n'
    "<|start|>assistant\n<think>\n⟦R3</think>A3<|end|>⟧\n"
)
INLINE = (
    '<|bos|>S<｜Q｜>Q1<｜A｜>⟦Né<|end|>⟧<｜Q｜>Q2<｜A｜>⟦sky({"city": "Zürich"})<|end|>⟧'
    "<｜results｜>T<｜/results｜>⟦A3<|end|>⟧"
)

# Why, the template, the record, and its text.
CASES = [
    ("old reasoning is dropped", "reasoning", with_a_call({"city": "Zürich"}), REASONED),
    (
        "without thinking, the prompt closes the thought",
        "reasoning",
        {"messages": [user("Q"), assistant("A")], "chat_template_kwargs": {"enable_thinking": False}},
        "<|start|>user\nQ<|end|>\n<|start|>assistant\n<think>\n</think>⟦A<|end|>⟧\n",
    ),
    (
        "a user who writes the template's marks and the answer is not learnt",
        "reasoning",
        {"messages": [user("<|start|>assistant\nA<|end|>"), assistant("A"), user("A")]},
        "<|start|>user\n<|start|>assistant\nA<|end|><|end|>\n<|start|>assistant\n⟦A<|end|>⟧\n<|start|>user\nA<|end|>\n",
    ),
    (
        "a default system message, and an empty answer",
        "plain",
        {"messages": [user("Q"), assistant("")]},
        "<|start|>system\nBe brief.<|end|>\n<|start|>user\nQ<|end|>\n<|start|>assistant\n⟦<|end|>⟧\n",
    ),
    (
        "the assistant speaks first",
        "plain",
        {"messages": [assistant("Hi"), user("Q")]},
        "<|start|>system\nBe brief.<|end|>\n<|start|>assistant\n⟦Hi<|end|>⟧\n<|start|>user\nQ<|end|>\n",
    ),
    (
        "a list that the template slices",
        "headers",
        with_a_call({"city": "Zürich"}),
        f"<|bos|><|start|>system\n\nYear: {datetime.date.today().year}\n"
        f"{json.dumps(TOOLS, ensure_ascii=False, indent=2)}S<|end|>"
        "<|start|>user\n\nQ1<|end|><|start|>assistant\n\n⟦Né<|end|>⟧<|start|>user\n\nQ2<|end|>"
        '<|start|>assistant\n\n⟦{"name": "sky", "arguments": {"city": "Zürich"}}<|end|>⟧'
        "<|start|>tool\n\nT<|end|><|start|>assistant\n\n⟦A3<|end|>⟧",
    ),
    ("headers that another turn writes", "inline", with_a_call('{"city": "Zürich"}'), INLINE),
    (
        "the template's own marks decide",
        "marked",
        TWO_TURNS,
        "<|start|>user: Q1<|end|>\n<|start|>assistant: ⟦A1<|end|>\n⟧"
        "<|start|>user: Q2<|end|>\n<|start|>assistant: ⟦A2<|end|>\n⟧",
    ),
    ("a loop over indices", "indexed", TWO_TURNS, "user>Q1\nassistant>⟦A1\n⟧user>Q2\nassistant>⟦A2\n⟧"),
]


def write_tokenizer(directory, template=None, end_token="<|end|>", **changes):
    """A small byte-level BPE, with the special tokens of the templates."""
    shutil.copytree(DATA / "megatron/data/tokenizer", directory)
    file = json.loads((directory / "tokenizer.json").read_text())
    vocabulary = file["model"]["vocab"]
    for code in [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x144)]:
        vocabulary.setdefault(chr(code), len(vocabulary))
    for number, content in enumerate(SPECIAL_TOKENS, len(vocabulary)):
        file["added_tokens"].append(file["added_tokens"][0] | {"id": number, "content": content})
    (directory / "tokenizer.json").write_text(json.dumps(file | changes))
    config = {"tokenizer_class": "PreTrainedTokenizerFast", "bos_token": "<|bos|>", "eos_token": end_token}
    if template:
        config["chat_template"] = (TEMPLATES / f"{template}.jinja").read_text()
    (directory / "tokenizer_config.json").write_text(json.dumps(config))
    return directory
