"""The flags of Megatron's example scripts train, with only their paths and sizes changed."""

import json
import re
import shlex
import string

import pytest
from files import DATA, read_json, read_lines

EXAMPLES = dict(re.findall(r"^\[(.*)\]\n((?:--.*\n)+)", (DATA / "megatron/examples.txt").read_text(), re.MULTILINE))
TOKENIZER = DATA / "megatron/data/tokenizer"
SIZES = """
--num-layers 2 --hidden-size 32 --ffn-hidden-size 32 --num-attention-heads 4 --num-query-groups 2 --kv-channels 8
--seq-length 16 --max-position-embeddings 16 --vocab-size 256 --micro-batch-size 1 --global-batch-size 4
--train-iters 4 --lr-decay-iters 4 --lr-warmup-iters 1 --train-samples 16 --lr-decay-samples 16 --lr-warmup-samples 4
--eval-iters 1 --num-experts 16 --moe-ffn-hidden-size 8 --moe-shared-expert-intermediate-size 8
--linear-key-head-dim 8 --linear-value-head-dim 8 --linear-num-key-heads 2 --linear-num-value-heads 2
--q-lora-rank 8 --kv-lora-rank 8 --qk-head-dim 8 --qk-pos-emb-head-dim 4 --v-head-dim 8
"""
CASES = {
    "ling_v3_tiny, pull request 6556": (2, "--hybrid-layer-pattern K-KE+E/+E --expert-model-parallel-size 2"),
    "mamba": (2, "--hybrid-layer-pattern M-*- --hidden-size 256 --tensor-model-parallel-size 2"),
    "mamba, core_r0.12.0": (1, "--num-layers 7 --hidden-size 256 --seq-length 4 --global-batch-size 8"),
    "gpt3": (
        4,
        "--tensor-model-parallel-size 2 --pipeline-model-parallel-size 2 --step-batch-size-schedule '0:2 64:4' "
        "--train-iters 40 --lr-decay-iters 40",  # until the loss scale has come down
    ),
    "mixtral": (4, "--pipeline-model-parallel-size 2 --expert-model-parallel-size 2"),
    "academic_paper_scripts/sc21": (2, ""),
    "llama, with DTYPE other than fp8": (2, ""),
    "megatron_fsdp/llama3, with DTYPE other than fp8": (2, ""),
    "megatron_fsdp/deepseek_v3, without --moe-router-force-load-balancing": (
        2,
        "--expert-model-parallel-size 2 --moe-layer-freq [0]+[1] --make-vocab-size-divisible-by 32",
    ),
}


def resized(words, sizes):
    """Gives new values to flags that are there, and adds none."""
    values = dict(zip(sizes[::2], sizes[1::2], strict=True))
    return [values.get(before, word) for before, word in zip(["", *words], words, strict=False)]


def gpt2_files(folder):
    model = read_json(TOKENIZER / "tokenizer.json")["model"]
    (folder / "vocab.json").write_text(json.dumps(model["vocab"]))
    (folder / "merges.txt").write_text("#version: 0.2\n" + "".join(f"{a} {b}\n" for a, b in model["merges"]))
    return {"VOCABULARY": folder / "vocab.json", "MERGES": folder / "merges.txt"}


@pytest.mark.parametrize("name", EXAMPLES)
def test_an_example_trains(braid, tmp_path, name):
    ranks, sizes = CASES[name]
    paths = {key: tmp_path / key.lower() for key in ("SAVE", "CACHE", "EVENTS")}
    paths |= {"DATA": DATA / "megatron/data/small_text_document", "PIECES": DATA / "megatron/pieces.model"}
    paths |= {"TOKENIZER": TOKENIZER} | gpt2_files(tmp_path)
    words = [string.Template(word).substitute(paths) for word in shlex.split(EXAMPLES[name])]
    flags = resized(words, shlex.split(SIZES + sizes))
    log = braid("train", *flags, "--metrics-file", tmp_path / "metrics.jsonl", "--threads", 1, ranks=ranks).stderr

    steps = read_lines(tmp_path / "metrics.jsonl")
    assert 0 < steps[-1]["lm_loss"] < 10 and steps[-1]["grad_norm"] > 0
    assert log.count("iteration        1/") == 1 and log.count("Ignored, since") == 1
    assert len(list(tmp_path.glob("events/events.out.tfevents.*"))) == ("--tensorboard-dir" in flags)
    if "--save" in flags:
        assert read_json(tmp_path / f"save/iter_{len(steps):07d}/trainer.json")["iteration"] == len(steps)
