"""Conversations as training data, against texts and masks that are written out."""

import json
import os
import pty
import subprocess

import pyarrow
import pyarrow.parquet
import pytest
from chats import CASES, INLINE, REASONED, TEMPLATES, TOOLS, TWO_TURNS, assistant, user, with_a_call, write_tokenizer
from files import read_json, read_lines, write_lines

MODEL = ["--preset", "modern", "--hybrid-layer-pattern", "*-", "--hidden-size", 64, "--threads", 1]

pytestmark = pytest.mark.usefixtures("own_python")


@pytest.fixture
def flags(tmp_path):
    def make(template, *records, **changes):
        tokenizer = write_tokenizer(tmp_path / "tokenizer", template, **changes)
        data = write_lines(tmp_path / "chats.jsonl", records)
        return ["--tokenizer-model", tokenizer, "--data-path", data, "--seq-length", 512, "--threads", 1]

    return make


def shown(braid, *arguments):
    return braid("peek", *arguments).stdout.split("\n", 1)[1].removesuffix("\n")


@pytest.mark.parametrize(("why", "template", "record", "text"), CASES, ids=[case[0] for case in CASES])
def test_exactly_the_assistants_tokens_are_learnt(braid, flags, why, template, record, text):
    assert shown(braid, *flags(template, record)) == text


SIMPLE = "system>S\nuser>Q\nassistant>⟦A\n⟧"
SECOND_ONLY = "user>Q1\nassistant>A1\nuser>Q2\nassistant>⟦A2\n⟧"
EARLIER = TWO_TURNS["messages"][:3]
SPELLINGS = {
    "ShareGPT": (
        "indexed",
        {"system": "S", "conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "A"}]},
        SIMPLE,
    ),
    "ShareGPT's calls": (
        "inline",
        {
            "conversations": [
                {"from": name, "value": value}
                for name, value in [
                    ("system", "S"),
                    ("human", "Q1"),
                    ("gpt", "Né"),
                    ("human", "Q2"),
                    ("function_call", '{"name": "sky", "arguments": {"city": "Zürich"}}'),
                    ("observation", "T"),
                    ("gpt", "A3"),
                ]
            ],
            "tools": json.dumps(TOOLS),
        },
        INLINE,
    ),
    "Alpaca": ("indexed", {"system": "S", "instruction": "Q", "input": "", "output": "A", "text": "x"}, SIMPLE),
    "Alpaca with an input and a history": (
        "indexed",
        {"instruction": "Q", "input": "I", "output": "A", "history": [["q", "a"]]},
        "user>q\nassistant>⟦a\n⟧user>Q\n\nI\nassistant>⟦A\n⟧",
    ),
    "a prompt of messages": ("indexed", {"prompt": EARLIER, "completion": [assistant("A2")]}, SECOND_ONLY),
    "a weight of 0": (
        "indexed",
        {"messages": [user("Q1"), assistant("A1", weight=0), user("Q2"), assistant("A2", weight=1)]},
        SECOND_ONLY,
    ),
    "a weight of 0 under the template's marks": (
        "marked",
        {"messages": [assistant("A1", step_loss_mask=0), assistant("A2")]},
        "<|start|>assistant: A1<|end|>\n<|start|>assistant: ⟦A2<|end|>\n⟧",
    ),
    "messages as JSON text": ("indexed", {"system": "S", "messages": json.dumps([user("Q"), assistant("A")])}, SIMPLE),
    "arguments as text, for a template that wants an object": (
        "reasoning",
        with_a_call('{"city": "Zürich"}'),
        REASONED,
    ),
    "content in parts, for a template that wants a string": (
        "inline",
        {"messages": [user([{"type": "text", "text": "Q"}]), assistant("A", tool_calls=None)]},
        "<|bos|><｜Q｜>Q<｜A｜>⟦A<|end|>⟧",
    ),
}


@pytest.mark.parametrize(("template", "record", "text"), SPELLINGS.values(), ids=SPELLINGS)
def test_other_spellings_of_a_conversation(braid, flags, template, record, text):
    assert shown(braid, *flags(template, record)) == text


def test_the_mask_follows_a_tokenizer_that_changes_the_text(braid, flags):
    record = {"messages": [user("e\u0301" * 9), assistant("e\u0301"), user("Q"), assistant("A")]}
    text = shown(braid, *flags("indexed", record, normalizer={"type": "NFC"}))
    assert text == f"user>{'é' * 9}\nassistant>⟦é\n⟧user>Q\nassistant>⟦A\n⟧"


def test_an_array_and_parquet_give_the_rows_of_json_lines(braid, flags, tmp_path):
    records = [with_a_call({"city": "Zürich"}), TWO_TURNS, with_a_call({"day": 3})] * 100
    arguments = ["peek", *flags("headers", *records), "--json", "--rows", 100, "--data-cache-path", tmp_path]
    expected = braid(*arguments).stdout
    (tmp_path / "chats.json").write_text(json.dumps(records, indent=1))
    table = pyarrow.Table.from_pylist([record | {"image": b"\xff"} for record in records])
    pyarrow.parquet.write_table(table, tmp_path / "chats.parquet", row_group_size=70)
    for name in ("chats.json", "chats.parquet"):
        arguments[4] = tmp_path / name
        assert braid(*arguments, "--threads", 2).stdout == expected

    (tmp_path / "chats.parquet").write_bytes((tmp_path / "chats.parquet").read_bytes()[:-20])
    assert "chats.parquet:1: this Parquet file cannot be read" in braid.refused(*arguments)


REFUSED = {
    "no answer": ({"messages": [user("Q")]}, "has no answer to learn"),
    "no role": ({"messages": [user("Q"), {"content": "A"}]}, 'message 2 of "messages": it must be an object with'),
    "no content": ({"messages": [user(7), assistant("A")]}, '"content" must be a string, but is 7'),
    "tools that are no list": (TWO_TURNS | {"tools": "sky"}, '"tools" must be a list'),
    "the template's own refusal": ({"messages": [assistant("A")]}, "the chat template fails: Nobody asks anything."),
}


@pytest.mark.parametrize(("record", "cause"), REFUSED.values(), ids=REFUSED)
def test_a_bad_conversation_is_refused_with_its_line(braid, flags, record, cause):
    message = braid.refused("peek", *flags("reasoning", TWO_TURNS, record))
    assert "chats.jsonl:2: " in message
    assert cause in message


BAD_TEMPLATES = {
    "not Jinja": ("a\n{% for %}", "its line 2 is not valid Jinja"),
    "outside the sandbox": ("{{ messages.__class__.__mro__ }}", "unsafe"),
    "no place for the answer": ("{{ messages | length }}{{ messages }}", "{% generation %}"),
    "a missing file": ("nowhere.jinja", "--chat-template: nowhere.jinja: no such file"),
}


@pytest.mark.parametrize(("template", "cause"), BAD_TEMPLATES.values(), ids=BAD_TEMPLATES)
def test_a_bad_template_is_refused(braid, flags, template, cause):
    assert cause in braid.refused("peek", *flags(None, TWO_TURNS), "--chat-template", template)


def test_a_module_in_the_working_directory_is_not_imported(braid, flags, tmp_path):
    (tmp_path / "jinja2.py").write_text("open('imported', 'w')")
    braid("peek", *flags("plain", TWO_TURNS), cwd=tmp_path)
    assert not (tmp_path / "imported").exists()


def test_a_template_without_tools_is_warned_of(braid, flags):
    template = "{% for m in messages %}{{ m.content }}.{% endfor %}"
    assert "knows nothing of tools" in braid("peek", *flags(None, with_a_call({})), "--chat-template", template).stderr


def test_the_cache_knows_the_templates_variables(braid, flags, tmp_path):
    arguments = [*flags("reasoning", {"messages": [user("Q"), assistant("A")]}), "--data-cache-path", tmp_path]
    assert "⟦</think>A" in shown(braid, *arguments)
    assert "</think>⟦A" in shown(braid, *arguments, "--chat-template-kwargs", '{"enable_thinking": false}')


def test_a_terminal_shows_the_mask_in_colour(braid, flags, monkeypatch):
    monkeypatch.delenv("NO_COLOR", raising=False)
    screen, terminal = pty.openpty()
    subprocess.run(braid.command("peek", *flags("plain", TWO_TURNS)), stdout=terminal, check=True)
    assert b"\x1b[32mA1<|end|>\x1b[0m" in os.read(screen, 4096)


@pytest.mark.parametrize(("policy", "verb", "documents"), [("cut", "cut", 2), ("drop", "dropped", 1)])
def test_long_conversations_are_counted(braid, flags, policy, verb, documents):
    arguments = ["peek", *flags("plain", TWO_TURNS, {"messages": [user("Q"), assistant("?!" * 300)]}), "--json"]
    assert "chats.jsonl:2" in braid.refused(*arguments)
    result = braid(*arguments, "--long-documents", policy)
    assert f"{verb} 1 of 2 documents" in result.stderr
    assert sum(len(json.loads(line)["cu_seqlens"]) - 1 for line in result.stdout.splitlines()) == documents


@pytest.mark.parametrize(("epochs", "rows"), [(1, 4), (3, 12), (1.5, 6)])
def test_epochs_count_passes_over_the_documents(braid, tmp_path, epochs, rows):
    data = write_lines(tmp_path / "a.jsonl", [{"prompt": letter, "completion": "xyz"} for letter in "abcd"])
    arguments = ["peek", *MODEL, "--data-path", data, "--seq-length", 8, "--epochs", epochs, "--rows", 99, "--json"]
    firsts = [row["input_ids"][0] for row in braid.json_lines(*arguments)]
    assert len(firsts) == rows
    assert all(sorted(firsts[start : start + 4]) == list(b"abcd") for start in range(0, rows - 3, 4))
    assert "exclude each other" in braid.refused(*arguments, "--train-iters", 5)


def test_a_given_template_is_exported_and_its_turns_end(braid, flags, tmp_path):
    record = {"messages": [user("Q"), assistant("Z")]}
    arguments = [*flags("indexed", *[record] * 4, end_token="<|bos|>"), "--seq-length", 64, "--global-batch-size", 1]
    settings = ["--chat-template", TEMPLATES / "plain.jinja", "--epochs", 10, "--lr", 0.01]
    braid("train", *MODEL, *arguments, *settings, "--save", tmp_path / "run")
    assert len(read_lines(tmp_path / "run/metrics.jsonl")) == 40
    export = tmp_path / "run/hf"
    assert (export / "chat_template.jinja").read_text() == (TEMPLATES / "plain.jinja").read_text()
    assert "chat_template" not in read_json(export / "tokenizer_config.json")

    prompts = ["--data-path", tmp_path / "chats.jsonl", "--temperature", 0, "--max-new-tokens", 9, "--threads", 1]
    answer = braid.json_lines("generate", "--model", export, *prompts, "--json")[0]
    assert answer["text"].removesuffix("<|end|>") == "Z"


def test_a_system_in_parts_is_read_as_content_is(braid, flags):
    parts = [{"type": "text", "text": "Be "}, {"type": "text", "text": "kind."}]
    messages = [user("Q"), assistant("A")]
    records = {"system": parts, "messages": messages}, {"messages": [{"role": "system", "content": parts}, *messages]}
    assert shown(braid, *flags("plain", *records)).count("system\nBe kind.<|end|>") == 2


@pytest.mark.parametrize(("system", "warnings"), [(None, 0), ([], 0), (7, 1), ({"text": "S"}, 1), (["S"], 1)])
def test_any_other_system_is_ignored(braid, flags, system, warnings):
    result = braid("peek", *flags("plain", *[{"system": system, **TWO_TURNS}] * 2))
    assert result.stdout.count("Be brief.") == 2
    assert result.stderr.count('"system"') == result.stderr.count('chats.jsonl:1: "system"') == warnings
