"""A small model with every kind of layer, and the ways to lay it out over ranks."""

import itertools
import math
from typing import NamedTuple

import models
import pytest
from files import write_documents

SEGMENTS = ("M-G", "*EK", "+W", "CHE")
SIZES = (
    *("--v-head-dim", 16, "--qk-pos-emb-head-dim", 8, "--qk-head-dim", 8, "--kv-lora-rank", 16, "--o-lora-rank", 8),
    *("--csa-window-size", 9, "--hca-compress-ratio", 7, "--dsa-indexer-n-heads", 16, "--dsa-indexer-head-dim", 8),
    *("--dsa-indexer-topk", 5, "--mamba-head-dim", 16, "--mamba-state-dim", 8, "--mamba-num-groups", 2),
    *("--num-experts", 4, "--moe-ffn-hidden-size", 16, "--moe-shared-expert-intermediate-size", 16, "--qk-layernorm"),
    *("--moe-router-score-function", "sigmoid", "--moe-router-enable-expert-bias", "--moe-z-loss-coeff", 0.1),
    *("--moe-aux-loss-coeff", 1),  # large, so that a wrong weight would show in the norm
)
RUN = ("--sft", "--seq-length", 75, "--global-batch-size", 8, "--train-iters", 5, "--lr", 1e-3, "--split", "95,5,0")
COMPARED = ("lm_loss", "grad_norm", "mtp_loss", "load_balancing_loss", "z_loss", "validation_loss", "tokens_seen")


class Mode(NamedTuple):
    """Two ranks on one axis. Modes on the same axis exclude each other."""

    axis: str
    flags: tuple = ()


TENSOR, PIPELINE = ("--tensor-model-parallel-size", 2), ("--pipeline-model-parallel-size", 2)
MODES = {
    "data": Mode("data"),
    "optimiser": Mode("data", ("--use-distributed-optimizer",)),
    "fsdp": Mode("data", ("--use-megatron-fsdp",)),
    "tensor": Mode("tensor", TENSOR),
    "sequence": Mode("tensor", (*TENSOR, "--sequence-parallel")),
    "pipeline": Mode("pipeline", PIPELINE),
    "interleaved": Mode("pipeline", PIPELINE),
    "expert": Mode("expert", ("--expert-model-parallel-size", 2)),
    "chunkwise": Mode("context", ("--context-parallel-size", 2, "--linear-cp-mode", "chunkwise")),
    "headwise": Mode("context", ("--context-parallel-size", 2, "--linear-cp-mode", "headwise")),
}
PAIRS = [f"{a}+{b}" for a, b in itertools.combinations(MODES, 2) if MODES[a].axis != MODES[b].axis]


class Layout(NamedTuple):
    ranks: int
    flags: tuple
    pattern: str


def layout(name, segments=SEGMENTS, block="/*E"):
    """`name` joins modes with "+"; "one" is a single process. Experts reuse the ranks of a context or data axis."""
    modes = [] if name == "one" else name.split("+")
    axes = {MODES[mode].axis for mode in modes}
    reused = "expert" in axes and ("context" in axes or len(axes) > 3)
    bars = ("|", "|", "|") if "interleaved" in modes else ("", "|", "")
    pattern = "".join(segment + bar for segment, bar in zip(segments, (*bars, block), strict=True))
    return Layout(2 ** (len(axes) - reused), tuple(word for mode in modes for word in MODES[mode].flags), pattern)


def ragged_documents(folder):
    lengths = [3 + (17 * i * i + 5 * i) % 68 for i in range(120)]
    return write_documents(folder / "ragged.jsonl", models.documents(lengths))


def train(braid, folder, where, data, *more):
    """The metrics of a run saved in `folder`."""
    flags = (*models.flags(where.pattern, *SIZES), *where.flags, "--data-path", data, *RUN, "--threads", 1, *more)
    return models.train(braid, folder, *flags, ranks=where.ranks)


def assert_same_metrics(found, expected, keys=COMPARED):
    assert len(found) == len(expected)
    for line, wanted in zip(found, expected, strict=True):
        assert math.isfinite(line["grad_norm"])
        for key in keys:
            assert line.get(key, 0) == pytest.approx(wanted.get(key, 0), rel=1e-4), f"{key} at step {line['iteration']}"
