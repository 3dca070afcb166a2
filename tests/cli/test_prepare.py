"""braid prepare, against files that Megatron's preprocess_data.py wrote."""

import gzip
import json
import resource
import subprocess
from pathlib import Path

import pytest
from files import read_indexed
from megatron import MEGATRON

DATA = MEGATRON / "data"
TOKENIZERS = {
    "small": ["--tokenizer-type", "NullTokenizer", "--vocab-size", 128],
    "wide": ["--tokenizer-type", "NullTokenizer", "--vocab-size", 70000],
    "prose": ["--tokenizer-type", "HuggingFaceTokenizer", "--tokenizer-model", DATA / "tokenizer"],
}


def assert_equals_megatrons(prefix, name):
    for ending in ["_text_document.bin", "_text_document.idx"]:
        assert Path(f"{prefix}{ending}").read_bytes() == (DATA / f"{name}{ending}").read_bytes()


@pytest.mark.parametrize("workers", [1, 3])
@pytest.mark.parametrize("name", TOKENIZERS)
def test_bytes_equal_megatrons(braid, tmp_path, name, workers):
    flags = ["--output-prefix", tmp_path / "new/p", "--append-eod", "--workers", workers, *TOKENIZERS[name]]
    result = braid("prepare", "--input", DATA / f"{name}.jsonl", *flags)
    assert result.stdout == f"{tmp_path}/new/p_text_document\n"
    assert_equals_megatrons(tmp_path / "new/p", name)


def test_a_file_saved_on_windows_and_compressed_gives_the_same_bytes(braid, tmp_path):
    text = (DATA / "prose.jsonl").read_text("utf-8").rstrip().replace("\n", "\r\n\r\n")
    (tmp_path / "in.jsonl.gz").write_bytes(gzip.compress(text.encode("utf-16")))
    flags = ["--output-prefix", tmp_path / "p", "--append-eod", "--model", DATA / "tokenizer"]
    braid("prepare", "--input", tmp_path / "in.jsonl.gz", *flags)
    assert_equals_megatrons(tmp_path / "p", "prose")


def test_each_key_gets_a_pair_and_a_list_is_several_sequences(braid, tmp_path):
    lines = [{"q": "a", "r": ["b", "", "cd"]}, {"q": "", "r": "e"}]
    flags = ["--output-prefix", tmp_path / "p", "--json-keys", "q", "r", "--append-eod"]
    braid("prepare", "--input", "/dev/stdin", *flags, stdin="\n".join(map(json.dumps, lines)))
    assert read_indexed(tmp_path / "p_q_document") == ([[97, 0]], [0, 1, 1])
    assert read_indexed(tmp_path / "p_r_document") == ([[98], [99, 100, 0], [101, 0]], [0, 2, 3])


@pytest.mark.parametrize(("flags", "expected"), [([], [[0, 1]]), (["--tokenizer-hf-no-include-special-tokens"], [[1]])])
def test_a_bos_can_be_left_out(braid, tmp_path, flags, expected):
    tokenizer = json.loads((DATA / "tokenizer/tokenizer.json").read_text("utf-8"))
    tokenizer["model"] |= {"vocab": {"<s>": 0, "a": 1}, "merges": []}
    tokenizer["added_tokens"] = []
    tokenizer["post_processor"] = {
        "type": "TemplateProcessing",
        "single": [{"SpecialToken": {"id": "<s>", "type_id": 0}}, {"Sequence": {"id": "A", "type_id": 0}}],
        "special_tokens": {"<s>": {"id": "<s>", "ids": [0]}},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(tokenizer))
    flags = ["--output-prefix", tmp_path / "p", "--tokenizer-model", tmp_path, *flags]
    braid("prepare", "--input", "/dev/stdin", *flags, stdin='{"text": "a"}')
    assert read_indexed(tmp_path / "p_text_document")[0] == expected


@pytest.mark.parametrize(
    ("text", "words"),
    [
        ('{"text": "a"}\n{"text": \n', "/dev/stdin:2"),
        ('{"prompt": "a", "completion": "b"}\n', "--json-keys"),
        ("", "no text"),
    ],
)
def test_a_failure_leaves_no_file(braid, tmp_path, text, words):
    assert words in braid.refused("prepare", "--input", "/dev/stdin", "--output-prefix", tmp_path / "p", stdin=text)
    assert not list(tmp_path.iterdir())


def test_a_corpus_three_times_the_memory_limit(braid, tmp_path):
    braid.needs_true_memory()
    limit = 32 << 20
    line = b"The old river holds the rope. " * 1000 + b"\n"
    lines = 3 * limit // len(line)
    (tmp_path / "big.txt.gz").write_bytes(gzip.compress(line * lines, 1))

    def run(*arguments):
        return subprocess.run(
            [braid.path, *arguments, "--threads", "2"],
            preexec_fn=lambda: resource.setrlimit(resource.RLIMIT_DATA, (limit, limit)),
            env={"OMP_STACKSIZE": "1M", "OMP_WAIT_POLICY": "passive"},
            stdout=subprocess.PIPE,
            check=True,
        ).stdout

    run("prepare", "--input", tmp_path / "big.txt.gz", "--output-prefix", tmp_path / "p")
    assert (tmp_path / "p_text_document.bin").stat().st_size == 2 * lines * len(line)
    (tmp_path / "p_text_document.bin").unlink()

    flags = ["--preset", "modern", "--hybrid-layer-pattern", "*-", "--train-iters", "1", "--rows", "1", "--json"]
    row = json.loads(run("peek", "--data-path", tmp_path / "big.txt.gz", "--data-cache-path", tmp_path, *flags))
    assert bytes(row["input_ids"]) in 2 * line
    next(tmp_path.glob("*.tokens")).unlink()
