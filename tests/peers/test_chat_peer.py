"""Ids and masks against transformers' apply_chat_template."""

import pytest
from chats import CASES, TEMPLATES, TOOLS, TWO_TURNS, assistant, user, with_a_call, write_tokenizer
from files import write_lines
from transformers import AutoTokenizer

pytestmark = pytest.mark.usefixtures("own_python")


def peek(braid, tmp_path, tokenizer, record):
    data = write_lines(tmp_path / "chat.jsonl", [record])
    flags = ["--tokenizer-model", tokenizer, "--data-path", data, "--seq-length", 512, "--json"]
    (row,) = braid.json_lines("peek", *flags)
    length = row["cu_seqlens"][1]
    return row["input_ids"][:length], [0, *row["loss_mask"][: length - 1]]


@pytest.mark.parametrize(("why", "template", "record", "text"), CASES, ids=[case[0] for case in CASES])
def test_ids_equal_transformers(braid, tmp_path, why, template, record, text):
    directory = write_tokenizer(tmp_path / "tokenizer", template)
    expected = AutoTokenizer.from_pretrained(directory).apply_chat_template(
        record["messages"], tools=record.get("tools"), return_dict=True, **record.get("chat_template_kwargs", {})
    )
    assert peek(braid, tmp_path, directory, record)[0] == expected["input_ids"]


@pytest.mark.parametrize("record", [TWO_TURNS, with_a_call({}), {"messages": [user("é"), assistant("the river")]}])
@pytest.mark.parametrize("normalizer", [None, {"type": "Replace", "pattern": {"String": "user"}, "content": "person"}])
def test_marked_masks_equal_transformers(braid, tmp_path, record, normalizer):
    """The space before "the" is the template's, and yet in one token with it."""
    directory = write_tokenizer(tmp_path / "tokenizer", "marked", normalizer=normalizer)
    expected = AutoTokenizer.from_pretrained(directory).apply_chat_template(
        record["messages"], return_dict=True, return_assistant_tokens_mask=True
    )
    assert peek(braid, tmp_path, directory, record) == (expected["input_ids"], expected["assistant_masks"])


NAMED = {
    name: (TEMPLATES / f"{file}.jinja").read_text()
    for name, file in [("default", "plain"), ("tool_use", "reasoning"), ("rag", "indexed")]
}


def with_templates(directory, templates, **settings):
    tokenizer = AutoTokenizer.from_pretrained(write_tokenizer(directory))
    tokenizer.chat_template = templates
    tokenizer.save_pretrained(directory, **settings)
    return directory


@pytest.mark.parametrize("tools", [None, TOOLS])
@pytest.mark.parametrize("default_in_folder", [False, True])
def test_named_templates_are_chosen_as_in_transformers(braid, tmp_path, tools, default_in_folder):
    directory = with_templates(tmp_path / "tokenizer", NAMED)
    if default_in_folder:
        (directory / "additional_chat_templates/default.jinja").write_text(NAMED["rag"])
    tokenizer = AutoTokenizer.from_pretrained(directory)
    expected = tokenizer.apply_chat_template(TWO_TURNS["messages"], tools=tools, return_dict=True)
    assert peek(braid, tmp_path, directory, TWO_TURNS | {"tools": tools})[0] == expected["input_ids"]


@pytest.mark.parametrize("given", [None, "folder", "list", "single"])
def test_exports_keep_named_templates(braid, tmp_path, given):
    own = {"default": NAMED["rag"], "tool_use": NAMED["default"], "stale": NAMED["rag"]}
    expected = {None: own, "single": NAMED["default"]}.get(given, NAMED)
    flags = ["--tokenizer-model", with_templates(tmp_path / "tokenizer", own), "--save", tmp_path / "run"]
    if given:
        flags += ["--chat-template", with_templates(tmp_path / "other", expected, save_jinja_files=given != "list")]
    model = ["--preset", "modern", "--hybrid-layer-pattern", "*-", "--hidden-size", 64, "--threads", 1]
    braid("train", *model, *flags, "--mock-data", "--seq-length", 8, "--train-iters", 1)
    braid("convert", "--model", tmp_path / "run", "--output", tmp_path / "again")
    for export in ("run/hf", "again"):
        assert AutoTokenizer.from_pretrained(tmp_path / export).chat_template == expected
