"""Context parallelism: ranks that divide the tokens of each row give the numbers of one process."""

import models
import numpy as np
import pytest
from files import assert_gradients_match, gradient_errors, read_values, write_documents, write_lines

SIZES = """--num-attention-heads 6 --group-query-attention --num-query-groups 2 --kv-channels 8
    --kv-lora-rank 12 --qk-head-dim 8 --qk-pos-emb-head-dim 4 --v-head-dim 8
    --linear-num-key-heads 3 --linear-num-value-heads 3 --linear-key-head-dim 8 --linear-value-head-dim 8
    --mamba-num-heads 6 --mamba-head-dim 4 --mamba-state-dim 8 --mamba-num-groups 2
    --num-experts 4 --moe-ffn-hidden-size 8
    --o-lora-rank 8 --csa-window-size 9 --hca-compress-ratio 7
    --dsa-indexer-n-heads 16 --dsa-indexer-head-dim 8 --dsa-indexer-topk 5"""
ALL_LOSSES = """--moe-router-load-balancing-type aux_loss seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.1 0.2 0.3
    --moe-z-loss-coeff 0.01"""
STATISTICS = "--log-layer-statistics --log-max-attention-logit"
NOT_RESULTS = ("second", "memory", "flops", "mfu", "time")


def model(pattern, more=""):
    return models.flags(pattern, *SIZES.split(), *more.split())


def cut(ranks, mode="chunkwise"):
    return ("--context-parallel-size", ranks, "--linear-cp-mode", mode)


def slow_to_forget(braid, folder, flags):
    """Fresh heads forget within a few tokens, which would hide a state that is lost across a whole rank."""
    checkpoint = models.fresh_weights(braid, folder / "start", flags)
    models.edit_weights(checkpoint, lambda name, values: values - 6 if name.endswith("A_log") else None)
    return checkpoint


def scored(braid, folder, flags, *more, ranks=1):
    path = folder / "gradients.safetensors"
    *lines, _ = braid.json_lines("score", *flags, *more, "--grads", path, ranks=ranks)
    return lines, read_values(path)


def assert_same_scores(found, expected):
    for line, wanted in zip(found[0], expected[0], strict=True):
        assert line["logprobs"] == pytest.approx(wanted["logprobs"], abs=5e-5)
        assert line.get("routed_experts") == wanted.get("routed_experts")
    assert_gradients_match(found[1], expected[1], 1e-4)


def numbers(value, path=""):
    """A run's metrics, flattened, without those of speed and memory."""
    if isinstance(value, (int, float)):
        return {} if any(word in path for word in NOT_RESULTS) else {path: value}
    items = value.items() if isinstance(value, dict) else enumerate(value)
    return {name: number for key, item in items for name, number in numbers(item, f"{path}/{key}").items()}


def trained(braid, folder, *flags, ranks=1):
    return numbers(models.train(braid, folder, *flags, ranks=ranks))


def steps(folder, length, micro, longest=None):
    """Three steps of four rows of whole documents, so that most rows end in padding."""
    lengths = np.random.default_rng(1).integers(2, (longest or length) + 1, 40)
    data = write_documents(folder / "data.jsonl", models.documents(lengths))
    rows = ("--sft", "--seq-length", length, "--micro-batch-size", micro, "--global-batch-size", 4)
    validation = ("--split", "80,20,0", "--eval-interval", 3, "--eval-iters", 1)
    return ("--data-path", data, *rows, "--train-iters", 3, *validation)


CUTS = {
    "the middle one of three documents lies across the cut": (2, [20, 70, 38]),
    "one document crosses three cuts, the first of them a token after its start": (4, [63, 190, 3]),
    "borders fall on the cuts, and a document fills a rank": (4, [64, 64, 63, 1, 9]),
}


@pytest.mark.parametrize("mode", ["chunkwise", "headwise"])
@pytest.mark.parametrize("case", CUTS)
def test_where_a_row_is_cut_changes_no_score_or_gradient(braid, device, tmp_path, mode, case):
    """With four ranks, runs of heads cut the groups, and the delta rules have a rank to spare."""
    ranks, lengths = CUTS[case]
    data = write_documents(tmp_path / "data.jsonl", models.documents(lengths))
    checkpoint = slow_to_forget(braid, tmp_path, model("MGK*+/G"))
    flags = ("--model", checkpoint, "--fp32", "--threads", 1, "--device", device, "--data-path", data)
    assert_same_scores(scored(braid, tmp_path, flags, *cut(ranks, mode), ranks=ranks), scored(braid, tmp_path, flags))


RUNS = {
    "every kind, with rows that the cuts fall inside": (
        *("MGK*+E/GE/GE", f"{ALL_LOSSES} {STATISTICS}"),
        *(3, "chunkwise", 50, 2),
    ),
    "the same by heads, with ranks to spare": ("MGK*+E/GE", f"{ALL_LOSSES} {STATISTICS}", 4, "headwise", 37, 2),
    "windows, sinks, dropout and clipped logits": (
        "*+-",
        "--window-size 6,0 --softmax-type learnable --attention-dropout 0.2 --hidden-dropout 0.2 --qk-clip "
        "--qk-clip-threshold 2 --attention-output-gate",
        *(2, "chunkwise", 45, 1),
    ),
    "a rank has fewer tokens than a convolution reaches": (
        *("MKE", f"--linear-conv-kernel-dim 6 {ALL_LOSSES} {STATISTICS}"),
        *(4, "chunkwise", 7, 1),
    ),
    "whole rows and pieces of rows on one rank, recomputed": (
        *("GEM*", f"{ALL_LOSSES} {STATISTICS} --recompute-granularity full"),
        *(3, "chunkwise", 23, 4),
    ),
    "parts recomputed by heads": (
        *("G+", "--recompute-granularity selective --recompute-modules gdn core_attn mla_up_proj"),
        *(2, "headwise", 33, 1),
    ),
    "DeepSeek-V4": (
        *("WCHE", "--enable-hyper-connections --moe-n-hash-layers 4 --attention-dropout 0.2"),
        *(4, "chunkwise", 61, 1),
    ),
}


@pytest.mark.parametrize("case", RUNS)
def test_training_logs_the_numbers_of_one_process(braid, device, tmp_path, case):
    pattern, more, ranks, mode, length, micro = RUNS[case]
    flags = (*model(pattern, more), *steps(tmp_path, length, micro), "--fp32", "--device", device, "--threads", 1)
    expected = trained(braid, tmp_path / "one", *flags)
    found = trained(braid, tmp_path / "cut", *flags, *cut(ranks, mode), ranks=ranks)
    assert found == pytest.approx(expected, rel=1e-4)


def test_the_global_balance_loss_takes_the_micro_batches_of_all_data_ranks_as_one(braid, device, tmp_path):
    losses = "--moe-router-load-balancing-type seq_aux_loss global_aux_loss --moe-aux-loss-coeff 0.2 3"
    flags = (*model("E-E", losses), "--fp32", "--device", device, "--threads", 1)
    expected = trained(braid, tmp_path / "one", *flags, *steps(tmp_path, 25, 2))
    found = trained(braid, tmp_path / "cut", *flags, *steps(tmp_path, 25, 1), *cut(2), ranks=4)
    assert found == pytest.approx(expected, rel=1e-4)


def test_tensor_ranks_count_the_routers_losses_once(braid, device, tmp_path):
    """The row's 29 tokens are padded for both axes."""
    flags = (*model("*E", ALL_LOSSES), *steps(tmp_path, 29, 1), "--fp32", "--device", device, "--threads", 1)
    layout = (*cut(2), "--tensor-model-parallel-size", 2, "--sequence-parallel")
    expected = trained(braid, tmp_path / "one", *flags)
    assert trained(braid, tmp_path / "cut", *flags, *layout, ranks=4) == pytest.approx(expected, rel=1e-4)


def test_routes_are_replayed_and_returned_with_their_tokens(braid, device, tmp_path):
    generator = np.random.default_rng(2)
    records = [{"input_ids": ids} for ids in models.documents([30, 50, 41])]
    for record in records[1:]:
        record["routed_experts"] = [[generator.permutation(4)[:2].tolist() for _ in "EE"] for _ in record["input_ids"]]
    data = write_lines(tmp_path / "data.jsonl", records)
    flags = (*model("EGE"), "--fp32", "--device", device, "--data-path", data, "--return-routed-experts")
    found = scored(braid, tmp_path, flags, *cut(3), ranks=3)
    assert [line["routed_experts"] for line in found[0][1:]] == [record["routed_experts"] for record in records[1:]]
    assert_same_scores(found, scored(braid, tmp_path, flags))


TUNED = """--hidden-size 256 --num-attention-heads 6 --kv-channels 128 --qk-head-dim 128 --qk-pos-emb-head-dim 64
    --v-head-dim 128 --linear-key-head-dim 128 --linear-value-head-dim 128 --mamba-head-dim 64 --mamba-state-dim 128
    --init-method-std 0.03"""


@pytest.mark.parametrize("mode", ["chunkwise", "headwise"])
def test_at_tuned_head_sizes_a_cut_errs_little_more_than_bf16_does(braid, device, tmp_path, mode):
    if device == "cpu":
        pytest.skip("only a GPU has 16-bit activations")
    data = write_documents(tmp_path / "data.jsonl", models.documents([150, 700, 170]))
    checkpoint = slow_to_forget(braid, tmp_path, model("MGK*+", TUNED))
    flags = ("--model", checkpoint, "--device", device, "--data-path", data, "--seq-length", 1024)
    exact = scored(braid, tmp_path, flags, "--fp32")[1]
    alone = gradient_errors(scored(braid, tmp_path, flags, "--bf16")[1], exact)
    found = gradient_errors(scored(braid, tmp_path, flags, "--bf16", *cut(3, mode), ranks=3)[1], exact)
    assert not {name: error for name, error in found.items() if not error <= 2 * max(alone.values())}


@pytest.mark.parametrize(
    ("symbol", "mode"), [*((symbol, "chunkwise") for symbol in "MGK*+C"), *((symbol, "headwise") for symbol in "MK")]
)
def test_a_rank_keeps_about_its_share_of_a_layer(braid, symbol, mode):
    """C also keeps the whole row's entries and shared keys."""

    def bytes_of_a_layer(ranks):
        flags = ("--preset", "modern", "--device", "cpu", "--threads", 1, "--micro-batch-size", 8, *cut(ranks, mode))
        few, more = (models.planned_bytes(braid, *flags, "--hybrid-layer-pattern", symbol * n) for n in (2, 3))
        return more - few

    assert 0 < 4 * bytes_of_a_layer(4) / bytes_of_a_layer(1) < (1.4 if symbol == "C" else 1.15)
