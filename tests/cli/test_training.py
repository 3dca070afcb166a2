"""The training loop: its loss, its precision, its schedules and its memory."""

import re
import subprocess

import models
import numpy as np
import pytest
from files import DATA, read_json, read_tensors, read_values, write_lines

SCHEDULES = read_json(DATA / "megatron/schedules.json")["cases"]
ONE_STEP = ("--train-iters", 1, "--lr-warmup-iters", 0, "--eval-iters", 0)


@pytest.mark.parametrize("case", SCHEDULES, ids=lambda case: case["name"])
def test_schedules_are_megatrons(braid, tmp_path, case):
    """With no gradient reaching the last position's embedding, its weights show the weight decay alone."""
    shape = ("--hybrid-layer-pattern=-", "--hidden-size", 8, "--max-position-embeddings", 17, "--device", "cpu")
    steps = models.train(braid, tmp_path / "run", *shape, "--mock-data", *case["flags"])
    assert [step["learning_rate"] for step in steps] == pytest.approx(case["applied_lr"], rel=1e-12)
    assert [step["tokens_seen"] for step in steps] == (16 * np.cumsum(case["batch_size"])).tolist()

    name = "embedding.position_embeddings.weight"
    start = read_values(models.fresh_weights(braid, tmp_path / "start", shape))[name][-1]
    shrinkage = np.prod(1 - np.array(case["applied_lr"]) * case["applied_weight_decay"])
    assert read_values(tmp_path / "run/hf")[name][-1] == pytest.approx(start * shrinkage, rel=3e-6)


def test_the_loss_is_the_mean_over_the_whole_step(braid, device, tmp_path):
    """Samples with 5 and 200 targets, in one row, in two rows at once, and in two micro-batches."""
    short, long = models.documents([60, 201])
    records = [{"input_ids": short, "loss_mask": [0] * 55 + [1] * 5}, {"input_ids": long}]
    data = write_lines(tmp_path / "data.jsonl", records)
    model = models.flags("G-*-", "--device", device, "--fp32", "--data-path", data)
    *lines, expected = braid.json_lines("score", *model, "--grads", tmp_path / "grads.safetensors")
    assert expected["loss"] == pytest.approx(-np.mean(lines[0]["logprobs"][-5:] + lines[1]["logprobs"]), abs=1e-6)
    for length, micro, rows in [(320, 1, 1), (208, 2, 2), (208, 1, 2)]:
        batch = ("--seq-length", length, "--micro-batch-size", micro, "--global-batch-size", rows)
        [step] = models.train(braid, tmp_path / f"run-{micro}-{rows}", *model, *batch, *ONE_STEP)
        assert step["lm_loss"] == pytest.approx(expected["loss"], abs=1e-5)
        assert step["grad_norm"] == pytest.approx(expected["grad_norm"], rel=5e-5)
        assert step["tokens_seen"] == 261


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_fp32_parameters_keep_every_bit(braid, device, tmp_path, precision):
    """1 + 2^-12 is lost in both 16-bit types."""

    def with_gates(folder, value):
        checkpoint = models.fresh_weights(braid, tmp_path / folder, models.flags("G-"))
        models.edit_weights(checkpoint, lambda name, _: value if name.endswith(("A_log", "dt_bias")) else None)
        return ("--model", checkpoint, "--device", device, precision)

    fine, coarse = with_gates("fine", 1 + 2**-12), with_gates("coarse", 1)
    ids = models.documents([400])
    assert models.score(braid, tmp_path, fine, ids) != models.score(braid, tmp_path, coarse, ids)
    sample = ("--prompt", "a", "--max-new-tokens", 300, "--ignore-eos", "--json")
    assert braid.json_lines("generate", *fine, *sample) != braid.json_lines("generate", *coarse, *sample)

    models.train(braid, tmp_path / "run", *fine, "--mock-data", "--train-iters", 2, "--lr", 0)
    for saved in ("iter_0000002", "hf"):
        gates = [v for name, v in read_values(tmp_path / "run" / saved).items() if name.endswith(("A_log", "dt_bias"))]
        assert len(gates) == 2 and all((values == 1 + 2**-12).all() for values in gates)


def test_updates_too_small_for_bf16_add_up_in_the_master_weights(braid, device, tmp_path):
    start = models.fresh_weights(braid, tmp_path / "start", models.flags("G-"))
    run = ("--model", start, "--mock-data", "--train-iters", 1, "--lr", 1e-6, "--device", device, "--bf16")
    models.train(braid, tmp_path / "run", *run)
    name = "decoder.final_norm.weight"
    moved = read_values(tmp_path / "run/iter_0000001")[name] - read_values(start)[name]
    assert np.abs(moved) == pytest.approx(1e-6, rel=0.1)


def test_fresh_weights_follow_the_documented_distributions(braid, tmp_path):
    heads = ("--linear-num-key-heads", 4096, "--linear-num-value-heads", 4096, "--init-method-std", 0.02)
    seen = set()
    for seed in range(20):
        model = models.flags("G-", *heads, "--seed", seed, head=1, hidden=4)
        weights = read_values(models.fresh_weights(braid, tmp_path / str(seed), model))
        mixer = {name.split("self_attention.")[-1]: values for name, values in weights.items()}
        rates = np.exp(mixer["A_log"])
        assert 1 - 1e-6 <= rates.min() < 1.1 and 15.9 < rates.max() <= 16 + 1e-5
        assert rates.mean() == pytest.approx(8.5, abs=0.3)
        assert (mixer["dt_bias"] == 1).all() and (mixer["out_norm.weight"] == 1).all()
        assert 0.49 < np.abs(mixer["conv1d.weight"]).max() <= 0.5
        assert mixer["in_proj.weight"].std() == pytest.approx(0.02, rel=0.02)
        assert mixer["out_proj.weight"].std() == pytest.approx(0.02 / np.sqrt(2), rel=0.03)
        seen.add(mixer["A_log"].tobytes())
    assert len(seen) == 20


def test_a_tuned_model_keeps_its_sources_tensors(braid, device, tmp_path):
    """Through training, a checkpoint that stands alone, and both ways out of it."""
    source = DATA / "models/qwen3_5_vl"
    run = ("--mock-data", "--seq-length", 32, "--train-iters", 2, "--lr", 0.01, "--mtp-num-layers", 0)
    models.train(braid, tmp_path / "run", "--model", source, *run, "--device", device)
    braid("convert", "--model", tmp_path / "run", "--output", tmp_path / "again", "--to", "hf")
    before, after = read_tensors(source), read_tensors(tmp_path / "run/hf")
    assert {name: t[:2] for name, t in after.items()} == {name: t[:2] for name, t in before.items()}
    for name, tensor in before.items():
        assert (after[name] == tensor) == name.startswith(("model.visual.", "mtp.")), name
    assert read_tensors(tmp_path / "again") == after
    assert read_json(tmp_path / "again/config.json") == read_json(source / "config.json")


@pytest.mark.parametrize("pattern", ["G-*-", "G-*-/*-"])
def test_memory_never_grows_as_tokens_times_vocabulary(braid, device, pattern):
    """From 4K to 32K tokens, 248,320 words add no more than 256 do."""

    def peak(words, tokens):
        model = models.flags(pattern, "--vocab-size", words, "--seq-length", tokens, "--device", device)
        return braid.plan(*model)["peak_memory_bytes"]

    assert peak(248320, 32768) - peak(248320, 4096) <= 1.05 * (peak(256, 32768) - peak(256, 4096))


def test_the_planned_memory_is_what_a_run_takes(braid, tmp_path):
    """The plan is no mere estimate. Whole logits would be 2 GB here."""
    model = models.flags("G-", "--vocab-size", 131072, "--seq-length", 4096, "--global-batch-size", 1, hidden=8)
    plan = braid.plan(*model, "--device", "cpu")
    used = braid.peak_memory("train", *model, "--device", "cpu", "--mock-data", *ONE_STEP)
    assert 0.8 * plan["peak_memory_bytes"] < used < plan["peak_memory_bytes"] + 100e6 < 600e6


@pytest.mark.parametrize(
    "recompute",
    [
        ("full",),
        ("full", "--recompute-num-layers", 3),
        ("full", "--recompute-method", "block", "--recompute-num-layers", 3),
        ("selective", "--recompute-modules", "core_attn", "layernorm", "mlp", "gdn"),
        ("selective", "--recompute-modules", "gdn_norm_out"),
        ("selective", "--recompute-modules", "mlp_act"),
    ],
)
def test_recomputation_saves_memory_and_changes_no_bit(braid, device, tmp_path, recompute):
    dropout = ("--hidden-dropout", 0.1, "--attention-dropout", 0.1)
    run = (*models.flags("G-*-G-*-G-", *dropout), "--mock-data", "--seq-length", 200, "--global-batch-size", 2)
    run += ("--device", device, "--train-iters", 2, "--eval-iters", 0)
    stored = models.train(braid, tmp_path / "stored", *run)
    again = models.train(braid, tmp_path / "again", *run, "--recompute-granularity", *recompute)
    assert read_tensors(tmp_path / "again/hf") == read_tensors(tmp_path / "stored/hf")
    saved = stored[0]["peak_memory_bytes"] - again[0]["peak_memory_bytes"]
    assert saved > 0 if models.saves_memory(device, recompute) else saved == 0


def test_fine_tuning_defaults_to_one_pass(braid, tmp_path):
    data = write_lines(
        tmp_path / "pairs.jsonl", [{"prompt": f"{i} + 1 =", "completion": f" {i + 1}"} for i in range(40)]
    )
    model = ("--model", DATA / "models/llama", "--data-path", data, "--seq-length", 32, "--global-batch-size", 4)
    steps = models.train_unsaved(braid, tmp_path, *model)
    assert steps[0]["learning_rate"] == 1e-5
    assert steps[-1]["tokens_seen"] == sum(len(f"{i} + 1 = {i + 1}") + 1 for i in range(40))


def test_a_run_that_diverges_stops_and_one_that_cannot_fit_never_starts(braid, tmp_path):
    run = (*models.flags("G-"), "--mock-data", "--train-iters", 20, "--seq-length", 16)
    assert "so the run stops" in braid("train", *run, "--lr", 1e30, status=1).stderr
    message = braid.refused(
        "train", *run, "--seq-length", 65536, "--micro-batch-size", 16384, "--save", tmp_path / "no"
    )
    assert "--micro-batch-size" in message and not (tmp_path / "no").exists()


def test_a_profile_names_the_operations_and_changes_no_bit(braid, device, tmp_path):
    run = (*models.flags("G-*E"), "--mock-data", "--train-iters", 4, "--seq-length", 64, "--device", device)
    log = braid("train", *run, "--profile", "--save", tmp_path / "timed").stderr
    braid("train", *run, "--save", tmp_path / "plain")
    assert read_tensors(tmp_path / "timed/hf") == read_tensors(tmp_path / "plain/hf")
    shares = {row[0]: float(row[1]) for row in re.findall(r"^  (\S+) +\d+ +[\d.]+ +([\d.]+)%", log, re.MULTILINE)}
    assert {"scan_backward", "attention", "experts", "cross_entropy", "optimiser_and_host"} <= shares.keys()
    assert sum(shares.values()) == pytest.approx(100, abs=2)


def test_metrics_on_standard_output_leave_the_log_that_it_goes_to(braid, tmp_path):
    log = tmp_path / "job.log"
    log.write_text("the job's own line\n")
    run = (*models.flags("-"), "--mock-data", "--seq-length", 8, *ONE_STEP, "--metrics-file", "/dev/stdout")
    with log.open("a") as stream:
        subprocess.run([braid.path, "train", *map(str, run)], stdout=stream, check=True)
    first, second = log.read_text().splitlines()
    assert first == "the job's own line" and second.startswith('{"iteration":1,')


TINY = ("--hybrid-layer-pattern=-", "--hidden-size", 8, "--max-position-embeddings", 1024, "--device", "cpu")


@pytest.mark.parametrize(
    ("flag", "value"), [("--global-batch-size", 100_000_000), ("--step-batch-size-schedule", "0:100000000")]
)
def test_a_step_too_large_for_the_host_is_refused(braid, flag, value):
    message = braid.refused("train", *TINY, "--mock-data", "--train-iters", 10, flag, value, timeout=10)
    assert f"Lower {flag}" in message


def test_a_batch_larger_than_the_data_takes_only_its_rows(braid, tmp_path):
    data = write_lines(tmp_path / "a.jsonl", [{"prompt": "Q", "completion": "A"}])
    braid("train", *TINY, "--data-path", data, "--global-batch-size", 100_000_000, timeout=20)
