"""braid peek, against the rows of Megatron's dataset builder."""

import pytest
from files import read_json
from megatron import MEGATRON

CASES = read_json(MEGATRON / "order.json")["cases"]
MODEL = ["--preset", "modern", "--hybrid-layer-pattern", "*-"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["name"])
def test_rows_equal_megatrons(braid, case):
    rows = braid.json_lines("peek", *MODEL, *case["flags"], "--rows", len(case["rows"]), "--json", cwd=MEGATRON)
    for found, golden in zip(rows, case["rows"], strict=True):
        length = len(golden["input_ids"])
        expected = {"cu_seqlens": [0, length], "position_ids": list(range(length))} | golden
        expected.pop("dataset", None)
        assert found == expected


@pytest.fixture
def one_answer(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"prompt": "Q: ", "completion": "é"}\n', "utf-8")
    return [*MODEL, "--data-path", tmp_path / "a.jsonl", "--seq-length", 8, "--train-iters", 1, "--rows", 1]


def test_text_marks_what_is_learnt(braid, one_answer):
    header, text = braid("peek", *one_answer).stdout.splitlines()
    assert "6 tokens, 3 learnt" in header
    assert text == "Q: ⟦é\\x00⟧"


def test_padding_lies_beyond_the_last_border(braid, one_answer):
    (row,) = braid.json_lines("peek", *one_answer, "--json")
    assert row["input_ids"] == [*"Q: é".encode(), 0, 0, 0]
    assert row["loss_mask"] == [0, 0, 1, 1, 1, 0, 0, 0]
    assert row["cu_seqlens"] == [0, 6]


def test_data_shorter_than_a_row_is_repeated(braid, tmp_path):
    (tmp_path / "tiny.txt").write_text("abc")
    flags = ("--data-path", tmp_path / "tiny.txt", "--seq-length", 8, "--train-iters", 3, "--rows", 3, "--json")
    assert [bytes(row["input_ids"]) for row in braid.json_lines("peek", *flags)] == [b"abc\0abc\0"] * 3
