"""Flags as Megatron's scripts write them, alone and beside presets and loaded models."""

import re

import models
import pytest
from conftest import ROOT
from files import DATA, read_values

LLAMA = DATA / "models/llama"
LING = """
--hybrid-layer-pattern K-KEKE+EKEKEKE+EKEKEKE+EKEKEKE+EKEKEKE+EKEKEKE+E/+E --mtp-num-layers 1
--mtp-loss-scaling-factor 0.1 --hidden-size 1536 --ffn-hidden-size 4608 --num-attention-heads 16 --kv-channels 128
--vocab-size 157184 --normalization RMSNorm --norm-epsilon 1e-6 --swiglu --disable-bias-linear
--untie-embeddings-and-output-weights --position-embedding-type rope --rotary-base 6000000 --rotary-percent 0.5
--linear-conv-kernel-dim 4 --linear-key-head-dim 128 --linear-value-head-dim 128 --linear-num-key-heads 16
--linear-num-value-heads 16 --kda-safe-gate --kda-lower-bound -5.0 --multi-latent-attention --q-lora-rank 256
--kv-lora-rank 512 --qk-head-dim 128 --qk-pos-emb-head-dim 64 --v-head-dim 128 --qk-layernorm --attention-output-gate
--gated-attention-proj-granularity headwise --num-experts 128 --moe-router-topk 8 --moe-ffn-hidden-size 512
--moe-shared-expert-intermediate-size 512 --moe-router-score-function sigmoid --moe-router-dtype fp32
--moe-router-topk-scaling-factor 2.5 --moe-router-num-groups 8 --moe-router-group-topk 4
--moe-router-enable-expert-bias --moe-router-bias-update-rate 0.0 --moe-router-load-balancing-type none
--moe-z-loss-coeff 2.9e-6 --bf16 --lr 1e-4 --min-lr 1e-4 --lr-decay-style constant --weight-decay 0.1 --clip-grad 1.0
--micro-batch-size 1 --global-batch-size 8 --expert-model-parallel-size 1 --context-parallel-size 1
--linear-cp-mode headwise --recompute-granularity full --recompute-method uniform --recompute-num-layers 1
--use-distributed-optimizer --overlap-grad-reduce --ckpt-format torch_dist --log-throughput
"""
# The patterns that Megatron's example has, where it once had shares.
MAMBA_800M = "M-M-M--M-*M-M-M-M--*M-M-M-M-*M--M-M-M-*M-M--M-M-"
MAMBA_8B = "M-M-M--M-M*-M-M-M-M--M*-M-M-M-M-M*--M-M-M-M-M*-M--M-M-M-"
GPT = ("--num-layers", 4, "--hidden-size", 16, "--num-attention-heads", 2)


def test_the_recipe_of_ling_is_the_preset_and_its_idle_flags_are_named(braid):
    recipe, preset = braid.plan(*LING.split()), braid.plan("--preset", "ling-v3-tiny", "--bf16")
    assert all(recipe[key] == preset[key] for key in ("tensors", "flops_per_step", "active_parameters"))
    assert "Without effect on this model: --kv-channels, --rotary-percent\n" in braid("plan", *LING.split()).stderr


@pytest.mark.parametrize("kind", ["tensor-model", "pipeline-model", "context", "expert-model", "expert-tensor"])
def test_a_parallel_size_must_be_one_in_one_process(braid, kind):
    flag = f"--{kind}-parallel-size"
    assert braid.plan(*models.flags("G-|*-", flag, 1)) == braid.plan(*models.flags("G-*-"))
    message = braid.refused("train", *models.flags("GE|*-", flag, 2), "--mock-data", "--train-iters", 1)
    assert f"{flag} is 2, but on 1 process it can only be 1" in message


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        ("--preset modern", "*-*-*-*-"),
        ("--num-experts 4", "*E*E*E*E"),
        ("--num-experts 4 --moe-layer-freq 3", "*E*-*-*E"),
        ("--preset modern --moe-layer-freq [0]+[1]*3 --multi-latent-attention --mtp-num-layers 1", "+-+E+E+E/+E"),
        ("--experimental-attention-variant gdn --linear-attention-freq 2", "G-*-G-*-"),
        ("--preset modern --experimental-attention-variant kda --linear-attention-freq [0,1,1,0]", "*-K-K-*-"),
    ],
)
def test_blocks_without_a_pattern(braid, flags, pattern):
    assert braid.plan(*GPT, *flags.split())["pattern"] == pattern


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ((*GPT, "--moe-layer-freq", 2), "needs --num-experts"),
        ((*GPT, "--num-experts", 4, "--moe-layer-freq", "[0,1]"), "needs entry 3"),
        ((*GPT, "--linear-attention-freq", 2), "need each other"),
        (("--model", DATA / "models/qwen3_next", "--mtp-num-layers", 1), "no weights for multi-token prediction"),
    ],
)
def test_refusals(braid, flags, words):
    assert words in braid.refused("plan", *flags)


def test_learned_positions_need_no_length(braid):
    assert braid.plan(*GPT)["options"]["max-position-embeddings"] == 4096


def test_a_preset_yields(braid):
    """To another activation, to a pattern without MLA, and to fewer learned positions than its rows have."""
    assert not braid.plan(*models.flags("-", "--squared-relu"))["options"]["swiglu"]
    assert braid.plan("--preset", "ling-v3-tiny", "--hybrid-layer-pattern", "K-KE")["pattern"] == "K-KE"
    short = models.flags("*-", "--position-embedding-type", "learned_absolute", "--max-position-embeddings", 20)
    assert braid.plan(*short) == braid.plan(*short, "--seq-length", 20)


def test_a_flag_of_mla_is_harmless_beside_a_model_without_it(braid):
    headwise = ("--gated-attention-proj-granularity", "headwise")
    assert braid.plan("--model", LLAMA, *headwise) == braid.plan("--model", LLAMA)


def test_mtp_that_is_switched_off_is_carried_only_if_loaded_and_is_never_active(braid, tmp_path):
    without = braid.plan(*models.flags("*E"))
    assert braid.plan(*models.flags("*E/*E", "--mtp-num-layers", 0)) == without
    start = models.fresh_weights(braid, tmp_path, models.flags("*E/*E"))
    used, carried = braid.plan("--model", start), braid.plan("--model", start, "--mtp-num-layers", 0)
    assert carried["parameters"] == used["parameters"] > without["parameters"]
    assert carried["active_parameters"] == without["active_parameters"] < used["active_parameters"]


def test_a_routers_linear_bias_starts_like_its_weight(braid, tmp_path):
    flags = ("--disable-bias-linear=false", "--num-experts", 512, "--moe-ffn-hidden-size", 1)
    weights = read_values(models.fresh_weights(braid, tmp_path, models.flags("E", *flags)))
    assert weights["decoder.layers.0.mlp.router.bias"].std() == pytest.approx(0.15, rel=0.15)


@pytest.mark.parametrize(
    ("flags", "pattern"),
    [
        ("--num-layers 48 --hybrid-attention-ratio 0.08 --hybrid-mlp-ratio 0.5", MAMBA_800M),
        ("--num-layers 56 --hybrid-attention-ratio 0.08 --hybrid-mlp-ratio 0.5", MAMBA_8B),
        ("--num-layers 3 --spec megatron.core.models.mamba.mamba_layer_specs mamba_stack_spec", "MMM"),
        ("--hybrid-override-pattern M*- --hybrid-attention-ratio 0.5", "M*-"),
        ("--encoder-num-layers 2 --linear-attention-type gated_delta_net --linear-attention-freq 2", "G-*-"),
    ],
)
def test_older_ways_to_state_the_layers(braid, flags, pattern):
    assert braid.plan("--preset", "modern", *flags.split())["pattern"] == pattern


def test_older_spellings_of_positions_and_padding(braid):
    older = braid.plan(*GPT, "--use-rotary-position-embeddings", "--no-position-embedding", "--no-pad-vocab-size")
    present = braid.plan(*GPT, "--position-embedding-type", "rope", "--make-vocab-size-divisible-by", 1)
    assert older["tensors"] == present["tensors"] != braid.plan(*GPT)["tensors"]


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        ("--fp8-format hybrid", "--fp8-format is not supported: braid computes in"),
        ("--moe-router-force-load-balancing", "--moe-router-force-load-balancing is not supported"),
        ("--moe-expert-capacity-factor 1.0", "--moe-expert-capacity-factor is not supported"),
        ("--glu-linear-offset 1.0", "--glu-linear-offset is not supported"),
        ("--batch-size 4", "--micro-batch-size"),
        ("--no-position-embedding", "--position-embedding-type rope or none"),
        ("--hybrid-attention-ratio 0.7 --hybrid-mlp-ratio 0.7", "at most 1"),
        ("--moe-groupd-gemm", "Did you mean --moe-grouped-gemm?"),
        ("--tensorbord-dir x", "Did you mean --tensorboard-dir?"),
    ],
)
def test_what_would_change_the_result_is_refused_by_name(braid, flags, words):
    assert words in braid.refused("plan", *GPT, *flags.split())


def test_a_refused_flag_may_ask_for_nothing_and_ignored_ones_share_a_line(braid):
    idle = ("--glu-linear-offset", "0.0", "--use-mup=false", "--use-flash-attn")
    idle += ("--tp-comm-overlap", "--tp-comm-overlap-cfg", "x")
    assert braid.plan(*GPT, *idle)["tensors"] == braid.plan(*GPT)["tensors"]
    listed = "implementation: --use-flash-attn, --tp-comm-overlap, --tp-comm-overlap-cfg\n"
    assert listed in braid("plan", *GPT, *idle).stderr


def test_torchrun_is_refused_with_the_command_to_use(braid):
    environment = {"TORCHELASTIC_RUN_ID": "none", "WORLD_SIZE": 4, "RANK": 0}
    assert "mpirun -np 4 braid" in braid.refused("plan", *GPT, env=environment)


def test_the_page_has_every_ignored_and_refused_flag_and_honours_no_other(braid):
    def rows(text, fate):
        return [line for line in text.split("\n") if line.startswith(f"| {fate} |")]

    page, table = (ROOT / "docs/megatron.md").read_text(), braid("flags", "--megatron").stdout
    for fate in ("ignored", "refused"):
        assert rows(page, fate) == rows(table, fate) != [], "end docs/megatron.md with: braid flags --megatron"
    documented, honoured = (set(re.findall("`--[^`]+`", str(rows(text, "honoured")))) for text in (page, table))
    assert documented and documented <= honoured


@pytest.mark.parametrize(
    ("older", "present"),
    [("--checkpoint-activations", ""), ("--activations-checkpoint-method block", "--recompute-method block")],
)
def test_older_spellings_of_recomputation(braid, older, present):
    variants = (older, f"--recompute-granularity full {present}", "")
    found, expected, without = (models.planned_bytes(braid, *GPT, *flags.split()) for flags in variants)
    assert found == expected < without
