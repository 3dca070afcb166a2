"""Mamba-2, KDA, MLA and attention's variants: their formulas, their first weights, and what they refuse."""

from functools import partial

import numpy as np
import pytest
from files import Stored, read_values, write_documents, write_tensors
from mixer_formulas import attention, kda, logprobs, mamba, mla, plain_frequencies, yarn_frequencies
from models import saves_memory

WORDS = 128
SMALL = f"""--preset modern --hidden-size 24 --vocab-size {WORDS} --seq-length 128 --num-attention-heads 4
    --kv-channels 8 --mamba-head-dim 8 --mamba-state-dim 12 --mamba-num-groups 2 --linear-num-key-heads 2
    --linear-num-value-heads 2 --linear-key-head-dim 16 --linear-value-head-dim 16 --kv-lora-rank 20 --qk-head-dim 8
    --qk-pos-emb-head-dim 12 --v-head-dim 10"""


def model_flags(pattern, flags=""):
    return ("--hybrid-layer-pattern", pattern, *SMALL.split(), *flags.split())


def yarn_magnitude(mscale):
    return 1 + 0.1 * mscale * np.log(8)


full = partial(attention, groups=4)
windowed = partial(full, window=6)
plain_mla = partial(mla, frequencies=plain_frequencies(12))

# name: (pattern, flags, the formula of each layer)
VARIANTS = {
    "Mamba-2 as Megatron has it": ("M", "--norm-epsilon 1e-5", [partial(mamba, groups=2)]),
    "Mamba-2 with every setting changed": (
        "M",
        """--mamba-num-heads 12 --mamba-num-groups 3 --mamba-norm-groups 4 --mamba-norm-epsilon 0.1 --add-mamba-bias
        --disable-mamba-conv-bias --mamba-conv-kernel-dim 3 --mamba-dt-limit-min 0.3 --mamba-dt-limit-max 1.2""",
        [partial(mamba, groups=3, norm_groups=4, limits=(0.3, 1.2), eps=0.1)],
    ),
    "KDA with direct gates": ("K", "", [kda]),
    "KDA with low-rank gates": ("K", "--kda-low-rank-gates --linear-conv-kernel-dim 2", [kda]),
    "the safe gate at its limit": ("K", "--kda-safe-gate --kda-lower-bound -5", [partial(kda, bound=-5)]),
    "a bound too low for the safe form": ("K", "--kda-lower-bound -30", [partial(kda, bound=-30)]),
    "MLA's defaults ignore the positions' flags": (
        "+",
        "--position-embedding-type none --rotary-percent 0.5",
        [plain_mla],
    ),
    "MLA with a query latent, norms and a gate a head": (
        "+",
        """--q-lora-rank 14 --qk-layernorm --mla-norm-epsilon 0.1 --attention-output-gate
        --gated-attention-proj-granularity headwise""",
        [partial(plain_mla, eps=0.1)],
    ),
    "MLA turning halves of some channels, with a gate a channel": (
        "+",
        "--rope-type rope --rotary-percent 0.5 --mla-rotary-halves --attention-output-gate",
        [partial(mla, frequencies=plain_frequencies(6), interleaved=False)],
    ),
    "MLA with YaRN": (
        "+",
        "--rotary-scaling-factor 8 --original-max-position-embeddings 512 --mscale 2 --mscale-all-dim 0.7",
        [
            partial(
                mla,
                frequencies=yarn_frequencies(12, 8, 512),
                magnitude=yarn_magnitude(2) / yarn_magnitude(0.7),
                sharpness=yarn_magnitude(0.7) ** 2,
            )
        ],
    ),
    "MLA without positions, under LayerNorm": (
        "+",
        "--rope-type none --normalization LayerNorm --qk-layernorm --add-attention-output-bias",
        [partial(mla, frequencies=np.zeros(0))],
    ),
    "LayerNorm on q and k": (
        "*",
        "--normalization LayerNorm --qk-layernorm --group-query-attention --num-query-groups 2 --add-qkv-bias",
        [partial(attention, groups=2)],
    ),
    "a sink of 0": ("*", "--softmax-type off-by-one --window-size 5,0", [partial(windowed, sink=0)]),
    "a period counts every symbol": (
        "K***",
        "--window-size 5,0 --window-attn-skip-freq 3 --softmax-type learnable",
        [kda, windowed, full, windowed],
    ),
    "a list marks the windows": (
        "****",
        "--window-size (5,0) --window-attn-skip-freq ([0]+[1]*2)+[0]",
        [full, windowed, windowed, full],
    ),
    "windowed layers of another shape": (
        "**",
        """--window-size 5,0 --window-attn-skip-freq 2 --group-query-attention --window-num-query-groups 2
        --window-rotary-base 50 --window-softmax-type learnable --attention-value-head-dim 6
        --attention-value-scale 0.7 --attention-output-gate""",
        [partial(windowed, groups=2, base=50, value_scale=0.7), partial(full, groups=1, value_scale=0.7)],
    ),
    "any layer beside any other": (
        "+*MK+",
        "--q-lora-rank 6",
        [plain_mla, full, partial(mamba, groups=2), kda, plain_mla],
    ),
}


def random_like(random, shape):
    return random.normal(0, shape[-1] ** -0.5 if len(shape) > 1 else 1, shape).astype(np.float32).astype(np.float64)


class Variant:
    """A model with random weights, and documents that end inside, at and before a chunk's end."""

    def __init__(self, braid, folder, pattern, flags, mixers):
        self.random, self.folder, self.mixers = np.random.default_rng(1), folder, mixers
        self.flags = model_flags(pattern, flags)
        plan = braid.plan(*self.flags)
        self.tensors = {entry["name"]: random_like(self.random, entry["shape"]) for entry in plan["tensors"]}
        self.documents = [self.random.integers(WORDS, size=length) for length in (70, 3, 33)]
        self.data = write_documents(folder / "batch.jsonl", self.documents)

    def arguments(self, device):
        path = write_tensors(self.folder / "model.safetensors", {n: Stored.of(v) for n, v in self.tensors.items()})
        return ("--model", path, *self.flags, "--data-path", self.data, "--device", device)

    def score(self, braid, device, *flags):
        grads = self.folder / "grads.safetensors"
        *lines, _ = braid.json_lines("score", *self.arguments(device), "--fp32", "--grads", grads, *flags)
        return np.concatenate([line["logprobs"] for line in lines]), read_values(grads)

    def expected(self, changes=None):
        return np.concatenate([logprobs(self.tensors | (changes or {}), self.mixers, ids) for ids in self.documents])

    def slope(self, name, direction, step=1e-6):
        ahead, behind = (self.expected({name: self.tensors[name] + sign * step * direction}) for sign in (1, -1))
        return -(ahead - behind).mean() / (2 * step)


@pytest.fixture(params=VARIANTS)
def variant(request, braid, tmp_path):
    return Variant(braid, tmp_path, *VARIANTS[request.param])


def test_scores_and_gradients_follow_the_formulas(braid, device, variant):
    found, gradients = variant.score(braid, device)
    assert np.abs(found - variant.expected()).max() <= 2e-4
    assert gradients.keys() == variant.tensors.keys()
    for name, gradient in gradients.items():
        direction = variant.random.normal(size=gradient.shape)
        tolerance = 1e-3 * np.linalg.norm(gradient) + 1e-7
        assert np.sum(gradient * direction) == pytest.approx(variant.slope(name, direction), abs=tolerance), name


def test_generation_follows_the_formulas(braid, device, variant):
    flags = ("--fp32", "--max-new-tokens", 20, "--ignore-eos", "--max-batch-size", 2, "--json")
    answers = braid.json_lines("generate", *variant.arguments(device), *flags)
    assert len(answers) == len(variant.documents)
    for answer in answers:
        expected = logprobs(variant.tensors, variant.mixers, answer["input_ids"] + answer["output_ids"])
        assert answer["logprobs"] == pytest.approx(expected[-20:], abs=2e-4)


def test_the_safe_gate_holds_where_every_channel_is_at_its_bound(braid, device, tmp_path):
    variant = Variant(braid, tmp_path, *VARIANTS["the safe gate at its limit"])
    variant.tensors["decoder.layers.0.self_attention.dt_bias"][:] = 200
    found, gradients = variant.score(braid, device)
    assert np.abs(found - variant.expected()).max() <= 2e-4
    assert all(np.isfinite(gradient).all() for gradient in gradients.values())


def train(braid, folder, *flags):
    braid("train", *flags, "--train-iters", 1, "--lr-warmup-fraction", 0, "--eval-iters", 0, "--save", folder)
    return read_values(folder / "iter_0000001")


@pytest.mark.parametrize(
    ("pattern", "flags", "module"),
    [
        ("KK", "--kda-low-rank-gates", "gdn"),
        ("KK", "", "gdn_norm_out"),
        ("++", "--q-lora-rank 8 --qk-layernorm", "mla_up_proj"),
        ("++", "--rope-type none --attention-output-gate", "mla_up_proj core_attn"),
    ],
)
def test_recomputation_saves_memory_and_changes_no_bit(braid, device, tmp_path, pattern, flags, module):
    model = (*model_flags(pattern * 2, flags), "--device", device)
    recompute = ("--recompute-granularity", "selective", "--recompute-modules", *module.split())
    stored = train(braid, tmp_path / "stored", *model, "--mock-data")
    recomputed = train(braid, tmp_path / "recomputed", *model, "--mock-data", *recompute)
    assert all(np.array_equal(values, recomputed[name]) for name, values in stored.items())
    before, after = (braid.plan(*model, *more) for more in ((), recompute))
    saved = before["peak_memory_bytes"] - after["peak_memory_bytes"]
    assert saved > 0 if saves_memory(device, recompute) else saved == 0


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
@pytest.mark.parametrize(
    "name",
    [
        *(f"0.mixer.{name}" for name in ("A_log", "dt_bias", "D")),
        *(f"1.self_attention.{name}" for name in ("A_log", "dt_bias")),
        "2.self_attention.core_attention.softmax_offset",
    ],
)
def test_fp32_parameters_keep_every_bit(braid, device, tmp_path, precision, name):
    """Either 16-bit type would round 1 + 2^-12 to 1."""
    variant = Variant(braid, tmp_path, "MK*", "--softmax-type learnable", None)
    values = variant.tensors[f"decoder.layers.{name}"]
    seen = []
    for value in (1, 1 + 2**-12):
        values[:] = value
        model = (*variant.arguments(device), precision)
        scores = braid.json_lines("score", *model)
        answers = braid.json_lines("generate", *model, "--max-new-tokens", 20, "--ignore-eos", "--json")
        seen.append((scores, [answer["logprobs"] for answer in answers]))
    assert seen[0][0] != seen[1][0]
    assert seen[0][1] != seen[1][1]
    saved = train(braid, tmp_path / "run", *model, "--sft", "--lr", 0, "--global-batch-size", 1)
    assert np.all(saved[f"decoder.layers.{name}"] == 1 + 2**-12)


def assert_uniform(values, low, high):
    """Inside the range, and with a Kolmogorov-Smirnov distance that chance passes once in 10^5 times."""
    shares = (np.sort(values.ravel()) - low) / (high - low)
    assert shares[0] >= -1e-5
    assert shares[-1] <= 1 + 1e-5
    assert np.abs(shares - (np.arange(len(shares)) + 0.5) / len(shares)).max() <= 2.5 / np.sqrt(len(shares))


@pytest.mark.parametrize("seed", range(20))
def test_fresh_weights_have_the_documented_distributions(braid, tmp_path, seed):
    flags = """--hidden-size 4 --mamba-num-heads 4096 --mamba-head-dim 1 --linear-num-key-heads 4096
        --linear-num-value-heads 4096 --linear-key-head-dim 1 --linear-value-head-dim 1"""
    run = ("--mock-data", "--seq-length", 2, "--global-batch-size", 1, "--lr", 0, "--seed", seed, "--device", "cpu")
    weights = train(braid, tmp_path, *model_flags("MK", flags), *run)
    for layer in ("decoder.layers.0.mixer", "decoder.layers.1.self_attention"):
        assert_uniform(np.exp(weights[f"{layer}.A_log"]), 1, 16)
        assert_uniform(np.log(np.logaddexp(0, weights[f"{layer}.dt_bias"])), np.log(0.001), np.log(0.1))
        assert_uniform(weights[f"{layer}.conv1d.weight"], -0.5, 0.5)
    assert_uniform(weights["decoder.layers.0.mixer.conv1d.bias"], -0.5, 0.5)
    assert np.all(weights["decoder.layers.0.mixer.D"] == 1)


@pytest.mark.parametrize(
    ("pattern", "flags", "cause"),
    [
        ("K", "--kda-safe-gate", "needs --kda-lower-bound"),
        ("K", "--kda-safe-gate --kda-lower-bound -5.0000001", "[-5, 0)"),
        ("K", "--kda-safe-gate --kda-lower-bound 0", "--kda-lower-bound is 0"),
        ("K", "--kda-lower-bound 1", "--kda-lower-bound is 1"),
        ("K", "--kda-lower-bound -1e-60", "--kda-lower-bound is -1e-60"),
        ("-/K", "--kda-safe-gate", "needs --kda-lower-bound"),
        ("K", "--linear-num-value-heads 4", "--linear-num-value-heads is 4"),
        ("K", "--linear-value-head-dim 8", "--linear-value-head-dim is 8"),
        ("G", "--linear-num-value-heads 3", "does not divide --linear-num-value-heads"),
        ("M", "--mamba-num-groups 4", "--mamba-num-groups is 4, which does not divide"),
        ("M", "--mamba-norm-groups 5", "--mamba-norm-groups is 5, which does not divide"),
        ("M", "--mamba-head-dim 100", "--mamba-head-dim is 100"),
        ("M", "--mamba-dt-limit-min 2 --mamba-dt-limit-max 1", "above --mamba-dt-limit-max"),
        ("+", "--qk-pos-emb-head-dim 7", "they turn in pairs"),
        ("+", "--use-rope-scaling", "--rope-type"),
        ("D", "", "'D'"),
        ("*", "--gated-attention-proj-granularity headwise", "has no +"),
        ("*", "--group-query-attention --num-query-groups 3", "--num-query-groups is 3"),
        ("*", "--window-size 4,0 --window-num-query-groups 3", "--window-num-query-groups is 3"),
        ("*", "--window-size 4,4", "must be L,0"),
        ("*", "--window-size 4", "must be L,0"),
        ("*", "--window-size 99999999999,0", "must be L,0"),
        ("*", "--window-attn-skip-freq 2", "needs --window-size"),
        ("*", "--window-size 4,0 --window-attn-skip-freq 0", "neither a number above 0 nor a list"),
        ("*", "--window-size 4,0 --window-attn-skip-freq 0[1]", "neither a number above 0 nor a list"),
        ("*", "--window-size 4,0 --window-attn-skip-freq [1,2]", "neither a number above 0 nor a list"),
        ("*", "--window-size 4,0 --window-attn-skip-freq [1]*999999999", "neither a number above 0 nor a list"),
        ("*-*", "--window-size 4,0 --window-attn-skip-freq [1,0]", "needs entry 3"),
        ("-", "--swiglu --squared-relu", "exclude each other"),
        ("K", "--recompute-granularity selective --recompute-modules gdn gdn_norm_out", "gdn includes gdn_norm_out"),
    ],
)
def test_refusals(braid, pattern, flags, cause):
    assert cause in braid.refused("plan", *model_flags(pattern, flags))


def test_without_a_pattern_the_flags_speak_of_blocks(braid):
    blocks = (*SMALL.split(), "--num-layers", 3)
    assert braid.plan(*blocks, "--multi-latent-attention")["pattern"] == "+-+-+-"
    windows = ("--window-size", "4,0", "--window-attn-skip-freq", 2, "--window-softmax-type", "learnable")
    names = [entry["name"] for entry in braid.plan(*blocks, *windows)["tensors"]]
    assert [name.split(".")[2] for name in names if name.endswith("softmax_offset")] == ["0", "4"]
