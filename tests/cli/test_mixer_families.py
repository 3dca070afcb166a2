"""The keys of mamba2, nemotron_h, mimo_v2_flash and qwen3's windows: other spellings, and what is refused."""

import numpy as np
import pytest
from family_models import copy_model
from files import DATA, Stored, read_tensors, write_documents

ABSENT = ...  # to copy_model


def score(braid, model, *flags):
    data = write_documents(model / "batch.jsonl", np.random.default_rng(0).integers(256, size=(2, 80)))
    *lines, summary = braid.json_lines("score", "--model", model, "--data-path", data, "--fp32", *flags)
    return np.concatenate([line["logprobs"] for line in lines]), summary


MIMO_AUTHORS = {
    **dict.fromkeys(("layer_types", "mlp_layer_types", "rope_parameters", "rms_norm_eps"), ABSENT),
    "hybrid_layer_pattern": [0, 1, 1, 0],
    "moe_layer_freq": [0, 1, 1, 1],
    "rope_theta": 5000,
    "swa_rope_theta": 100,
    "partial_rotary_factor": 0.334,
    "layernorm_epsilon": 1e-5,
    "swa_num_key_value_heads": 4,
    "swa_num_attention_heads": 4,
    "swa_head_dim": 32,
    "swa_v_head_dim": 16,
    "add_swa_attention_sink_bias": True,
    "add_full_attention_sink_bias": False,
    "routed_scaling_factor": None,
    "n_shared_experts": None,
}
NEMOTRON_AUTHORS = {
    **dict.fromkeys(("layers_block_type", "n_groups", "time_step_limit", "head_dim"), ABSENT),
    "hybrid_override_pattern": "M-M*-M-",
    "mamba_n_groups": 4,
    "mamba_dt_limit": [0.0, float("inf")],
    "attention_head_dim": 16,
    "rope_theta": 10000,
}
OLDER_NAMES = ["mamba", "mlp", "mamba", "attention", "mlp", "mamba", "mlp"]


@pytest.mark.parametrize(
    ("name", "one", "other"),
    [
        ("nemotron_h", {}, NEMOTRON_AUTHORS),
        ("nemotron_h", {}, {"layers_block_type": OLDER_NAMES}),
        ("nemotron_h_moe", {}, {"num_nextn_predict_layers": 1}),  # a count without tensors
        ("mimo_v2_flash", {}, MIMO_AUTHORS),
        ("mimo_v2_flash", {"attention_value_scale": 1}, {"attention_value_scale": None}),
        ("qwen3", {}, {"sliding_window": 4, "max_window_layers": 0, "layer_types": ABSENT}),
        (
            "qwen3",
            {},
            {"use_sliding_window": True, "sliding_window": None, "max_window_layers": 0, "layer_types": ABSENT},
        ),
    ],
)
def test_two_spellings_give_one_model(braid, tmp_path, name, one, other):
    first, second = copy_model(name, tmp_path / "one", **one), copy_model(name, tmp_path / "other", **other)
    assert np.array_equal(score(braid, first)[0], score(braid, second)[0])


@pytest.mark.parametrize("name", ["nemotron_h", "mamba2"])
def test_only_time_step_limit_clamps_the_step(braid, device, tmp_path, name):
    """Steps near 1e-5 stay so, whatever time_step_min says. With D at 0, the output is made of them alone."""
    tensors = read_tensors(DATA / "models" / name)
    for ending, value in ((".dt_bias", np.log(1e-5)), (".D", 0)):
        tensors |= {key: Stored.of(np.full(old.shape, value)) for key, old in tensors.items() if key.endswith(ending)}
    configs = {
        "free": {"time_step_min": 1e-12, "time_step_limit": ABSENT},
        "initialised": {"time_step_min": 0.001, "time_step_limit": ABSENT},
        "limited": {"time_step_min": 0.001, "time_step_limit": [0.001, {"__float__": "Infinity"}]},
    }
    free, initialised, limited = (
        score(braid, copy_model(name, tmp_path / label, tensors, **config), "--device", device)[0]
        for label, config in configs.items()
    )
    assert np.array_equal(free, initialised)
    assert np.abs(free - limited).max() > 1e-2


def random_like(tensors, old, new):
    random = np.random.default_rng(len(new))
    shapes = {key.replace(old, new): tensor.shape for key, tensor in tensors.items() if key.startswith(old)}
    return {key: Stored.of(random.normal(0, 0.2, shape)) for key, shape in shapes.items()}


def depth_tensors(first, last):
    norm = Stored.of(np.linspace(0.5, 1.5, 32))
    joining = Stored.of(np.random.default_rng(0).normal(0, 0.2, (32, 64)))
    return {
        f"{first}enorm.weight": norm,
        f"{first}hnorm.weight": norm,
        f"{first}eh_proj.weight": joining,
        f"{last}final_layernorm.weight": norm,
    }


def nemotron_depth(tensors, depth):
    first, last = f"mtp.layers.{2 * depth}.", f"mtp.layers.{2 * depth + 1}."
    attention, experts = "backbone.layers.3.", "backbone.layers.4."
    return depth_tensors(first, last) | random_like(tensors, attention, first) | random_like(tensors, experts, last)


def mimo_depth(tensors, depth):
    prefix = f"model.mtp.layers.{depth}."
    parts = {
        "1.self_attn.": "self_attn.",
        "1.input_layernorm.": "input_layernorm.",
        "0.mlp.": "mlp.",
        "0.post_attention_layernorm.": "pre_mlp_layernorm.",
    }
    added = depth_tensors(prefix, prefix)
    for old, new in parts.items():
        added |= random_like(tensors, f"model.layers.{old}", prefix + new)
    return added


@pytest.mark.parametrize(("name", "make_depth"), [("nemotron_h_moe", nemotron_depth), ("mimo_v2_flash", mimo_depth)])
def test_mtp_tensors_are_trained_and_saved_under_their_names(braid, tmp_path, name, make_depth):
    decoder = read_tensors(DATA / "models" / name)
    depths = make_depth(decoder, 0) | make_depth(decoder, 1)
    model = copy_model(name, tmp_path / "model", decoder | depths)
    assert len(score(braid, model)[1]["mtp_loss"]) == 2

    braid("convert", "--model", model, "--output", tmp_path / "copy", "--to", "hf")
    assert read_tensors(tmp_path / "copy") == decoder | depths
    run = ("--data-path", model / "batch.jsonl", "--sft", "--seq-length", 160, "--train-iters", 1, "--lr", 0.01)
    braid("train", "--model", model, *run, "--save", tmp_path / "run")
    trained = read_tensors(tmp_path / "run" / "hf")
    assert trained.keys() == (decoder | depths).keys()
    routed = ("experts.", "e_score_correction_bias")  # which a step need not change
    assert all(trained[key] != old for key, old in depths.items() if not any(part in key for part in routed))


@pytest.mark.parametrize(
    ("name", "changes", "key"),
    [
        ("mamba2", {"hidden_act": "gelu"}, "hidden_act"),
        ("mamba2", {"expand": 2}, "expand"),
        ("mamba2", {"time_step_limit": [0.1]}, "time_step_limit"),
        ("mamba2", {"time_step_limit": [None, "x"]}, "time_step_limit"),
        ("mamba2", {"time_step_limit": [0, 0]}, "time_step_limit"),
        ("mamba2", {"use_conv_bias": False}, "conv1d.bias"),
        ("nemotron_h", {"mlp_hidden_act": "silu"}, "mlp_hidden_act"),
        ("nemotron_h", {"mamba_hidden_act": "gelu"}, "mamba_hidden_act"),
        ("nemotron_h", {"sliding_window": 16}, "sliding_window"),
        ("nemotron_h", {"layers_block_type": ["mamba", None]}, "layers_block_type"),
        ("nemotron_h", {"layers_block_type": ABSENT, "hybrid_override_pattern": "MG"}, "hybrid_override_pattern"),
        ("nemotron_h_moe", {"mlp_bias": True}, "mlp_bias"),
        ("mimo_v2_flash", {"swa_head_dim": 16}, "swa_head_dim"),
        ("mimo_v2_flash", {"rope_parameters": {"sliding_attention": {"partial_rotary_factor": 1}}}, "partial_rotary"),
        ("mimo_v2_flash", {"rope_parameters": {"full_attention": {"rope_type": "yarn"}}}, "rope_type"),
        ("mimo_v2_flash", {"layer_types": ABSENT}, "layer_types"),
        ("mimo_v2_flash", {"sliding_window": 0}, "sliding_window"),
        ("mimo_v2_flash", {"n_shared_experts": 1}, "n_shared_experts"),
        ("qwen3", {"num_hidden_layers": 1, "layer_types": ["sliding_attention"]}, "use_sliding_window"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(braid, tmp_path, name, changes, key):
    model = copy_model(name, tmp_path / "model", **changes)
    assert key in braid.refused("convert", "--model", model, "--output", tmp_path / "out", "--to", "hf")
