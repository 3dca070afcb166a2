"""Settings of Mamba-2, Nemotron-H and sliding windows that no golden model has, beside transformers, in and out."""

import pytest
import torch
from files import read_json, write_documents
from torch_scores import assert_braid_scores_as
from transformers import AutoConfig, AutoModelForCausalLM

IDS = [(7 * i * i + 3 * i) % 128 for i in range(90)]
SIZES = {"vocab_size": 128, "hidden_size": 32, "pad_token_id": None}
QWEN3 = SIZES | {
    "intermediate_size": 48,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 8,
    "use_sliding_window": True,
    "sliding_window": 7,
}
MAMBA2 = SIZES | {"num_hidden_layers": 2, "num_heads": 8, "head_dim": 8, "state_size": 8}


def assert_same_scores(braid, folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager").eval()
    assert_braid_scores_as(model, braid, folder.parent, ("--model", folder, "--fp32"), [IDS])


@pytest.mark.parametrize(
    ("model_type", "keys"),
    [
        ("qwen3", QWEN3 | {"max_window_layers": 1}),
        ("qwen3", QWEN3 | {"max_window_layers": 0}),
        ("qwen3", QWEN3 | {"layer_types": ["sliding_attention", "full_attention", "sliding_attention"]}),
        ("mamba2", MAMBA2 | {"n_groups": 4, "layer_norm_epsilon": 0.01}),
        ("mamba2", MAMBA2 | {"n_groups": 1, "use_bias": True, "use_conv_bias": False, "conv_kernel": 3}),
    ],
)
def test_a_model_from_transformers(braid, tmp_path, model_type, keys):
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **keys))
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.2 * torch.randn_like(weight)
    model.save_pretrained(tmp_path / "model")
    assert_same_scores(braid, tmp_path / "model")


COMMON = """--hidden-size 32 --vocab-size 128 --normalization RMSNorm --disable-bias-linear --num-attention-heads 4
    --group-query-attention --num-query-groups 2 --mamba-head-dim 8 --mamba-state-dim 8 --init-method-std 0.2"""
EXPERTS = """--num-experts 4 --moe-ffn-hidden-size 16 --moe-router-score-function sigmoid
    --moe-router-enable-expert-bias"""
ROTARY = "--swiglu --position-embedding-type rope --window-size 6,0 --window-attn-by-block"


@pytest.mark.parametrize(
    ("model_type", "pattern", "flags"),
    [
        ("mamba2", "MM", "--preset modern --mamba-dt-limit-min 0.02"),
        (
            "nemotron_h",
            "M*-ME",
            f"""--squared-relu --position-embedding-type none --mamba-num-groups 2 {EXPERTS} --moe-latent-size 8
            --moe-shared-expert-intermediate-size 24""",
        ),
        ("qwen3", "*-*-", f"{ROTARY} --qk-layernorm --window-attn-skip-freq [0,1]"),
        (
            "mimo_v2_flash",
            "*-*E",
            f"""{ROTARY} {EXPERTS} --window-attn-skip-freq [0,1] --window-num-query-groups 4 --window-rotary-base 100
            --window-softmax-type learnable --attention-value-head-dim 4 --attention-value-scale 0.5
            --rotary-percent 0.5""",
        ),
    ],
)
def test_a_model_from_flags(braid, tmp_path, model_type, pattern, flags):
    data = write_documents(tmp_path / "batch.jsonl", [IDS])
    run = ("--data-path", data, "--sft", "--seq-length", 96, "--train-iters", 2, "--lr", 1e-3)
    run += ("--save", tmp_path / "run")
    braid("train", "--hybrid-layer-pattern", pattern, *COMMON.split(), *flags.split(), *run)
    export = tmp_path / "run" / "hf"
    assert read_json(export / "config.json")["model_type"] == model_type
    assert_same_scores(braid, export)
