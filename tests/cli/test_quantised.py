"""Block-scaled FP8 and FP4 weights, against NumPy's reading of the formats."""

import numpy as np
import pytest
from family_models import SHORT_RUN, copy_model, export, golden_tensors, scores
from files import Stored, read_json, read_tensors
from models import train

CODES = np.arange(128)
E4M3 = np.where(CODES < 8, CODES * 2.0**-9, (1 + CODES % 8 / 8) * 2.0 ** (CODES // 8 - 7))[:-1]  # the last is NaN
E2M1 = np.array([0, 0.5, 1, 1.5, 2, 3, 4, 6])


def block_scales(values, block, largest):
    peaks = np.abs(values)
    for axis, size in zip((-2, -1), block, strict=True):
        peaks = np.maximum.reduceat(peaks, np.arange(0, values.shape[axis], size), axis)
    return (peaks / largest).astype(np.float32)


def spread(scales, block, shape):
    return scales.repeat(block[0], -2).repeat(block[1], -1)[..., : shape[-2], : shape[-1]]


def nearest(values, magnitudes, sign_bit):
    """The codes, and the values that they stand for."""
    codes = np.abs(np.abs(values)[..., None] - magnitudes).argmin(-1)
    return (codes + sign_bit * (values < 0)).astype(np.uint8), np.copysign(magnitudes[codes], values).astype(np.float32)


def as_fp8(name, values, block):
    scales = block_scales(values, block, E4M3[-1])
    factors = spread(scales, block, values.shape)
    codes, rounded = nearest(values / factors, E4M3, 128)
    stored = {name: Stored("F8_E4M3", values.shape, codes.tobytes()), f"{name}_scale_inv": Stored.of(scales)}
    return stored, rounded * factors


def as_fp4(name, values, block):
    """As DeepSeek-V4 stores its experts."""
    exponents = np.ceil(np.log2(block_scales(values, block, E2M1[-1])))
    factors = spread(2**exponents, block, values.shape)
    codes, rounded = nearest(values / factors, E2M1, 8)
    packed = codes[:, ::2] | codes[:, 1::2] << 4
    scales = Stored("F8_E8M0", exponents.shape, (exponents + 127).astype(np.uint8).tobytes())
    stored = {name: Stored("I8", packed.shape, packed.tobytes()), name.replace(".weight", ".scale"): scales}
    return stored, rounded * factors


def bf16(values):
    bits = values.view(np.uint32)
    return Stored("BF16", values.shape, ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype("<u2").tobytes())


def quantise(tensors, words, encode, block):
    """The matrices that have one of `words` in their names: as stored, and as plain values."""
    stored, plain = {}, {}
    for name, tensor in tensors.items():
        if len(tensor.shape) > 1 and "conv" not in name and any(word in name for word in words.split()):
            own, plain[name] = encode(name, tensor.values(), block)
            stored |= own
    return stored, plain


def fp8_config(block):
    return {"quant_method": "fp8", "fmt": "e4m3", "activation_scheme": "dynamic", "weight_block_size": block}


def with_stacked_experts(tensors):
    prefix = "model.layers.0.mlp.experts."
    generator = np.random.default_rng(0)
    stacked = {"gate_up_proj": (8, 32, 32), "down_proj": (8, 32, 16)}
    others = {name: tensor for name, tensor in tensors.items() if not name.startswith(prefix)}
    return others | {prefix + name: Stored.of(generator.normal(0, 0.2, shape)) for name, shape in stacked.items()}


@pytest.mark.parametrize(
    ("name", "words", "encode", "block", "stated"),
    [
        pytest.param("deepseek_v3_mtp", "proj head.head", as_fp8, [20, 12], [20, 12], id="partial blocks; MTP; a copy"),
        pytest.param("llama", "proj", as_fp8, [128, 128], [128, 128], id="blocks larger than the matrix; fused rows"),
        pytest.param("qwen3_5_vl", "proj linear_fc", as_fp8, [5, 7], [5, 7], id="a quantised vision tower"),
        pytest.param("qwen3_5_moe", "experts", as_fp8, [12, 12], [12, 12], id="stacked experts"),
        pytest.param("qwen3_moe", "experts", as_fp8, [8, 4], None, id="the block's size from the shapes"),
        pytest.param("qwen3_moe", "experts", as_fp4, [1, 8], [128, 128], id="FP4, which has blocks of its own"),
    ],
)
def test_quantised_weights_load_exactly_and_go_out_as_bf16(braid, tmp_path, name, words, encode, block, stated):
    tensors = with_stacked_experts(golden_tensors(name)) if name == "qwen3_5_moe" else golden_tensors(name)
    stored, plain = quantise(tensors, words, encode, block)
    model = copy_model(name, tmp_path / "quantised", tensors | stored, quantization_config=fp8_config(stated))
    twin = copy_model(name, tmp_path / "plain", tensors | {key: Stored.of(own) for key, own in plain.items()})
    assert scores(braid, tmp_path, model) == scores(braid, tmp_path, twin)

    expected = tensors | {key: bf16(own) for key, own in plain.items() if "head.head" not in key}
    train(braid, tmp_path / "run", "--model", model, *SHORT_RUN, "--lr", 0, "--moe-router-bias-update-rate", 0)
    for source in (model, tmp_path / "run"):
        output = export(braid, source, tmp_path / f"from {source.name}")
        found = read_tensors(output)
        assert found.keys() == expected.keys()
        assert [key for key in found if not np.array_equal(found[key].values(), expected[key].values())] == []
        assert [key for key in found if found[key].dtype != expected[key].dtype] == []
        assert read_json(output / "config.json") == read_json(twin / "config.json")


def test_every_code_of_e4m3(braid, tmp_path):
    name, tensors = "model.layers.0.mlp.up_proj.weight", golden_tensors("llama")
    shape = tensors[name].shape
    codes = np.resize(np.arange(256, dtype=np.uint8), shape)
    stored = {name: Stored("F8_E4M3", shape, codes.tobytes()), f"{name}_scale_inv": Stored.of(2)}
    model = copy_model("llama", tmp_path / "model", tensors | stored, quantization_config=fp8_config(None))
    found = read_tensors(export(braid, model, tmp_path / "out"))[name].values()
    np.testing.assert_array_equal(found, 2 * np.concatenate([E4M3, [np.nan], -E4M3, [np.nan]])[codes])
    assert found.max(where=~np.isnan(found), initial=0) == 2 * 448


@pytest.mark.parametrize(
    ("scales", "block", "words"),
    [
        (None, [16, 16], "up_proj.weight_scale_inv, are missing"),
        (Stored.of(np.ones((2, 2))), [16, 16], "each block of 16 by 16"),
        (Stored.of(np.ones((5, 5))), None, "[5, 5], which is not one scale for each block"),
        (Stored.of(np.ones((0, 4))), None, "[0, 4]"),
        (Stored("I32", (3, 4), bytes(48)), [16, 16], "dtype I32"),
        (Stored.of(np.ones((3, 4))), [16, 0], "weight_block_size is [16,0]"),
    ],
)
def test_wrong_scales_are_refused(braid, tmp_path, scales, block, words):
    name, tensors = "model.layers.0.mlp.up_proj.weight", golden_tensors("llama")
    tensors[name] = Stored("F8_E4M3", (48, 64), bytes(48 * 64))
    tensors |= {f"{name}_scale_inv": scales} if scales else {}
    model = copy_model("llama", tmp_path / "model", tensors, quantization_config=fp8_config(block))
    assert words in braid.refused("convert", "--model", model, "--output", tmp_path / "out", "--to", "hf")
