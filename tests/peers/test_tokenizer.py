"""`braid prepare` gives the ids that the tokenizers package gives."""

import json

import pytest
from huggingface_hub import hf_hub_download
from texts import FIXTURES, MAKER, braid_ids, mixed_documents
from tokenizers import Tokenizer

STYLES = list(json.loads((FIXTURES / "expected.json").read_text())["styles"])


def assert_same_ids(braid, path, documents, folder):
    tokenizer = Tokenizer.from_file(str(path))
    pairs = [(text, ids) for text in documents if (ids := tokenizer.encode(text).ids)]
    found = braid_ids(braid, path, [text for text, _ in pairs], folder)
    for number, ((text, expected), ids) in enumerate(zip(pairs, found, strict=True)):
        if ids != expected:
            at = next((i for i, (a, b) in enumerate(zip(ids, expected, strict=False)) if a != b), len(expected) - 1)
            start = tokenizer.encode(text).offsets[at][0]
            pytest.fail(f"document {number} differs at token {at}, near {text[max(start - 10, 0) : start + 10]!a}")


@pytest.fixture(scope="module")
def documents():
    return mixed_documents(seed=1, size=1_000_000)


@pytest.fixture(scope="module")
def trained():
    lines = [line for text in mixed_documents(seed=2, size=200_000) for line in text.splitlines(keepends=True)]
    return MAKER["make_styles"](lines, 8000)


@pytest.mark.parametrize("name", ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"])
def test_published_tokenizer(braid, name, documents, tmp_path):
    assert_same_ids(braid, hf_hub_download(name, "tokenizer.json"), documents, tmp_path)


@pytest.mark.parametrize("style", STYLES)
def test_trained_tokenizer(braid, style, trained, documents, tmp_path):
    trained[style].save(str(tmp_path / "tokenizer.json"))
    count = len(documents) if style in ("llama3", "qwen3") else 100
    assert_same_ids(braid, tmp_path / "tokenizer.json", documents[:count], tmp_path)


def test_long_runs(braid, trained, tmp_path):
    trained["qwen3"].save(str(tmp_path / "tokenizer.json"))
    runs = [unit * 100_000 + "x" for unit in ["e", " ", " \n", "7", "\u4e2d", "\u0301\u0323"]]
    assert_same_ids(braid, tmp_path / "tokenizer.json", runs, tmp_path)


def test_escaped_characters_whose_low_half_looks_like_a_surrogate(braid, tmp_path):
    path, text = FIXTURES / "gpt2.json", "\U0001d800 \U0002dc00"
    assert braid_ids(braid, path, [text], tmp_path, escaped=True) == [Tokenizer.from_file(str(path)).encode(text).ids]
