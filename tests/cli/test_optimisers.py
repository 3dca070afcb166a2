"""AdamW, Muon, clipping and fp16's loss scale, against Megatron's own runs and float64 formulas."""

import re

import models
import numpy as np
import pytest
from files import Stored, read_json, read_tensors, read_values, whole_norm, write_documents, write_tensors
from megatron import MEGATRON, facts

CONSTANT = ("--lr-decay-style", "constant", "--lr-warmup-iters", 0, "--eval-iters", 0)
SIZES = """--mamba-head-dim 8 --mamba-state-dim 8 --mamba-num-groups 2 --kv-lora-rank 20 --qk-head-dim 8 --v-head-dim 8
    --qk-pos-emb-head-dim 4 --num-experts 3 --moe-router-topk 2 --moe-ffn-hidden-size 7 --moe-aux-loss-coeff 0
    --moe-shared-expert-intermediate-size 8 --moe-shared-expert-gate --num-attention-heads 4 --group-query-attention
    --num-query-groups 2 --attention-output-gate"""


def under_pattern_names(name):
    """A GPT model's layer N is layers 2N and 2N + 1 of the pattern."""
    name = name.replace("final_layernorm", "final_norm")
    return re.sub(r"layers\.(\d+)\.(mlp)?", lambda m: f"layers.{2 * int(m[1]) + bool(m[2])}.{m[2] or ''}", name)


def with_last_bits_moved(values, generator):
    return np.nextafter(values, values + generator.integers(-1, 2, values.shape).astype(values.dtype))


def departures(steps, expected_steps):
    bounds = {"learning_rate": {"rel": 1e-12}, "grad_norm": {"rel": 1e-3}}
    bounds |= dict.fromkeys(("lm_loss", "mtp_loss", "validation_loss"), {"abs": 1e-4})
    return [
        (found["iteration"], key)
        for found, expected in zip(steps, expected_steps, strict=True)
        for key, bound in bounds.items()
        if found.get(key) != pytest.approx(expected.get(key), **bound)
    ]


@pytest.mark.parametrize(
    ("model", "name"), [("gpt", "adamw"), ("gpt", "muon"), ("gpt", "eod_mask_per_token"), ("hybrid", "adamw")]
)
def test_megatrons_own_runs(braid, device, tmp_path, model, name):
    golden = facts(model)
    (run,) = (run for run in golden["runs"] if run["name"] == name)
    tensors = read_tensors(MEGATRON / f"checkpoints/{model}.safetensors")
    if model == "gpt":
        tensors = {under_pattern_names(key): tensor for key, tensor in tensors.items()}
    flags = [MEGATRON / word if word.startswith("data/") else word for word in golden["flags"] + run["flags"]]

    # In the hybrid's ninth step two experts tie to within fp32 rounding, so the last bit of the first weights decides
    # whether a run takes Megatron's route. One of a few starts that differ in that bit must follow it to the end.
    for attempt in range(5 if model == "hybrid" else 1):
        generator = np.random.default_rng(attempt)
        start = {key: Stored.of(with_last_bits_moved(t.values(), generator)) for key, t in tensors.items()}
        weights = write_tensors(tmp_path / "start.safetensors", start if attempt else tensors)
        steps = models.train(braid, tmp_path / str(attempt), "--model", weights, *flags, "--device", device, "--fp32")
        missed = departures(steps, run["steps"])
        assert all(iteration >= 9 for iteration, _ in missed), missed
        if not missed:
            break
    assert not missed


POLYNOMIALS = {
    "quintic": [
        (4.0848, -6.8946, 2.9270),
        (3.9505, -6.3029, 2.6377),
        (3.7418, -5.5913, 2.3037),
        (2.8769, -3.1427, 1.2046),
        (2.8366, -3.0525, 1.2012),
    ],
    "simple": [(3.4445, -4.7750, 2.0315)],
}
SCALES = {
    "spectral": max,
    "unit_rms_norm": lambda rows, cols: rows / cols,
    "shape_scaling": lambda rows, cols: max(1, rows / cols),
}
# Megatron's rows: for each of two KV groups, two query heads, their gates, a key head and a value head.
QKV_SECTIONS = np.tile(np.repeat([0, 1, 2, 3], [32, 32, 16, 16]), 2)


class Reference:
    """The optimisers in float64. `flags` maps an option's name to its value, or a switch's to True."""

    def __init__(self, flags):
        self.flags, self.first, self.second, self.steps = flags, {}, {}, 0

    def orthogonalised(self, u):
        x = u / max(np.linalg.norm(u), 1e-7)
        polynomials = POLYNOMIALS[self.flags.get("muon-coefficient-type", "quintic")]
        for step in range(self.flags.get("muon-num-ns-steps", 5)):
            a, b, c = polynomials[step % len(polynomials)]
            gram = x @ x.T
            x = a * x + (b * gram + c * gram @ gram) @ x
        scale = np.sqrt(SCALES[self.flags.get("muon-scale-mode", "spectral")](*u.shape))
        return scale * self.flags.get("muon-extra-scale-factor", 1) * x

    def muon(self, name, g):
        momentum = self.flags.get("muon-momentum", 0.9)
        m = self.first[name] = momentum * self.first.get(name, 0) + (1 - momentum) * g
        u = momentum * m + (1 - momentum) * g if "muon-nesterov" in self.flags else m
        if "linear_qkv" not in name or "muon-no-split-qkv" in self.flags:
            return self.orthogonalised(u)
        direction = np.empty_like(u)
        for rows in (section == QKV_SECTIONS for section in range(4)):
            direction[rows] = self.orthogonalised(u[rows])
        return direction

    def adamw(self, name, g):
        m = self.first[name] = 0.9 * self.first.get(name, 0) + 0.1 * g
        v = self.second[name] = 0.5 * self.second.get(name, 0) + 0.5 * g * g
        return m / (1 - 0.9**self.steps) / (np.sqrt(v / (1 - 0.5**self.steps)) + 1e-4)

    def changes(self, weights, gradients):
        self.steps += 1
        clip, found = min(1, 0.5 / (whole_norm(gradients) + 1e-6)), {}
        for name, g in gradients.items():
            by_token = name.endswith(("word_embeddings.weight", "output_layer.weight"))
            by_muon = "optimizer" in self.flags and g.ndim == 2 and not by_token and "mixer.in_proj" not in name
            decays = g.ndim > 1 or ("apply-wd-to-qk-layernorm" in self.flags and re.search(r"\.[qk]_layernorm", name))
            rate = self.flags.get("decoupled-lr", 0.1) if by_token else 0.1
            direction = (self.muon if by_muon else self.adamw)(name, clip * g)
            found[name] = -rate * (direction + (0.2 * weights[name] if decays else 0))
        return found


FP32_MUON = {"optimizer": "muon", "muon-fp32-matmul-prec": "high"}
UPDATES = {
    "AdamW with a decoupled rate and decaying norms": {"decoupled-lr": 0.03, "apply-wd-to-qk-layernorm": True},
    "Muon as it comes": {"optimizer": "muon"},
    "Muon in fp32": FP32_MUON,
    "Muon with every setting changed": FP32_MUON
    | {"optimizer": "dist_muon", "muon-momentum": 0.6, "muon-nesterov": True, "muon-coefficient-type": "simple"}
    | {"muon-num-ns-steps": 4, "muon-scale-mode": "unit_rms_norm", "muon-extra-scale-factor": 1.5}
    | {"muon-no-split-qkv": True, "decoupled-lr": 0.3},
    "Muon's polynomials start again": FP32_MUON | {"muon-num-ns-steps": 6, "muon-scale-mode": "shape_scaling"},
}


@pytest.mark.parametrize("case", UPDATES)
def test_two_updates_of_every_kind_of_parameter(braid, device, tmp_path, case):
    more = ("--qk-layernorm", "--add-qkv-bias", "--untie-embeddings-and-output-weights")
    before = models.fresh_weights(braid, tmp_path / "start", models.flags("M*G+EK-", *SIZES.split(), *more))
    ids, place = models.documents([90, 70, 90]), ("--device", device, "--fp32")
    data = write_documents(tmp_path / "data.jsonl", ids)
    flags = [f"--{name}" if value is True else f"--{name}={value}" for name, value in UPDATES[case].items()]
    run = ("--data-path", data, "--sft", "--seq-length", 256, "--train-iters", 2, "--save-interval", 1, *CONSTANT)
    run += ("--lr", 0.1, "--weight-decay", 0.2, "--clip-grad", 0.5, "--adam-beta2", 0.5, "--adam-eps", 1e-4)
    steps = models.train(braid, tmp_path / "run", "--model", before, *place, *run, *flags)
    assert steps[0]["grad_norm"] > 0.5

    in_bf16 = device == "cuda" and case == "Muon as it comes"
    reference = Reference(UPDATES[case])
    for after in (tmp_path / "run/iter_0000001", tmp_path / "run/iter_0000002"):
        models.score(braid, tmp_path, ("--model", before, *place), ids, "--grads", tmp_path / "grads.safetensors")
        old, new = read_values(before), read_values(after)
        for name, change in reference.changes(old, read_values(tmp_path / "grads.safetensors")).items():
            error = new[name] - old[name] - change
            if in_bf16 and name.endswith("router.weight"):
                # Its gradient's rows sum to 0, and the iteration blows bf16's noise up to fill that direction.
                error -= error.mean(0)
            tolerance = 0.04 if in_bf16 and name not in reference.second else 2e-3
            assert np.linalg.norm(error) <= tolerance * np.linalg.norm(change) + 1e-6, name
        assert read_tensors(after / "second_moment.safetensors").keys() == reference.second.keys()
        before = after


def test_the_decoupled_rate_has_the_schedules_shape(braid, tmp_path):
    run = ("--mock-data", "--seq-length", 8, "--train-iters", 6, "--eval-iters", 0, "--lr-decay-style", "linear")
    run += ("--lr-warmup-iters", 2, "--lr", 0.01, "--min-lr", 0.002, "--decoupled-lr", 0.1)
    for folder, least, more in (("shared", 0.002, ()), ("own", 0.06, ("--decoupled-min-lr", 0.06))):
        steps = models.train(braid, tmp_path / folder, *models.flags("-"), *run, *more)
        expected = [0, 0.05, *np.linspace(0.1, least, 5)[:4]]
        assert [step["decoupled_learning_rate"] for step in steps] == pytest.approx(expected)
        assert [step["learning_rate"] for step in steps] == pytest.approx([0, 0.005, 0.01, 0.008, 0.006, 0.004])


def test_muons_memory_is_planned(braid, tmp_path):
    """One wide matrix, whose iteration takes more room than the activations of 8 tokens."""
    model = models.flags("-", "--ffn-hidden-size", 32768, "--seq-length", 8, "--global-batch-size", 1, hidden=256)
    run = (*model, "--device", "cpu", "--optimizer")
    adam, muon = (braid.plan(*run, name)["peak_memory_bytes"] for name in ("adam", "muon"))
    unit = 4 * 256 * 32768
    assert muon - adam == pytest.approx(2 * 2 * unit - 3 * unit, rel=0.5)
    used = braid.peak_memory(
        "train", *run, "muon", "--mock-data", "--train-iters", 1, *CONSTANT, "--muon-num-ns-steps", 1
    )
    assert 0.9 * muon < used < muon + 100e6


def ten_steps(pattern, device, *more):
    run = ("--mock-data", "--seq-length", 70, "--train-iters", 10, "--global-batch-size", 4, "--micro-batch-size", 2)
    return (*models.flags(pattern, *SIZES.split()), *run, "--eval-iters", 0, "--device", device, *more)


def whole_and_resumed(braid, folder, run, stop=5):
    """Returns the metrics, having checked that a restart changes no bit."""
    whole = models.train(braid, folder / "whole", *run)
    assert len(models.train(braid, folder / "parts", *run, "--exit-interval", stop)) == stop
    parts = models.train(braid, folder / "parts", *run)
    assert models.without_times(parts) == models.without_times(whole)
    last = f"iter_{len(whole):07}"
    assert models.files_of(folder / "parts" / last) == models.files_of(folder / "whole" / last)
    return whole


@pytest.mark.parametrize("precision", ["--fp32", "--bf16"])
def test_muon_with_qk_clip_resumes_bit_for_bit(braid, device, tmp_path, precision):
    """A restart makes the working copy anew, so this also shows that Muon and the clip kept it up."""
    flags = ("--optimizer", "muon", "--qk-clip", "--qk-clip-threshold", 0.5, "--mtp-detach-heads", precision)
    steps = whole_and_resumed(braid, tmp_path, ten_steps("M+E*/*E", device, *flags))
    assert steps[4]["max_attention_logit"] > 0.5


@pytest.mark.parametrize(("first", "then"), [("adam", "muon"), ("muon", "adam")])
def test_another_optimiser_cannot_resume(braid, tmp_path, first, then):
    run = (*ten_steps("-", "cpu"), "--save", tmp_path, "--exit-interval", 1, "--override-opt-param-scheduler")
    braid("train", *run, "--optimizer", first)
    assert f"the state of --optimizer {first}, from which {then}" in braid.refused("train", *run, "--optimizer", then)


@pytest.mark.parametrize(
    "head",
    [(), ("--untie-embeddings-and-output-weights",), ("--enable-hyper-connections",)],
    ids=["tied", "untied", "streams"],
)
def test_a_detached_mtp_trains_itself_alone_under_its_own_clip(braid, device, tmp_path, head):
    """The decoder gets the bits that it gets without MTP."""
    start = models.fresh_weights(braid, tmp_path / "start", models.flags("G-*-/*-", *head))
    run = ("--model", start, "--mock-data", "--seq-length", 40, "--train-iters", 3, "--save-interval", 1, *CONSTANT)
    run += ("--lr", 0.01, "--clip-grad", 0.01, "--device", device, "--fp32")
    ways = {"none": ("--mtp-num-layers", 0), "detached": ("--mtp-detach-heads",), "joint": ()}
    steps = {way: models.train(braid, tmp_path / way, *run, *flags) for way, flags in ways.items()}
    weights = {way: read_tensors(tmp_path / way / "iter_0000003") for way in ways}
    for name, alone in weights["none"].items():
        assert (weights["detached"][name] == alone) != name.startswith("mtp."), name
        assert weights["joint"][name] != alone, name
    assert [step["grad_norm"] for step in steps["detached"]] == [step["grad_norm"] for step in steps["none"]]

    assert 0.02 < steps["detached"][0]["mtp_grad_norm"] < steps["detached"][0]["grad_norm"] / 2
    moments = read_values(tmp_path / "detached/iter_0000001/first_moment.safetensors")
    for in_mtp in (False, True):
        norm = whole_norm({name: m for name, m in moments.items() if name.startswith("mtp.") == in_mtp})
        assert norm == pytest.approx(0.1 * 0.01, rel=1e-4)


@pytest.mark.parametrize("optimiser", ["adam", "muon"])
def test_an_overflow_in_a_detached_mtp_skips_the_whole_step(braid, device, tmp_path, optimiser):
    start = models.fresh_weights(braid, tmp_path / "start", models.flags("*-/*-"))
    run = ("--model", start, "--mock-data", "--seq-length", 40, "--train-iters", 1, *CONSTANT, "--lr", 0.1)
    run += ("--optimizer", optimiser, "--qk-clip", "--qk-clip-threshold", 0.1, "--device", device, "--fp16")
    run += ("--loss-scale", 1024, "--mtp-detach-heads", "--mtp-loss-scaling-factor", 1e38)
    (step,) = models.train(braid, tmp_path / "run", *run)
    assert step["grad_norm"] is None
    assert read_tensors(tmp_path / "run/iter_0000001") == read_tensors(start)
    assert whole_norm(read_values(tmp_path / "run/iter_0000001/first_moment.safetensors")) == 0


def overflowing_scale(device):
    """A CPU's activations are fp32 at every precision."""
    return 2.0**134 if device == "cpu" else 2.0**25


@pytest.mark.parametrize("optimiser", ["adam", "muon"])
def test_the_loss_scale_adapts_and_resumes(braid, device, tmp_path, optimiser):
    scale = overflowing_scale(device)
    run = ("--fp16", "--initial-loss-scale", scale, "--loss-scale-window", 2, "--hysteresis", 2, "--train-iters", 40)
    run += ("--optimizer", optimiser, "--lr", 0.001, "--lr-warmup-iters", 39)
    steps = whole_and_resumed(braid, tmp_path, ten_steps("G-*-", device, *run), stop=21)
    good, patience, updates = 0, 2, 0
    for step in steps:
        assert step["loss_scale"] == scale
        assert step["learning_rate"] == pytest.approx(0.001 * updates / 39)
        assert step["tokens_seen"] == step["iteration"] * 4 * 70
        if step["grad_norm"] is None:
            good, patience = 0, patience - 1
            scale /= 2 if patience <= 0 else 1
            continue
        good, updates = good + 1, updates + 1
        if good == 2:
            good, patience, scale = 0, 2, scale * 2
    changes = np.diff([step["loss_scale"] for step in steps])
    assert changes[0] == 0 and changes[1] < 0
    assert (changes[np.argmax(changes > 0) :] < 0).any() and changes.max() > 0
    assert read_json(tmp_path / "whole/iter_0000040/trainer.json")["updates"] == updates


def test_the_loss_scale_has_a_floor(braid, device, tmp_path):
    scale = overflowing_scale(device) * 2**10
    run = ("--fp16", "--initial-loss-scale", scale, "--min-loss-scale", scale / 3, "--hysteresis", 1)
    steps = models.train(braid, tmp_path, *ten_steps("-", device, *run))
    assert [step["loss_scale"] for step in steps] == [scale, scale / 2, *[scale / 3] * 8]


def test_a_loss_scale_leaves_the_updates_as_they_are(braid, device, tmp_path):
    """On a CPU the scale rises until its inverse, times the clip, is below fp32's normal numbers."""
    runs = []
    for scale in (2.0**8, 2.0**122 if device == "cpu" else 2.0**12):
        flags = ("--fp16", "--loss-scale", scale, "--clip-grad", 0.01, "--lr", 0.01)
        runs.append(models.train(braid, tmp_path / f"{scale:g}", *ten_steps("*-", device, *flags)))
    for key in ("lm_loss", "grad_norm"):
        assert [step[key] for step in runs[1]] == pytest.approx([step[key] for step in runs[0]], rel=5e-3)


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        ("--loss-scale 8", "for --fp16 only"),
        ("--fp16 --initial-loss-scale 4 --min-loss-scale 8", "--min-loss-scale is 8"),
        ("--decoupled-min-lr 0.1", "needs --decoupled-lr"),
        ("--decoupled-lr 0.1 --decoupled-min-lr 0.2", "--decoupled-lr is 0.1"),
        ("--optimizer muon --muon-coefficient-type aol", "quintic"),
        ("--optimizer muon --muon-scalar-optimizer lion", "adam"),
        ("--qk-clip --qk-clip-alpha 1", "--qk-clip-alpha"),
        ("--qk-clip --qk-clip-threshold 0", "--qk-clip-threshold"),
    ],
)
def test_refusals(braid, flags, cause):
    assert cause in braid.refused("train", *ten_steps("-", "cpu", *flags.split()))


@pytest.mark.parametrize(
    ("pattern", "flags", "warning"),
    [
        ("*", "--qk-clip --qk-layernorm", "undoes --qk-clip"),
        ("+", "--qk-clip --qk-layernorm", None),
        ("*", "--qk-clip-alpha 0.3", "no effect without --qk-clip"),
        ("*", "--muon-nesterov", "no effect without --optimizer muon"),
    ],
)
def test_warnings(braid, pattern, flags, warning):
    log = braid("train", *ten_steps(pattern, "cpu", *flags.split()), "--exit-interval", 1).stderr
    assert warning in log if warning else "warning" not in log.lower()
