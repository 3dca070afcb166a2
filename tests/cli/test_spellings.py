"""One safetensors file under each of Megatron's spellings, against the scores that Megatron gave."""

import re

import numpy as np
import pytest
from files import DATA, Stored, assert_gradients_match, read_json, read_values, write_tensors
from models import score

CHECKPOINTS, LING = DATA / "megatron" / "checkpoints", DATA / "models" / "ling"
SECTIONS = {
    "0.mixer.in_proj.weight": {"z": 32, "x": 32, "B": 16, "C": 16, "dt": 4},
    "0.mixer.conv1d.bias": {"x": 32, "B": 16, "C": 16},
    "1.self_attention.in_proj.weight": {"query": 16, "key": 16, "value": 32, "z": 32, "beta": 4, "alpha": 4},
    "1.self_attention.conv1d.weight": {"query": 16, "key": 16, "value": 32},
}


def load(name):
    """The tensors, the flags, and each document's ids and log-probabilities."""
    if name == "ling":
        ids, expected = read_json(LING / "batch.json")["documents"], read_json(LING / "expected.json")["documents"]
        cases = [own | {"input_ids": tokens} for own, tokens in zip(expected, ids, strict=True)]
        return read_values(LING / "model.safetensors"), (LING / "flags.txt").read_text().split(), cases
    facts = read_json(CHECKPOINTS / f"{name}.json")
    flags = re.sub("--moe-token-dispatcher-type alltoall", "", " ".join(facts["flags"])).split()
    pattern = ["--hybrid-layer-pattern", "*E*E"] if name == "moe_trained" else []
    return read_values(CHECKPOINTS / f"{name}.safetensors"), flags + pattern, facts["documents"]


def renamed(*pairs):
    def respell(values):
        for old, new in pairs:
            values = {re.sub(old, new, name): own for name, own in values.items()}
        return values

    return respell


def in_sections(values):
    values = dict(values)
    for name, sizes in SECTIONS.items():
        parts = np.split(values.pop(f"decoder.layers.{name}"), np.cumsum(list(sizes.values()))[:-1])
        values |= {f"decoder.layers.{name}.{section}": part for section, part in zip(sizes, parts, strict=True)}
    return values


def separate_experts(spelling):
    def respell(values):
        result = {}
        for name, own in values.items():
            head, stacked, tail = name.partition("experts.experts.")
            result |= {head + spelling.format(tail, x): row for x, row in enumerate(own)} if stacked else {name: own}
        return result

    return respell


def stacked_blocks(values):
    others = {name: own for name, own in values.items() if ".layers." not in name}
    firsts = [name for name in values if ".layers.0." in name]
    return others | {n.replace(".0.", "."): np.stack([values[n], values[n.replace(".0.", ".1.")]]) for n in firsts}


GPT_NORMS = (
    ("self_attention.linear_qkv.layer_norm_", "input_layernorm."),
    ("mlp.linear_fc1.layer_norm_", "pre_mlp_layernorm."),
)
SPELLINGS = {
    "a GPT model's blocks": ("gpt", renamed()),
    "norms apart from their products": ("gpt", renamed(*GPT_NORMS)),
    "blocks on a first axis": ("gpt", stacked_blocks),
    "blocks and experts on two axes": ("moe_trained", stacked_blocks),
    "wrapped modules": ("hybrid", renamed(("^", "module.module."))),
    "Mamba's names in memory": (
        "hybrid",
        renamed(("mixer.conv1d.", "mixer.conv1d_"), ("mixer.in_proj.layer_norm_", "norm.")),
    ),
    "a tensor for each section": ("hybrid", in_sections),
    "experts numbered": ("hybrid", separate_experts("experts.{}{}")),
    "local experts": ("hybrid", separate_experts("experts.local_experts.{1}.{0}")),
    "latent norms apart": ("ling", renamed((r"linear_(q|kv)_up_proj.layer_norm_", r"\1_layernorm."))),
    "MTP as braid writes it": ("ling", renamed(("mtp_model_layer", "transformer_layer"))),
    "MTP of a GPT model in memory": ("ling", renamed((r"mtp_model_layer.layers.\d", "mtp_model_layer"))),
    "MTP of a GPT model on disk": ("ling", renamed((r"mtp_model_layer.layers.\d", "transformer_layer"))),
}


def run(braid, folder, values, flags, cases):
    tensors = {name: Stored.of(own) for name, own in values.items()}
    state = {"output_layer._extra_state": Stored("U8", (1,), b"0")}
    model = ("--model", write_tensors(folder / "model.safetensors", tensors | state), *flags, "--device", "cpu")
    logprobs, summary = score(braid, folder, model, [case["input_ids"] for case in cases], "--grads", folder / "grads")
    return np.concatenate(logprobs), summary.get("mtp_loss"), read_values(folder / "grads")


@pytest.mark.parametrize("spelling", SPELLINGS)
def test_scores_are_megatrons_and_gradients_keep_the_names(braid, tmp_path, spelling):
    name, respell = SPELLINGS[spelling]
    values, flags, cases = load(name)
    _, mtp_loss, gradients = run(braid, tmp_path, values, flags, cases)
    logprobs, respelt_mtp_loss, respelt_gradients = run(braid, tmp_path, respell(values), flags, cases)
    assert logprobs == pytest.approx(np.concatenate([case["logprobs"] for case in cases]), abs=1e-4)
    assert respelt_mtp_loss == mtp_loss
    assert_gradients_match(respelt_gradients, respell(gradients), tolerance=0)


EXPERT = "decoder.layers.4.mlp.experts.linear_fc2.weight"


@pytest.mark.parametrize(
    ("dropped", "added", "words"),
    [
        ("decoder.layers.0.mixer.in_proj.weight.dt", {}, "no tensor decoder.layers.0.mixer.in_proj.weight,"),
        (f"{EXPERT}3", {}, f"no tensor {EXPERT}3"),
        (f"{EXPERT}3", {f"module.{EXPERT}2": np.ones((32, 8))}, f"no tensor {EXPERT}3"),  # the counts add up
        (None, {f"{EXPERT}4": np.ones((32, 8))}, f"{EXPERT}4, for which the model has no place"),
        (None, {"decoder.layers.0.norm.weight": np.ones(32)}, "no place"),  # two spellings of one norm
        (None, {"decoder.layers.0.mixer.in_proj.weight.z": np.ones((31, 32))}, "has the shape [31, 32]"),
    ],
)
def test_a_missing_or_repeated_part_is_refused(braid, tmp_path, dropped, added, words):
    values, flags, _ = load("hybrid")
    values = separate_experts("experts.{}{}")(in_sections(values)) | added
    path = write_tensors(tmp_path / "model.safetensors", {k: Stored.of(v) for k, v in values.items() if k != dropped})
    assert words in braid.refused("convert", "--model", path, *flags, "--output", tmp_path / "out", "--to", "hf")
