"""Megatron's other kinds of tokenizer give the ids of the libraries that it calls, and are saved with a model."""

import base64
import json
from pathlib import Path

import pytest
import sentencepiece
import tiktoken
from files import write_lines
from huggingface_hub import hf_hub_download
from texts import braid_ids, mixed_documents
from tokenizers import ByteLevelBPETokenizer
from transformers import AutoTokenizer
from transformers.convert_slow_tokenizer import bytes_to_unicode

TINY = ["--preset", "modern", "--hybrid-layer-pattern", "*-", "--hidden-size", 32, "--seq-length", 16, "--threads", 1]
SAMPLE = "The  licence's\nterms, été 2024 中"


@pytest.fixture(scope="module")
def documents():
    return [*mixed_documents(seed=3, size=300_000), " ", "  a  ", "▁", "<pad><SPECIAL_9>x</s>", " " * 70 + "a"]


def assert_same_ids(braid, folder, documents, encode, end, *flags):
    pairs = [(text, [*ids, end]) for text in documents if (ids := encode(text))]
    found = braid_ids(braid, None, documents, folder, flags=[*flags, "--append-eod"])
    for (text, expected), ids in zip(pairs, found, strict=True):
        assert ids == expected, ascii(text[:80])


def assert_saved(braid, folder, encode, *flags):
    """Both transformers and braid must read the export's tokenizer with no flag."""
    data = write_lines(folder / "text.jsonl", [{"text": SAMPLE}] * 4)
    braid("train", *TINY, *flags, "--data-path", data, "--train-iters", 1, "--save", folder / "run")
    export = folder / "run/hf"
    assert AutoTokenizer.from_pretrained(export)(SAMPLE)["input_ids"] == encode(SAMPLE)
    assert braid_ids(braid, None, [SAMPLE], folder, flags=["--model", export]) == [encode(SAMPLE)]


LLAMA = {
    "model_type": "bpe",
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
    "allow_whitespace_only_pieces": True,
    "split_digits": True,
}
SENTENCEPIECE = {
    "the trainer's defaults: unigram, NFKC, unknown pieces": {},
    "as Llama 2's": LLAMA,
    "BPE with unknown pieces and the user's": {
        "model_type": "bpe",
        "user_defined_symbols": ["cat", "<left>", "\n", "Ａ"],
    },
    "unigram with bytes and the user's, folding case": {
        "byte_fallback": True,
        "normalization_rule_name": "nmt_nfkc_cf",
        "user_defined_symbols": ["cat", "<left>", "Ａ"],
        "add_dummy_prefix": False,
    },
    "pieces across spaces, which follow; another end": LLAMA
    | {"split_by_whitespace": False, "treat_whitespace_as_suffix": True, "eos_id": 7, "eos_piece": "<end>"},
}


def train_sentencepiece(folder, settings):
    lines = [line for text in mixed_documents(seed=2, size=60_000) for line in text.splitlines()]
    defaults = {"vocab_size": 5000, "hard_vocab_limit": False, "character_coverage": 0.98, "num_threads": 1}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(lines), model_prefix=folder / "sp", minloglevel=2, **defaults, **settings
    )
    return folder / "sp.model", sentencepiece.SentencePieceProcessor(str(folder / "sp.model"))


@pytest.mark.parametrize("settings", SENTENCEPIECE.values(), ids=SENTENCEPIECE)
def test_sentencepiece(braid, tmp_path, documents, settings):
    path, peer = train_sentencepiece(tmp_path, settings)
    flags = ["--tokenizer-type", "GPTSentencePieceTokenizer", "--tokenizer-model", path]
    assert_same_ids(braid, tmp_path, documents, peer.encode, peer.eos_id(), *flags)


@pytest.mark.parametrize("settings", [{}, LLAMA], ids=["unigram", "BPE"])
def test_sentencepiece_is_saved(braid, tmp_path, settings):
    path, peer = train_sentencepiece(tmp_path, settings)
    assert_saved(braid, tmp_path, peer.encode, "--tokenizer-model", path)


def test_a_template_may_spell_control_pieces(braid, own_python, tmp_path):
    path, peer = train_sentencepiece(tmp_path, LLAMA)
    chat = {"messages": [{"role": "user", "content": "the work"}, {"role": "assistant", "content": "the terms"}]}
    template = "{% for m in messages %}{{ bos_token ~ m.content ~ eos_token }}{% endfor %}"
    flags = ["--tokenizer-model", path, "--chat-template", template, "--data-path", write_lines(tmp_path / "a", [chat])]
    (row,) = braid.json_lines("peek", *flags, "--seq-length", 32, "--json")
    question, answer = (peer.encode(m["content"], add_bos=True, add_eos=True) for m in chat["messages"])
    assert row["input_ids"][: row["cu_seqlens"][1]] == question + answer
    assert [label for label, learnt in zip(row["labels"], row["loss_mask"], strict=True) if learnt] == answer


def test_a_damaged_sentencepiece_model_never_crashes(braid, tmp_path):
    path, _ = train_sentencepiece(tmp_path, {})
    whole = path.read_bytes()
    flags = ["--input", write_lines(tmp_path / "a", [{"text": SAMPLE}]), "--output-prefix", tmp_path / "out"]
    for size in (0, 1, 1000, len(whole) - 1000):
        path.write_bytes(whole[:size])
        assert "not a whole SentencePiece model" in braid.refused("prepare", *flags, "--tokenizer-model", path)
    middle = len(whole) // 4  # inside the character map
    path.write_bytes(whole[:middle] + b"\x7f" * middle + whole[2 * middle :])
    braid("prepare", *flags, "--tokenizer-model", path)


@pytest.fixture(scope="module")
def gpt2_files():
    return [hf_hub_download("openai-community/gpt2", name) for name in ("vocab.json", "merges.txt")]


def test_gpt2(braid, tmp_path, documents, gpt2_files):
    peer = ByteLevelBPETokenizer(*gpt2_files)
    peer.add_special_tokens(["<|endoftext|>", "<left>"])
    merges = tmp_path / "merges.txt"
    merges.write_bytes(Path(gpt2_files[1]).read_bytes().replace(b"\n", b"\r\n"))
    flags = ["--tokenizer-type", "GPT2BPETokenizer", "--vocab-file", gpt2_files[0], "--merge-file", merges]
    flags += ["--tokenizer-special-tokens", "<left>"]
    assert_same_ids(braid, tmp_path, documents, lambda text: peer.encode(text).ids, 50256, *flags)
    assert_saved(braid, tmp_path, lambda text: peer.encode(text).ids, *flags)


WORD = r"[^\r\n\p{L}\p{N}]?[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]%s[\p{Ll}\p{Lm}\p{Lo}\p{M}]%s"
PATTERNS = {
    "v1": r"[^\r\n\p{L}\p{N}]?+\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]++[\r\n]*|\s*[\r\n]|\s+(?!\S)|\s+",
    "v2": "|".join(
        [WORD % ("*", "+"), WORD % ("+", "*"), r"\p{N}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"]
    ),
}


@pytest.mark.parametrize(("pattern", "as_json"), [("v1", False), ("v2", True)])
def test_tiktoken(braid, tmp_path, documents, gpt2_files, pattern, as_json):
    byte_of = {character: byte for byte, character in bytes_to_unicode().items()}
    learnt = [bytes(map(byte_of.get, token)) for token in json.loads(Path(gpt2_files[0]).read_text())][256:20000]
    tokens = [*(bytes([byte]) for byte in range(256)), b"<s>", *learnt]  # an ordinary token may spell a special one
    coded = [base64.b64encode(token).decode() for token in tokens]
    entries = [{"rank": rank, "token_bytes": text, "token_str": None} for rank, text in enumerate(coded)]
    path = tmp_path / "ranks"
    path.write_text(json.dumps(entries) if as_json else "".join(f"{text} {rank}\n" for rank, text in enumerate(coded)))

    specials = ["<unk>", "<s>", "</s>", "<mask>", "<pad>", "<cls>", "<sep>", *(f"<SPECIAL_{i}>" for i in range(7, 10))]
    peer = tiktoken.Encoding(
        "peer",
        pat_str=PATTERNS[pattern],
        mergeable_ranks={token: rank for rank, token in enumerate(tokens[: 16384 - 10], 10)},
        special_tokens={token: number for number, token in enumerate(specials)},
    )
    flags = ["--tokenizer-type", "TikTokenizer", "--tokenizer-model", path, "--tiktoken-pattern", pattern]
    flags += ["--tiktoken-num-special-tokens", 10, "--vocab-size", 16384]
    assert_same_ids(braid, tmp_path, documents, lambda text: peer.encode(text, allowed_special="all"), 2, *flags)
    if as_json:
        assert_saved(braid, tmp_path, peer.encode, *flags)
        assert "cannot make 99999 ids" in braid.refused("peek", "--mock-data", *flags, "--vocab-size", 99999)
