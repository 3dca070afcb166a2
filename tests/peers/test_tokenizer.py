"""`braid prepare` gives the ids that the tokenizers package gives."""

import json
import random
import runpy
import struct
import unicodedata
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

ROOT = Path(__file__).parents[2]
FIXTURES = ROOT / "tests/data/tokenizers"
MAKER = runpy.run_path(str(FIXTURES / "make_tokenizers.py"))
STYLES = list(json.loads((FIXTURES / "expected.json").read_text())["styles"])

SPACES = " \t\n\r\x0b\x0c\x1c\x85\xa0\u1680\u180e\u2003\u200b\u2028\u202f\u3000\ufeff\u2581"
SPECIAL = ["<s>", "</s>", "<|endoftext|>", "<|im_start|>", "<|im_end", " <left> ", " <right> ", "cat", "'S", "'ll", "-"]
BLOCKS = [
    (0x0, 0x7F),
    (0xA0, 0x36F),
    (0x300, 0x36F),
    (0x370, 0x52F),
    (0x590, 0x6FF),
    (0x900, 0xFFF),
    (0x1100, 0x11FF),
    (0x1AB0, 0x1FFF),
    (0x3040, 0x33FF),
    (0x4E00, 0x4FFF),
    (0xAC00, 0xAC40),
    (0xF900, 0xFFFF),
    (0x10000, 0x11FFF),
    (0x1F300, 0x1FAFF),
    (0xE000, 0x10FFFF),
]


def mixed_documents(seed, size):
    """The first document is long enough to be cut into chunks."""
    rng = random.Random(seed)
    sources = [(ROOT / "LICENSE").read_text(), Path(random.__file__).read_text(), "".join(MAKER["TEXTS"].values())]

    def fragment():
        kind = rng.random()
        if kind < 0.3:
            source = rng.choice(sources)
            start = rng.randrange(len(source))
            return source[start : start + rng.randrange(120)]
        if kind < 0.45:
            return "".join(rng.choice(SPACES) * rng.randint(1, 4) for _ in range(rng.randint(1, 3)))
        if kind < 0.55:
            return rng.choice(SPECIAL)
        if kind < 0.6:
            return str(rng.randrange(10 ** rng.randint(1, 12)))
        block = rng.choice(BLOCKS)
        word = "".join(chr(rng.randint(*block)) for _ in range(rng.randint(1, 8)))
        return unicodedata.normalize("NFD", word) if kind < 0.7 else word

    documents = []
    while size > 0:
        count = rng.randint(1, 100) if documents else size // 60
        documents.append("a" * rng.randrange(2) + "".join(fragment() for _ in range(count)))
        size -= len(documents[-1].encode())
    return documents


def braid_ids(braid, path, documents, folder, escaped=False, flags=()):
    lines = [json.dumps({"text": text}, ensure_ascii=escaped) + "\n" for text in documents]
    (folder / "in.jsonl").write_text("".join(lines), encoding="utf-8")
    named = ["--tokenizer-model", path] if path else []
    braid("prepare", "--input", folder / "in.jsonl", "--output-prefix", folder / "out", *named, *flags)
    index = (folder / "out_text_document.idx").read_bytes()
    type_code, sequences = struct.unpack_from("<BQ", index, 17)
    lengths = np.frombuffer(index, "<i4", sequences, 34)
    ids = np.fromfile(folder / "out_text_document.bin", {4: "<i4", 8: "<u2"}[type_code])
    return [part.tolist() for part in np.split(ids, np.cumsum(lengths)[:-1])]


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
