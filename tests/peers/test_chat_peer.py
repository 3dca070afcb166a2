"""Ids and masks against transformers' apply_chat_template."""

import pytest
from chats import CASES, TWO_TURNS, assistant, user, with_a_call, write_tokenizer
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
