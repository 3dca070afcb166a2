"""Random texts that are hard to tokenise, and braid's ids for them."""

import json
import random
import runpy
import unicodedata
from pathlib import Path

from conftest import ROOT
from files import DATA, read_indexed

FIXTURES = DATA / "tokenizers"
MAKER = runpy.run_path(str(FIXTURES / "make_tokenizers.py"))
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
    return read_indexed(folder / "out_text_document")[0]
