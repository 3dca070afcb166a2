"""The masks of transformers and TRL beside input_ids."""

import shutil

import pytest
from files import DATA, write_lines

IDS = [5, 6, 7, 8]
NO = -100


def rows(braid, tmp_path, keys, *flags):
    data = write_lines(tmp_path / "a.jsonl", [{"input_ids": IDS, **keys}] * 3)
    return braid("peek", "--data-path", data, "--seq-length", 4, "--json", *flags)


# Why, the keys beside IDS, and a record without such keys that means the same.
SAME = [
    ("labels", {"labels": [NO, NO, 7, 8.0]}, {"loss_mask": [0, 0, 1, 1]}),
    ("loss_mask wins", {"labels": [NO, NO, 7, 8], "loss_mask": [0, 1, 0, 1]}, {"loss_mask": [0, 1, 0, 1]}),
    ("labels that mask nothing leave a stream", {"labels": IDS, "attention_mask": [1] * 4}, {}),
    ("the first token is never learnt anyway", {"labels": [NO, 6, 7, 8]}, {}),
    ("null is absent", {"labels": None, "attention_mask": None}, {}),
    ("completion_mask", {"completion_mask": [0, 0, 1, 1]}, {"loss_mask": [0, 0, 1, 1]}),
    ("assistant_masks", {"assistant_masks": [0, 1, 0, 1]}, {"loss_mask": [0, 1, 0, 1]}),
    ("both masks", {"completion_mask": [0, 0, 1, 1], "assistant_masks": [0, 1, 0, 1]}, {"loss_mask": [0, 0, 0, 1]}),
    ("labels win over masks", {"labels": [NO, 6, NO, 8], "completion_mask": [0, 0, 1, 1]}, {"loss_mask": [0, 1, 0, 1]}),
    ("padding after", {"attention_mask": [1, 1, 1, 0], "labels": [5, 6, 7, NO]}, {"input_ids": [5, 6, 7]}),
    (
        "padding before",
        {"attention_mask": [0, 1, 1, 1], "labels": [NO, NO, NO, 8]},
        {"input_ids": [6, 7, 8], "loss_mask": [0, 0, 1]},
    ),
    (
        "padding before a loss_mask",
        {"attention_mask": [0, 1, 1, 1], "loss_mask": [0, 0, 1, 1]},
        {"input_ids": [6, 7, 8], "loss_mask": [0, 1, 1]},
    ),
    ("harmless padding", {"attention_mask": [1, 1, 0, 0], "loss_mask": [0, 1, 0, 0]}, {"loss_mask": [0, 1, 0, 0]}),
]


@pytest.mark.parametrize(("why", "keys", "meaning"), SAME, ids=[case[0] for case in SAME])
def test_masks_are_read(braid, tmp_path, why, keys, meaning):
    found = rows(braid, tmp_path, keys)
    assert found.stdout == rows(braid, tmp_path, meaning).stdout
    assert "is ignored" not in found.stderr


@pytest.mark.parametrize(
    ("key", "value"),
    [
        ("labels", [6, 7, 8, NO]),
        ("labels", [NO, 6]),
        ("labels", 1),
        ("labels", ["a", None, [], {}]),
        ("attention_mask", [1, 1, 2, 2]),
        ("completion_mask", "0011"),
        ("assistant_masks", [0, 1]),
    ],
)
def test_other_forms_are_ignored_with_one_warning(braid, tmp_path, key, value):
    found = rows(braid, tmp_path, {key: value})
    assert found.stdout == rows(braid, tmp_path, {}).stdout
    assert f'a.jsonl:1: "{key}"' in found.stderr
    assert found.stderr.count("is ignored") == 1


def test_a_prompt_loses_its_padding(braid, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"input_ids": IDS, "attention_mask": [0, 0, 1, 1], "labels": 3}])
    flags = ["--model", DATA / "checkpoint_v2/run", "--data-path", data, "--max-new-tokens", 1, "--json"]
    assert braid.json_lines("generate", *flags)[0]["input_ids"] == [7, 8]


def test_an_older_cache_serves_only_files_without_such_masks(braid, tmp_path):
    """It holds the entries of these two files, made when labels were not read."""
    cache = ("--data-cache-path", shutil.copytree(DATA / "cache_without_labels", tmp_path / "cache"))
    for _ in range(2):
        assert "come from" in rows(braid, tmp_path, {}, *cache).stderr
    found = rows(braid, tmp_path, {"labels": [NO, NO, 7, 8]}, *cache)
    assert found.stdout == rows(braid, tmp_path, {"loss_mask": [0, 0, 1, 1]}).stdout
