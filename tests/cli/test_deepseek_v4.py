"""The forms in which DeepSeek-V4's files come. test_golden.py holds its numbers to transformers'."""

import json

import models
import numpy as np
import pytest
from family_models import copy_model
from files import DATA, Stored, read_json, read_tensors

GOLDEN = DATA / "models/deepseek_v4"
CONFIG = read_json(GOLDEN / "config.json")
DOCUMENTS = read_json(GOLDEN / "batch.json")["documents"]
EXPECTED = np.concatenate([document["logprobs"] for document in read_json(GOLDEN / "expected.json")["documents"]])
ROPE = CONFIG["rope_parameters"]


def scores(braid, folder):
    return np.concatenate(models.score(braid, folder.parent, ("--model", folder, "--device", "cpu"), DOCUMENTS)[0])


def as_transformers_saves(name):
    if name == "head.weight":
        return "lm_head.weight"
    for released, saved in [("embed.", "embed_tokens."), ("hc_head_", "hc_head.hc_"), ("attn.kv_norm", "attn.norm")]:
        name = name.replace(released, saved)
    return "model." + name


def mtp_tensors():
    """A depth whose layers are copies of the decoder's: the windowed attention, and the last experts, which route."""
    golden, generator, size = read_tensors(GOLDEN), np.random.default_rng(0), CONFIG["hidden_size"]
    tensors = {name: golden[name] for name in ("norm.weight", "hc_head_fn", "hc_head_base", "hc_head_scale")}
    for prefix, part in [("layers.0.", "attn"), ("layers.3.", "ffn")]:
        tensors |= {
            name.removeprefix(prefix): t for name, t in golden.items() if name.startswith(prefix) and part in name
        }
    for side in "eh":
        tensors[f"{side}norm.weight"] = Stored.of(generator.uniform(0.5, 1.5, size))
        tensors[f"{side}_proj.weight"] = Stored.of(generator.normal(0, 0.2, (size, size)))
    return {f"mtp.0.{name}": tensor for name, tensor in tensors.items()}


@pytest.mark.parametrize("spell", [str, as_transformers_saves])
def test_names_and_mtp_tensors_come_back_after_training(braid, tmp_path, spell):
    tensors = {spell(name): tensor for name, tensor in read_tensors(GOLDEN).items()}
    tensors |= mtp_tensors()
    folder = copy_model("deepseek_v4", tmp_path / "model", tensors, num_nextn_predict_layers=1)
    assert scores(braid, folder) == pytest.approx(EXPECTED, abs=2e-4)
    checkpoint = models.fresh_weights(braid, tmp_path / "run", ("--model", folder), "--moe-router-bias-update-rate", 0)
    braid("convert", "--model", checkpoint, "--output", tmp_path / "out", "--to", "hf")
    assert read_tensors(tmp_path / "out") == tensors
    assert braid.plan("--model", checkpoint)["pattern"].endswith("E/WE")


def test_the_older_config_keys(braid, tmp_path):
    newer = ("layer_types", "mlp_layer_types", "compress_rates", "rope_parameters", "partial_rotary_factor")
    changes = dict.fromkeys(newer, ...) | {
        "compress_ratios": [0, 4, 128, 4, 0],  # the last is MTP's
        "compress_rate_hca": 32,
        "num_hash_layers": 2,
        "rope_scaling": {"type": "yarn", "factor": 4, "original_max_position_embeddings": 64},
    }
    assert scores(braid, copy_model("deepseek_v4", tmp_path / "model", **changes)) == pytest.approx(EXPECTED, abs=2e-4)


def random_quantised(generator, shape, four_bits):
    """A matrix's codes, its scales and its values. FP4 has a scale for 4 values of a row; FP8 for 8 x 8."""
    block = (1, 4) if four_bits else (8, 8)
    exponents = generator.integers(122, 125, np.ceil(np.divide(shape, block)).astype(int), np.uint8)
    factors = np.kron(2.0 ** (exponents.astype(int) - 127), np.ones(block))[: shape[0], : shape[1]]
    negative = generator.integers(0, 2, shape)
    if four_bits:
        codes = generator.integers(0, 8, shape)
        magnitudes = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])[codes]
        codes = codes + 8 * negative
        stored = Stored("I8", (shape[0], shape[1] // 2), (codes[:, ::2] + 16 * codes[:, 1::2]).astype("u1").tobytes())
    else:
        codes = generator.integers(8, 72, shape)
        magnitudes = 2.0 ** (codes // 8 - 7) * (1 + codes % 8 / 8)
        stored = Stored("F8_E4M3", shape, (codes + 128 * negative).astype("u1").tobytes())
    return stored, Stored("F8_E8M0", exponents.shape, exponents.tobytes()), (1 - 2 * negative) * magnitudes * factors


def test_fp8_matrices_and_fp4_experts_are_their_values(braid, tmp_path):
    generator = np.random.default_rng(0)
    quantised, plain = read_tensors(GOLDEN), read_tensors(GOLDEN)
    for name in [name for name in plain if name.split(".")[-2:-1] in (["w1"], ["w2"], ["w3"], ["wq_b"], ["wo_a"])]:
        quantised[name], scales, values = random_quantised(generator, plain[name].shape, ".experts." in name)
        quantised[name.removesuffix("weight") + "scale"] = scales
        plain[name] = Stored.of(values)
    method = {"quant_method": "fp8", "fmt": "e4m3", "scale_fmt": "ue8m0", "weight_block_size": [8, 8]}
    folder = copy_model("deepseek_v4", tmp_path / "quantised", quantised, quantization_config=method)
    assert np.array_equal(scores(braid, folder), scores(braid, copy_model("deepseek_v4", tmp_path / "plain", plain)))

    braid("convert", "--model", folder, "--output", tmp_path / "out", "--to", "hf")
    out = read_tensors(tmp_path / "out")
    assert out.keys() == plain.keys()
    assert all(np.array_equal(out[name].values(), plain[name].values()) for name in plain)
    assert read_json(tmp_path / "out/config.json") == CONFIG


def with_rope(part, **changes):
    return {"rope_parameters": ROPE | {part: ROPE[part] | changes}}


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"n_shared_experts": 2}, "n_shared_experts is 2"),
        ({"norm_topk_prob": False}, "norm_topk_prob is false"),
        ({"num_key_value_heads": 2}, "num_key_value_heads is 2"),
        ({"attention_bias": True}, "attention_bias is true"),
        ({"hc_mult": 0}, "hc_mult"),
        ({"layer_types": ["full_attention"] * 4}, "layer_types has full_attention"),
        ({"layer_types": None, "compress_ratios": [0, 4, 8, 4]}, "compress_ratios has 8"),
        ({"layer_types": None, "compress_ratios": [0, 4, None, 4]}, "compress_ratios has null"),
        ({"layer_types": None, "compress_ratios": [0]}, "compress_ratios must list the 4 blocks"),
        ({"mlp_layer_types": ["moe", "hash_moe", "moe", "moe"]}, 'mlp_layer_types has "hash_moe" for block 1'),
        ({"mlp_layer_types": None, "num_hash_layers": -1}, "num_hash_layers is -1"),
        (with_rope("compress", attention_factor=1.2), "attention_factor"),
        (with_rope("compress", attention_factor=None), "attention_factor"),
        (with_rope("compress", rope_type="linear"), 'rope_type is "linear"'),
        (with_rope("compress", partial_rotary_factor=0.25), "partial_rotary_factor"),
        (with_rope("main", rope_type="yarn"), "rope_parameters.main: rope_type is yarn"),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(braid, tmp_path, changes, message):
    (tmp_path / "config.json").write_text(json.dumps(CONFIG | changes))
    assert message in braid.refused("plan", "--model", tmp_path)
