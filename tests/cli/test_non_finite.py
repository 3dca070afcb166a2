"""Steps whose loss or gradient is not finite."""

import shutil

import layouts
import models
import numpy as np
import pytest
from files import read_lines, read_tensors, write_documents, write_lines
from rl_task import Task

SKIP = "--no-check-for-nan-in-loss-and-grad"
POISON = 255  # an id that only some documents have
EMBEDDING = "embedding.word_embeddings.weight"
MODEL = models.flags("G-*E/*E", "--untie-embeddings-and-output-weights", "--moe-ffn-hidden-size", 16)
MODEL += ("--moe-router-score-function", "sigmoid", "--moe-router-enable-expert-bias")
RUN = ("--sft", "--seq-length", 20, "--global-batch-size", 2, "--lr", 0.01, "--lr-decay-style", "constant")
RUN += ("--lr-warmup-fraction", 0, "--threads", 1)


def spoil(checkpoint, name, value=np.nan, rows=slice(None)):
    def change(found, values):
        if found != name:
            return None
        values = values.copy()
        values[rows] = value
        return values

    assert name in read_tensors(checkpoint)
    models.edit_weights(checkpoint, change)
    (checkpoint / "checksums.json").unlink(missing_ok=True)
    return checkpoint


def full_rows(folder, count, poisoned=()):
    """Each document fills a row. Lines count from 1."""
    documents = [[id % POISON for id in ids] for ids in models.documents([20] * count)]
    for line in poisoned:
        documents[line - 1][7] = POISON
    return write_documents(folder / "data.jsonl", documents)


def state_of(checkpoint):
    return {file.name: read_tensors(file) for file in checkpoint.glob("*.safetensors")}


@pytest.mark.parametrize(
    ("more", "ranks"),
    [
        (("--fp32",), 1),
        (("--bf16", "--optimizer", "muon", "--recompute-granularity", "full"), 1),
        (("--fp16", "--initial-loss-scale", 8), 1),
        (("--fp32", "--use-megatron-fsdp", "--expert-model-parallel-size", 2), 2),
        (("--fp32", "--pipeline-model-parallel-size", 2), 2),
    ],
    ids=["adam", "muon", "fp16", "sharded", "stages"],
)
def test_a_skipped_step_changes_nothing_and_names_its_documents(braid, device, tmp_path, more, ranks):
    start = spoil(models.fresh_weights(braid, tmp_path / "start", MODEL), EMBEDDING, rows=POISON)
    data = full_rows(tmp_path, 8, poisoned=[3])
    run = ("train", "--model", start, *RUN, "--data-path", data, "--device", device, *more, SKIP, "--train-iters", 8)
    run += ("--qk-clip", "--qk-clip-threshold", 0.1, "--save-interval", 1)
    log = braid(*run, "--save", tmp_path / "run", ranks=ranks).stderr
    steps = read_lines(tmp_path / "run/metrics.jsonl")
    skipped = [step["iteration"] for step in steps if step["grad_norm"] is None]
    assert len(skipped) == 2
    assert skipped == [step["iteration"] for step in steps if step.get("non_finite") == "embedding"]
    warning = f"the forward pass of embedding (the embedding). The step is skipped. Its documents: {data}:3; "
    assert log.count(warning) == 2
    saved = [state_of(tmp_path / f"run/iter_{step:07}") for step in range(1, 9)]
    for step in range(2, 9):
        assert (saved[step - 1] == saved[step - 2]) == (step in skipped)

    # A run that goes on from just after the step has not met the search for the layer, and must not differ.
    resumed = ("--load", tmp_path / "run", "--ckpt-step", skipped[0], "--save", tmp_path / "resumed")
    braid(*run, *resumed, ranks=ranks)
    assert state_of(tmp_path / "resumed/iter_0000008") == saved[-1]


def test_by_default_the_run_stops_and_saves_nothing_of_the_step(braid, device, tmp_path):
    start = spoil(models.fresh_weights(braid, tmp_path / "start", MODEL), EMBEDDING, rows=POISON)
    data = full_rows(tmp_path, 8, poisoned=[5])
    run = ("train", "--model", start, *RUN, "--data-path", data, "--device", device, "--save", tmp_path / "run")
    errors = braid(*run, "--global-batch-size", 1, "--save-interval", 1, status=1).stderr
    done = len(read_lines(tmp_path / "run/metrics.jsonl"))
    assert f"step {done + 1} has a loss that is not finite" in errors and f"Its documents: {data}:5." in errors
    assert len(list((tmp_path / "run").glob("iter_*"))) == done > 0 and SKIP in errors


@pytest.fixture(scope="module")
def every_kind(braid, tmp_path_factory):
    flags = models.flags(layouts.layout("one").pattern, *layouts.SIZES, "--untie-embeddings-and-output-weights")
    return models.fresh_weights(braid, tmp_path_factory.mktemp("every_kind"), flags)


def first_matrix(checkpoint, scope):
    tensors = read_tensors(checkpoint)
    return next(n for n, t in tensors.items() if n.startswith(scope) and len(t.shape) == 2 and "indexer" not in n)


@pytest.mark.parametrize(
    ("scope", "mode"),
    [
        *[(f"decoder.layers.{layer}", "one") for layer in range(len("".join(layouts.SEGMENTS)))],
        ("output_layer", "one"),
        ("mtp.layers.0.eh_proj", "one"),
        ("mtp.layers.0.transformer_layer.layers.1", "one"),
        ("decoder.layers.4", "expert"),
        ("decoder.layers.2", "sequence"),
        ("decoder.layers.7", "chunkwise"),
        ("decoder.layers.10", "fsdp"),
    ],
)
def test_the_first_layer_is_named(braid, device, tmp_path, every_kind, scope, mode):
    start = spoil(shutil.copytree(every_kind, tmp_path / "start"), first_matrix(every_kind, f"{scope}."))
    where = layouts.layout(mode)
    run = ("--model", start, *RUN, "--data-path", layouts.ragged_documents(tmp_path), "--seq-length", 75, *where.flags)
    errors = braid("train", *run, "--device", device, status=1, ranks=where.ranks).stderr
    assert f"the forward pass of {scope.removesuffix('.eh_proj')} (" in errors and errors.count("is not finite") == 1


@pytest.mark.parametrize(("stages", "lora"), [(1, ()), (2, ()), (1, ("--lora-rank", 2))])
def test_a_gradient_that_overflows_in_one_layer_names_it(braid, device, tmp_path, stages, lora):
    """Layer 3's gain is 0, so its huge matrices act only on the gradient."""
    start = models.fresh_weights(braid, tmp_path / "start", models.flags("*-**"))
    spoil(start, "decoder.layers.3.self_attention.linear_qkv.layer_norm_weight", 0)
    for matrix in ("linear_qkv", "linear_proj"):
        spoil(start, f"decoder.layers.3.self_attention.{matrix}.weight", 1e30)
    run = ("--model", start, *RUN, "--data-path", full_rows(tmp_path, 2), "--pipeline-model-parallel-size", stages)
    errors = braid("train", *run, *lora, "--device", device, status=1, ranks=stages).stderr
    assert "step 1 has a gradient that is not finite" in errors
    assert "the backward pass of decoder.layers.3 (attention)" in errors


def test_a_loss_that_overflows_with_a_finite_gradient_is_skipped(braid, device, tmp_path):
    """Two logits are finite, and their difference is not."""
    start = models.fresh_weights(braid, tmp_path / "start", models.flags("-", "--untie-embeddings-and-output-weights"))
    spoil(start, EMBEDDING, 1e6)
    spoil(start, "output_layer.weight", 8e36, rows=1)
    spoil(start, "output_layer.weight", -8e36, rows=2)
    data = write_documents(tmp_path / "data.jsonl", [[3, 2] + [1] * 18] * 2)
    (step,) = models.train(
        braid, tmp_path / "run", "--model", start, *RUN, "--data-path", data, "--device", device, SKIP
    )
    assert step["lm_loss"] is None and step["non_finite"] == "output_layer"
    assert read_tensors(tmp_path / "run/iter_0000001") == read_tensors(start)


def test_a_run_does_not_skip_for_ever_and_a_long_list_goes_to_a_file(braid, tmp_path):
    start = spoil(models.fresh_weights(braid, tmp_path / "start", MODEL), EMBEDDING)
    data = write_documents(tmp_path / "data.jsonl", models.documents([2] * 100))
    run = ("--model", start, *RUN, "--data-path", data, "--global-batch-size", 10, "--train-iters", 9)
    run += ("--device", "cpu")
    errors = braid("train", *run, SKIP, "--max-non-finite-steps", 2, "--save", tmp_path / "run", status=1).stderr
    listing = tmp_path / "run/non_finite_step_0000003.txt"
    assert errors.count("The step is skipped") == 2 and f"all listed in {listing}" in errors
    assert sorted(listing.read_text().split()) == sorted(f"{data}:{line}" for line in range(1, 101))


def test_rows_of_a_stream_name_every_document_that_they_touch(braid, tmp_path):
    start = spoil(models.fresh_weights(braid, tmp_path / "start", MODEL), EMBEDDING, rows=ord("~"))
    data = write_lines(tmp_path / "text.jsonl", [{"text": "a~b" if line == 17 else "abc"} for line in range(1, 41)])
    run = ("--model", start, "--data-path", data, "--seq-length", 8, "--global-batch-size", 1, "--split", "100,0,0")
    errors = braid("train", *run, "--device", "cpu", status=1).stderr
    places = errors.split("Its documents: ")[1].split(".\n")[0].split("; ")
    assert f"{data}:17" in places and len(places) <= 4


@pytest.mark.parametrize("ranks", [1, 2])
def test_rl_skips_or_stops_and_names_its_prompts(braid, device, tmp_path, ranks):
    """Sampling does not use the layers that predict further tokens."""
    start = models.fresh_weights(braid, tmp_path / "start", MODEL)
    spoil(start, "mtp.layers.0.eh_proj.weight")
    task, run = Task(braid, tmp_path), ("--enable-mtp-training", "--num-rollout", 2, "--device", device)
    steps = task.run("skipped", *run, SKIP, model=("--model", start), ranks=ranks)
    assert [step["non_finite"] for step in steps] == ["mtp.layers.0"] * 2
    assert read_tensors(tmp_path / "skipped/iter_0000002") == read_tensors(start)
    errors = braid("rl", "--model", start, *task.flags, *task.reward, *run, status=1, ranks=ranks).stderr
    assert f"Its documents: {task.prompts}:1; {task.prompts}:2." in errors


def test_rl_names_the_prompt_and_the_layer_that_fail_in_sampling(braid, device, tmp_path):
    start = spoil(models.fresh_weights(braid, tmp_path / "start", MODEL), "decoder.layers.1.mlp.linear_fc2.weight")
    task = Task(braid, tmp_path)
    errors = braid("rl", "--model", start, *task.flags, *task.reward, "--device", device, status=1).stderr
    assert f"{task.prompts}:1: " in errors and "the forward pass of decoder.layers.1 " in errors
