"""Hugging Face families, in and out: MTP, the forms of experts, other spellings, and refusals."""

import re

import numpy as np
import pytest
from family_models import FAMILY_MODELS, SHORT_RUN, copy_model, export, golden_tensors, scores, train_family_model
from files import DATA, Stored, assert_gradients_match, read_json, read_tensors, read_values, write_lines
from models import flags, score, train

MODELS = DATA / "models"


def config_of(name):
    return read_json(MODELS / name / "config.json")


def pattern_of(braid, model, *more):
    return braid.plan("--model", model, *more)["pattern"]


@pytest.mark.parametrize("name", FAMILY_MODELS)
def test_a_model_from_flags_goes_out_as_its_family_and_comes_back(braid, tmp_path, name):
    checkpoint, output = train_family_model(braid, tmp_path / "run", name)
    model_type, pattern, _ = FAMILY_MODELS[name]
    assert read_json(output / "config.json")["model_type"] == model_type
    assert pattern_of(braid, output) == pattern_of(braid, output / "config.json") == pattern
    assert scores(braid, tmp_path, output) == pytest.approx(scores(braid, tmp_path, checkpoint), abs=2e-5)
    assert read_tensors(export(braid, output, tmp_path / "again")) == read_tensors(output)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("llama", "--hybrid-layer-pattern *-/*-"),  # no MTP is dropped to fit a family
        ("qwen3_5", "--hybrid-layer-pattern G-*-/G-"),
        ("qwen3_5", "--hybrid-layer-pattern G-*-/*-/*-"),  # Qwen's files have room for one depth
        ("qwen3_moe", "--hybrid-layer-pattern *EE"),
        ("qwen3_moe", "--moe-router-topk-scaling-factor 2"),
        ("deepseek_v3", "--mla-norm-epsilon 1e-5"),
        ("glm4_moe_lite", "--moe-shared-expert-intermediate-size 30"),  # not a whole number of experts
        ("deepseek_v3", "--moe-router-group-score-topk 1"),
        ("kimi_linear", "--kda-lower-bound -5"),
        ("bailing_hybrid", "--hybrid-layer-pattern K-+EKEKE"),
    ],
)
def test_a_model_that_nearly_fits_stays_braids(braid, tmp_path, name, change):
    _, pattern, more = FAMILY_MODELS[name]
    train(braid, tmp_path, *flags(pattern, *more.split(), *change.split()), *SHORT_RUN)
    assert read_json(tmp_path / "hf" / "config.json")["model_type"] == "braid"


MTP_PARTS = ("enorm", "hnorm", "eh_proj", "final_layernorm", "transformer_layer.layers.1.mlp.linear_fc2")
QWEN_MTP = "pre_fc_norm_embedding pre_fc_norm_hidden fc norm layers.0.mlp.{}down_proj"


@pytest.mark.parametrize(
    ("name", "depth", "prefix", "parts"),
    [
        ("mimo", 1, "model.mtp_layers.1.", "token_layernorm hidden_layernorm input_proj final_layernorm mlp.down_proj"),
        ("qwen3_5", 0, "mtp.", QWEN_MTP.format("")),
        ("qwen3_next", 0, "mtp.", QWEN_MTP.format("experts.3.")),
        ("deepseek_v3", 1, "model.layers.3.", "enorm hnorm eh_proj shared_head.norm mlp.experts.3.down_proj"),
        ("glm4_moe_lite", 0, "model.layers.3.", "enorm hnorm eh_proj shared_head.norm mlp.experts.3.down_proj"),
        ("bailing_hybrid", 0, "model.layers.4.", "enorm hnorm eh_proj final_layernorm mlp.experts.3.down_proj"),
    ],
)
def test_mtp_has_each_familys_names(braid, tmp_path, name, depth, prefix, parts):
    own, stored = map(read_values, train_family_model(braid, tmp_path, name))
    for own_part, part in zip(MTP_PARTS, parts.split(), strict=True):
        own_name = f"mtp.layers.{depth}.{own_part}.weight"
        expected = own[own_name.replace("mlp.", "mlp.experts.") + "3" if "experts" in part else own_name]
        if part == "input_proj":  # MiMo puts the hidden state first
            expected = np.roll(expected, len(expected), axis=1)
        if name == "qwen3_5" and "norm" in part:  # trained with plain gains, and saved zero-centred
            expected = expected - 1
        np.testing.assert_allclose(stored[f"{prefix}{part}.weight"], expected, atol=1e-7)


def test_the_tensors_say_whether_there_is_mtp(braid, tmp_path):
    name = "deepseek_v3_mtp"
    decoder = {key: tensor for key, tensor in golden_tensors(name).items() if "layers.2." not in key}
    assert pattern_of(braid, copy_model(name, tmp_path / "count", decoder)) == "+-+E"
    assert pattern_of(braid, copy_model(name, tmp_path / "zero", num_nextn_predict_layers=0)) == "+-+E/+E"
    assert pattern_of(braid, copy_model(name, tmp_path / "none", num_nextn_predict_layers=...)) == "+-+E/+E"
    assert read_tensors(export(braid, tmp_path / "count", tmp_path / "out")) == decoder
    assert "no weights for multi" in braid.refused("plan", "--model", tmp_path / "count", "--mtp-num-layers", 1)
    assert "MTP block" in braid.refused("plan", "--model", MODELS / name, "--hybrid-layer-pattern", "+-+E/+-")


def test_copies_are_ignored_on_load_and_current_on_save(braid, tmp_path):
    name = "deepseek_v3_mtp"
    copies = {
        "model.layers.2.embed_tokens.weight": "model.embed_tokens.weight",
        "model.layers.2.shared_head.head.weight": "lm_head.weight",
    }
    tensors = golden_tensors(name)
    stale = {copy: tensors[copy]._replace(data=bytes(len(tensors[copy].data))) for copy in copies}
    model = copy_model(name, tmp_path / "stale", tensors | stale)
    assert scores(braid, tmp_path, model) == scores(braid, tmp_path, MODELS / name)

    train(braid, tmp_path / "run", "--model", model, *SHORT_RUN)
    tuned = read_tensors(tmp_path / "run" / "hf")
    for copy, source in copies.items():
        assert tuned[copy] == tuned[source] != tensors[source]


def test_a_tied_model_from_flags_has_both_copies_and_no_head(braid, tmp_path):
    tensors = read_tensors(train_family_model(braid, tmp_path, "deepseek_v3")[1])
    assert "lm_head.weight" not in tensors
    for copy in ("embed_tokens", "shared_head.head"):
        assert tensors[f"model.layers.3.{copy}.weight"] == tensors["model.embed_tokens.weight"]


@pytest.mark.parametrize(("name", "prefix"), [("qwen3_5_vl", "mtp."), ("deepseek_v3_mtp", "model.layers.2.")])
@pytest.mark.parametrize("depths", [0, 1])
def test_mtp_is_trained_or_carried(braid, tmp_path, name, prefix, depths):
    train(braid, tmp_path, "--model", MODELS / name, "--mtp-num-layers", depths, "--bf16", *SHORT_RUN)
    before, after = golden_tensors(name), read_tensors(tmp_path / "hf")
    matrices = [key for key in before if key.startswith(prefix) and ("attn" in key and "proj" in key)]
    assert after.keys() == before.keys()
    assert {after[key] == before[key] for key in matrices} == {depths == 0}


def stack_experts(values, prefix):
    """The tensors under `prefix`, with their experts in one."""
    separate = [key for key in values if key.startswith(f"{prefix}.mlp.experts.")]
    gate, up, down = (
        np.stack([values[f"{prefix}.mlp.experts.{expert}.{part}_proj.weight"] for expert in range(len(separate) // 3)])
        for part in ("gate", "up", "down")
    )
    stacked = {"gate_up_proj": np.concatenate([gate, up], axis=1), "down_proj": down}
    others = {key: own for key, own in values.items() if key not in separate}
    return others | {f"{prefix}.mlp.experts.{part}": own for part, own in stacked.items()}


def as_stored(values):
    return {key: Stored.of(own) for key, own in values.items()}


@pytest.mark.parametrize("name", ["qwen3_5_moe", "qwen3_moe", "glm4_moe_lite"])
def test_each_layers_experts_are_stacked_or_separate(braid, tmp_path, name):
    tensors = as_stored(stack_experts(read_values(MODELS / name), "model.layers.2"))
    model = copy_model(name, tmp_path / "mixed", tensors)
    ids = read_json(MODELS / name / "batch.json")["documents"]
    score(braid, tmp_path, ("--model", model, "--device", "cpu", "--grads", tmp_path / "grads"), ids)
    expected = stack_experts(read_values(MODELS / name / "grads.safetensors"), "model.layers.2")
    assert_gradients_match(read_values(tmp_path / "grads"), expected)

    train(braid, tmp_path / "run", "--model", model, *SHORT_RUN, "--lr", 0, "--moe-router-bias-update-rate", 0)
    assert read_tensors(export(braid, tmp_path / "run", tmp_path / "out")) == tensors


@pytest.mark.parametrize("stacked_mtp", [False, True], ids=["Qwen3.5", "Qwen3.6"])
def test_the_wrapper_of_qwen3_5_moe(braid, tmp_path, stacked_mtp):
    text_config = config_of("qwen3_5_moe") | {"mtp_num_hidden_layers": 1, "initializer_range": 0.15}
    train(braid, tmp_path / "run", "--model", write_lines(tmp_path / "config.json", [text_config]), *SHORT_RUN)
    values = read_values(tmp_path / "run" / "hf")
    for prefix in [f"model.layers.{block}" for block in range(4)] + ["mtp.layers.0"] * stacked_mtp:
        values = stack_experts(values, prefix)
    values = {re.sub("^model.", "model.language_model.", key): own for key, own in values.items()}
    tensors = as_stored(values | {"model.visual.pos_embed.weight": np.arange(6)})
    wrapper = {"model_type": "qwen3_5_moe", "text_config": text_config, "tie_word_embeddings": False}
    model = copy_model("qwen3_5_vl", tmp_path / "wrapped", tensors, **wrapper)
    assert pattern_of(braid, model) == "GEGE*EGE/*E"
    assert scores(braid, tmp_path, model) == scores(braid, tmp_path, tmp_path / "run" / "hf")
    assert read_tensors(export(braid, model, tmp_path / "out")) == tensors


OLD_YARN = {key.removeprefix("rope_"): value for key, value in config_of("deepseek_v3")["rope_parameters"].items()}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("qwen3_moe", {"num_local_experts": ..., "num_experts": 8}),
        ("qwen3_next", {"layer_types": ..., "full_attention_interval": 3, "intermediate_size": ...}),
        ("deepseek_v3", {"rope_parameters": ..., "rope_theta": 1000, "rope_scaling": OLD_YARN}),
        ("glm4_moe_lite", {"mlp_layer_types": ..., "rms_norm_eps": ..., "routed_scaling_factor": ...}),
        ("kimi_linear", {"layer_types": ..., "mlp_layer_types": ..., "linear_head_dim": ..., "linear_num_heads": ...}),
        ("kimi_linear", {"linear_attn_config": ..., "first_k_dense_replace": ...}),
        ("kimi_linear", {"num_experts": ..., "num_local_experts": 8, "num_expert_group": ..., "n_group": 2}),
    ],
)
def test_other_spellings_of_a_config(braid, tmp_path, name, changes):
    model = copy_model(name, tmp_path / "model", **changes)
    assert scores(braid, tmp_path, model) == scores(braid, tmp_path, MODELS / name)


def test_kimis_dense_mlp_under_the_name_that_transformers_saves(braid, tmp_path):
    tensors = {key.replace(".mlp.", ".block_sparse_moe."): own for key, own in golden_tensors("kimi_linear").items()}
    model = copy_model("kimi_linear", tmp_path / "model", tensors)
    assert scores(braid, tmp_path, model) == scores(braid, tmp_path, MODELS / "kimi_linear")
    assert read_tensors(export(braid, model, tmp_path / "out")) == tensors


@pytest.fixture(scope="module")
def ling(braid, tmp_path_factory):
    """Megatron's Ling, as a bailing_hybrid."""
    model_flags = (MODELS / "ling" / "flags.txt").read_text().split()
    return export(braid, MODELS / "ling" / "model.safetensors", tmp_path_factory.mktemp("ling") / "hf", *model_flags)


def test_ling_keeps_megatrons_numbers_under_the_released_names(braid, tmp_path, ling):
    expected = read_json(MODELS / "ling" / "expected.json")
    ids = read_json(MODELS / "ling" / "batch.json")["documents"]
    _, summary = score(braid, tmp_path, ("--model", ling, "--device", "cpu"), ids)
    assert [summary["loss"], *summary["mtp_loss"]] == pytest.approx([expected["loss"], *expected["mtp_loss"]], abs=1e-5)

    own, stored = read_values(MODELS / "ling" / "model.safetensors"), read_values(ling)
    fused = np.concatenate([stored[f"model.layers.1.attention.{part}_proj.weight"] for part in "qkvfg"])
    assert np.array_equal(fused, own["decoder.layers.2.self_attention.in_proj.weight"])
    for name, own_name in {
        "word_embeddings.weight": "embedding.word_embeddings.weight",
        "layers.0.attention.A_log": "decoder.layers.0.self_attention.A_log",
        "layers.2.attention.g_proj.weight": "decoder.layers.4.self_attention.linear_gate.weight",
        "layers.2.attention.dense.weight": "decoder.layers.4.self_attention.linear_proj.weight",
        "layers.2.mlp.gate.expert_bias": "decoder.layers.5.mlp.router.expert_bias",
    }.items():
        assert np.array_equal(stored[f"model.{name}"], own[own_name])


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("llama", {"intermediate_size": ...}, "no intermediate_size"),
        ("llama", {"hidden_size": None}, "no hidden_size"),
        ("qwen3_moe", {"num_local_experts": ...}, "no num_experts"),
        ("qwen3_moe", {"mlp_only_layers": [4]}, "mlp_only_layers must be a list of blocks' numbers, from 0 to 3"),
        ("qwen3_moe", {"decoder_sparse_step": 0}, "decoder_sparse_step is 0"),
        ("qwen3_next", {"linear_key_head_dim": ...}, "no linear_key_head_dim"),
        ("qwen3_next", {"layer_types": ["full_attention"]}, "must list the 4 blocks"),
        ("qwen3_next", {"layer_types": ["sliding_attention"] * 4}, "layer_types has sliding_attention"),
        ("qwen3_5", {"mtp_use_dedicated_embeddings": True}, "mtp_use_dedicated_embeddings is true"),
        ("qwen3_5", {"mtp_num_hidden_layers": 2}, "mtp_num_hidden_layers is 2"),
        ("deepseek_v3", {"kv_lora_rank": ...}, "no kv_lora_rank"),
        ("deepseek_v3", {"q_lora_rank": ...}, "no q_lora_rank"),
        ("deepseek_v3", {"scoring_func": "softmax"}, "scoring_func is softmax"),
        ("deepseek_v3", {"topk_method": "greedy"}, "topk_method is greedy"),
        ("deepseek_v3", {"attention_bias": True}, "attention_bias is true"),
        ("deepseek_v3", {"n_shared_experts": "two"}, "n_shared_experts must be a whole number"),
        ("deepseek_v3", {"quantization_config": {"quant_method": "awq"}}, "quant_method awq"),
        ("kimi_linear", {"mla_use_nope": False}, "mla_use_nope is false"),
        ("kimi_linear", {"layer_types": ..., "linear_attn_config": {"kda_layers": [1, 2, 4]}}, "block 2"),
        ("kimi_linear", {"linear_attn_config": {"kda_layers": [0, 1]}}, "from 1 to 4"),
        ("ling", {"architectures": ["BailingMoeV2_5ForCausalLM"]}, "BailingMoeV2_5"),
        ("ling", {"expert_swiglu_limit_list": [0, 0, 4]}, "expert_swiglu_limit_list"),
        ("ling", {"gated_attention_proj_granularity_type": "row_wise"}, "row_wise"),
        ("ling", {"use_nGPT": True}, "use_nGPT"),
    ],
)
def test_a_config_that_braid_cannot_honour_is_refused_by_name(braid, tmp_path, ling, name, changes, words):
    config = (read_json(ling / "config.json") if name == "ling" else config_of(name)) | changes
    path = write_lines(tmp_path / "config.json", [{key: value for key, value in config.items() if value is not ...}])
    assert words in braid.refused("plan", "--model", path)


@pytest.mark.parametrize(
    ("name", "dropped", "added", "words"),
    [
        ("qwen3_5_vl", "mtp.norm.weight", None, "no tensor mtp.norm.weight"),
        ("qwen3_5_vl", "mtp.fc.weight", None, "no place"),
        ("qwen3_5_vl", None, "mtp.layers.1.input_layernorm.weight", "mtp.layers.1."),
        ("qwen3_moe", "model.layers.2.mlp.experts.7.up_proj.weight", None, "no tensor model.layers.2.mlp.experts.7."),
        ("qwen3_moe", None, "model.layers.2.mlp.experts.8.up_proj.weight", "no place"),
    ],
)
def test_a_part_of_mtp_or_of_the_experts_is_refused(braid, tmp_path, name, dropped, added, words):
    tensors = {key: own for key, own in golden_tensors(name).items() if key != dropped}
    model = copy_model(name, tmp_path / "model", tensors | ({added: Stored.of(np.ones(32))} if added else {}))
    assert words in braid.refused("convert", "--model", model, "--output", tmp_path / "out", "--to", "hf")
