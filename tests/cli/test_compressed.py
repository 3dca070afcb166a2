"""DeepSeek-V4's attention layers and hyper-connections, in models made from flags."""

import models
import numpy as np
import pytest
from files import assert_gradients_match, read_tensors, read_values

SIZES = (
    *("--v-head-dim", 16, "--qk-pos-emb-head-dim", 8, "--o-lora-rank", 8, "--csa-window-size", 9),
    *("--hca-compress-ratio", 7, "--dsa-indexer-n-heads", 16, "--dsa-indexer-head-dim", 8, "--dsa-indexer-topk", 5),
)
STREAMS = ("--enable-hyper-connections", "--num-residual-streams", 3)
STEPS = ("--mock-data", "--seq-length", 200, "--global-batch-size", 2, "--train-iters", 2, "--eval-iters", 0)


def model(pattern, *more):
    return models.flags(pattern, *SIZES, *more)


@pytest.mark.parametrize(("pattern", "more"), [("W-C-H-", ()), ("GC*H-", STREAMS)])
def test_packed_documents_match_their_runs_alone(braid, device, tmp_path, pattern, more):
    flags = model(pattern, *more, "--device", device, "--fp32")
    models.assert_packing_changes_nothing(braid, tmp_path, flags, models.documents([45, 3, 70, 7, 2, 29]))


@pytest.mark.parametrize("precision", ["--fp32", "--bf16"])
def test_rewriting_a_document_or_a_tail_changes_no_other_bit(braid, device, tmp_path, precision):
    """The tail starts inside an entry of both ratios."""
    flags = model("W-C-H-", *STREAMS, "--device", device, precision)
    first, second, third = models.documents([45, 70, 50])
    other_first, _, other_third = models.documents([45, 70, 50], seed=1)
    before, _ = models.score(braid, tmp_path, flags, [first, second, third])
    after, _ = models.score(braid, tmp_path, flags, [other_first, second, third[:31] + other_third[31:]])
    assert after[1] == before[1]
    assert after[2][:30] == before[2][:30]
    assert after[2][31:] != before[2][31:]


@pytest.mark.parametrize("slots", [2, 9], ids=["slots are reused", "the prompts together exceed a cache"])
def test_decoding_agrees_with_scoring(braid, device, tmp_path, slots):
    """Prompts end before, at and after the end of an entry, and every ring wraps round."""
    checkpoint = models.fresh_weights(braid, tmp_path / "run", model("W-C-H-", *STREAMS))
    flags = ("--model", checkpoint, "--device", device, "--fp32")
    prompts = models.documents([30, 1, 28, 6, 3, 27, 29, 20, 21])
    models.assert_decoding_matches_scoring(braid, tmp_path, flags, prompts, 40, "--max-batch-size", slots)


@pytest.mark.parametrize(
    "recompute",
    [
        ("full",),
        ("full", "--recompute-num-layers", 4),
        ("selective", "--recompute-modules", "mhc"),
        ("selective", "--recompute-modules", "core_attn", "mla_up_proj", "layernorm"),
    ],
)
def test_recomputation_and_threads_change_no_bit(braid, device, tmp_path, recompute):
    run = (*model("W-C-H-", *STREAMS, "--hidden-dropout", 0.1, "--attention-dropout", 0.1), *STEPS, "--device", device)
    models.train(braid, tmp_path / "stored", *run, "--threads", 2)
    models.train(braid, tmp_path / "again", *run, "--threads", 1, "--recompute-granularity", *recompute)
    assert read_tensors(tmp_path / "again/hf") == read_tensors(tmp_path / "stored/hf")
    assert models.planned_bytes(braid, *run, "--recompute-granularity", *recompute) < models.planned_bytes(braid, *run)


def test_training_changes_every_tensor_but_the_indexers(braid, device, tmp_path):
    start = read_values(models.fresh_weights(braid, tmp_path / "start", model("C-", *STREAMS), "--device", device))
    models.train(braid, tmp_path / "run", *model("C-", *STREAMS), *STEPS, "--device", device, "--weight-decay", 0.5)
    end = read_values(tmp_path / "run/iter_0000002")
    unchanged = {name for name in start if np.array_equal(start[name], end[name])}
    assert unchanged == {name for name in start if ".indexer." in name} != set()


@pytest.mark.parametrize("residual", [(), ("--fp32-residual-connection",)])
def test_every_gradient_at_a_real_head_size(braid, device, tmp_path, residual):
    """Against the CPU's fp32 arithmetic. A GPU is compared on weights that are rounded alike, since their rounding
    alone moves a hyper-connection's scale gradient by 3%. The indexer keeps every entry, so no choice changes."""
    shape = ("--v-head-dim", 512, "--qk-pos-emb-head-dim", 64, "--dsa-indexer-head-dim", 128, "--dsa-indexer-topk", 64)
    flags = models.flags("W-C-H-", *shape, "--init-method-std", 0.03, "--enable-hyper-connections", hidden=256)
    checkpoint = models.fresh_weights(braid, tmp_path / "run", flags)
    ids = models.documents([150, 1, 41])
    for precision, tolerance in [("--fp32", 2e-4), ("--fp16", 1e-2), ("--bf16", 6e-2)]:
        reference = ("--model", checkpoint, "--device", "cpu", "--fp32" if device == "cpu" else precision)
        _, expected = models.gradients(braid, tmp_path, reference, ids)
        flags = ("--model", checkpoint, "--device", device, precision, *residual)
        assert_gradients_match(models.gradients(braid, tmp_path, flags, ids)[1], expected, tolerance)


def test_flops_are_megatrons(braid):
    h, n, d, rq, og, ro, w, ni, di, k, length = 32, 2, 16, 8, 2, 8, 9, 16, 8, 5, 128
    base = rq * (h + n * d + 1) + h * d + d + n * d * ro + og * ro * h + 2 * n * w * d
    chosen = k * (1 - 2 * k / length)
    counts = {
        "W": (2 * base, 0),
        "H": (2 * (base + 2 * h * d), 2 * n * d / 7),
        "C": (2 * (base + 4 * h * d + 2 * n * chosen * d + 4 * h * di + rq * ni * di + h * ni), 2 * ni * di / 4),
    }
    run = ("--vocab-size", 128, "--seq-length", length, "--global-batch-size", 1)
    for symbol, (per_token, per_pair) in counts.items():
        plan = braid.plan(*model(symbol, *STREAMS), *run)
        assert plan["flops_per_step"] == round(3 * ((per_token + 2 * h * 128) * length + per_pair * length**2))


def test_memory_grows_as_the_tokens_do(braid):
    def planned(length):
        run = ("--vocab-size", 128, "--seq-length", length, "--micro-batch-size", 1, "--device", "cpu")
        return braid.plan(*model("WCH", *STREAMS), *run)["peak_memory_bytes"]

    assert planned(1 << 18) < 8.1 * planned(1 << 15)


@pytest.mark.parametrize(
    ("pattern", "flags", "message"),
    [
        ("W-", ("--num-residual-streams", 2), "--num-residual-streams needs --enable-hyper-connections"),
        ("W-", ("--o-groups", 3), "--o-groups is 3, which does not divide the 32 channels"),
        ("H-", ("--qk-pos-emb-head-dim", 18), "part of --v-head-dim, which is 16"),
        ("C-", ("--qk-pos-emb-head-dim", 10), "part of --dsa-indexer-head-dim, which is 8"),
        ("W-", ("--qk-pos-emb-head-dim", 7), "they turn in pairs"),
    ],
)
def test_refusals(braid, pattern, flags, message):
    assert message in braid.refused("plan", *model(pattern, *flags), "--vocab-size", 128)
