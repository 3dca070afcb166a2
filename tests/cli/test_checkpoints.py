"""Saving, resuming, and refusing to resume."""

import shutil

import models
import pytest
from files import DATA, read_json, read_lines, write_documents

PROSE = DATA / "megatron/data/prose.jsonl"


def run_flags(kind, folder, pattern="G-*-/*-"):
    """Ten steps with dropout, accumulation, clipping, a schedule and validation."""
    model = models.flags(pattern, "--hidden-dropout", 0.1, "--attention-dropout", 0.1, head=64)
    steps = ("--train-iters", 10, "--global-batch-size", 4, "--micro-batch-size", 2, "--split", "80,20,0")
    steps += ("--eval-interval", 3, "--eval-iters", 1)
    if kind == "text":
        return (*model, *steps, "--data-path", PROSE, "--seq-length", 96)
    data = write_documents(folder / "packed.jsonl", models.documents([1, 7, 64, 65, 150, 30, 2, 99] * 8))
    return (*model, *steps, "--data-path", data, "--seq-length", 200, "--sft")


@pytest.mark.parametrize("precision", ["--fp32", "--bf16"])
@pytest.mark.parametrize("kind", ["text", "packed"])
def test_ten_steps_equal_five_a_restart_and_five(braid, device, tmp_path, kind, precision):
    run = (*run_flags(kind, tmp_path), "--device", device, precision)
    whole = models.train(braid, tmp_path / "whole", *run)
    assert len(models.train(braid, tmp_path / "parts", *run, "--exit-interval", 5)) == 5
    assert not (tmp_path / "parts/hf").exists()
    parts = models.train(braid, tmp_path / "parts", *run, "--exit-interval", 5)
    assert models.without_times(parts) == models.without_times(whole)
    assert [step["iteration"] for step in whole if "validation_loss" in step] == [3, 6, 9, 10]
    for saved in ("iter_0000010", "hf"):
        assert models.files_of(tmp_path / "parts" / saved) == models.files_of(tmp_path / "whole" / saved)


def test_the_same_run_gives_the_same_bits(braid, device, tmp_path):
    """Whatever the number of threads; another seed does not."""
    run = (*run_flags("packed", tmp_path, "GE*-/*E"), "--moe-ffn-hidden-size", 16, "--device", device)
    run += ("--train-iters", 20)
    results = []
    for name, more in [("first", ("--threads", 1)), ("second", ("--threads", 3)), ("other", ("--seed", 1))]:
        models.train(braid, tmp_path / name, *run, *more)
        results.append(models.files_of(tmp_path / name / "iter_0000020"))
    assert results[0] == results[1] != results[2]


@pytest.fixture
def half_done(braid, tmp_path):
    run = (*run_flags("text", tmp_path), "--device", "cpu", "--save", tmp_path / "run")
    braid("train", *run, "--exit-interval", 5, "--save-interval", 2)
    return run


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (("--hidden-size", 64), "--hidden-size was 32"),
        (("--lr", 0.5), "--override-opt-param-scheduler"),
        (("--seed", 5), "--seed"),
        (("--split", "70,30,0"), "--allow-data-change"),
        (("--data-path", DATA / "megatron/data/small.jsonl"), "other data than --data-path"),
    ],
)
def test_a_checkpoint_of_another_run_is_refused_and_left_alone(braid, tmp_path, half_done, change, words):
    before = models.files_of(tmp_path / "run")
    assert words in braid.refused("train", *half_done, *change)
    assert models.files_of(tmp_path / "run") == before


@pytest.mark.parametrize(
    "sizes, words",
    [
        (("*", "--hidden-size", 1088, "--num-attention-heads", 1), "--kv-channels is 1088"),
        (("M", "--hidden-size", 8200, "--mamba-head-dim", 1), "--mamba-num-heads is 16400"),
        (("-", "--hidden-size", 300000), "--ffn-hidden-size is 1200000"),
    ],
)
def test_a_derived_size_that_no_checkpoint_could_hold_is_refused(braid, sizes, words):
    assert words in braid.refused("plan", "--device", "cpu", "--vocab-size", 32, "--hybrid-layer-pattern", *sizes)


def test_a_run_from_other_weights_is_refused(braid, tmp_path):
    run = ("--mock-data", "--train-iters", 1, "--save", tmp_path / "run")
    starts = [models.fresh_weights(braid, tmp_path / str(seed), models.flags("G-", "--seed", seed)) for seed in (1, 2)]
    braid("train", "--model", starts[0], *run)
    assert "other weights" in braid.refused("train", "--model", starts[1], *run)


def test_resuming_from_an_older_checkpoint_has_each_step_once(braid, tmp_path, half_done):
    (tmp_path / "run/latest_checkpointed_iteration.txt").write_text("2\n")
    (tmp_path / "run/iter_0000001").mkdir()  # not braid's, so never removed
    braid("train", *half_done, "--save-interval", 2, "--keep-last", 2)
    assert [step["iteration"] for step in read_lines(tmp_path / "run/metrics.jsonl")] == list(range(1, 11))
    assert sorted(p.name for p in (tmp_path / "run").glob("iter_*")) == ["iter_0000001", "iter_0000008", "iter_0000010"]


def test_load_goes_on_and_finetune_starts_again(braid, tmp_path, half_done):
    loading = (*half_done, "--load", tmp_path / "run")
    went_on = models.train(braid, tmp_path / "on", *loading)
    again = models.train(braid, tmp_path / "again", *loading, "--finetune")
    first = models.train(braid, tmp_path / "run", *half_done)
    assert models.without_times(went_on) == models.without_times(first[5:])
    assert again[0]["iteration"] == 1 and again[0]["lm_loss"] < first[0]["lm_loss"]


@pytest.mark.parametrize("version", [1, 2])
def test_a_checkpoint_of_each_format_still_scores_and_resumes(braid, tmp_path, version):
    """The expected numbers are braid's own, from the release that wrote the files."""
    stored = DATA / f"checkpoint_v{version}"
    expected = read_json(stored / "expected.json")
    [logprobs], _ = models.score(braid, tmp_path, ("--model", stored / "run", "--fp32"), [expected["input_ids"]])
    assert logprobs == pytest.approx(expected["logprobs"], abs=2e-4)
    shutil.copytree(stored / "run", tmp_path / "run")
    steps = models.train(braid, tmp_path / "run", stored / "run.yaml", "--data-path", PROSE, "--fp32")
    assert [step["lm_loss"] for step in steps] == pytest.approx(expected["losses"], abs=3e-4)
