"""What `plan` says of many ranks."""

import subprocess
import sys

import layouts
import models
import pytest
from conftest import launcher

HUGE = (
    *("--preset", "nemotron-3-nano", "--hybrid-layer-pattern", "MEMEMEM*E" * 10 + "/*E", "--hidden-size", 8192),
    *("--num-experts", 256, "--moe-ffn-hidden-size", 2304, "--mamba-num-heads", 256, "--num-attention-heads", 64),
)
REPORT_MEMORY = """
import os, subprocess, sys
most = os.wait4(subprocess.Popen(sys.argv[1:]).pid, 0)[2].ru_maxrss * 1024
os.write(1, f" {most} ".encode())  # one write, so that the ranks' numbers stay apart
"""


@pytest.mark.parametrize(
    ("model", "gpus"), [(("--preset", "ling-v3-tiny"), 8), (HUGE, 1024)], ids=["Ling-V3 Tiny", "400B"]
)
def test_the_layouts_fit_and_come_fastest_first(braid, model, gpus):
    found = braid.plan(*model, "--gpus", gpus, "--gpu-memory", 80)["layouts"]
    assert len(found) >= 3
    assert [entry["step_seconds"] for entry in found] == sorted(entry["step_seconds"] for entry in found)
    for entry in found:
        sizes = [entry[f"{axis}_parallel_size"] for axis in ("tensor_model", "context", "pipeline_model", "data")]
        assert sizes[0] * sizes[1] * sizes[2] * sizes[3] == gpus
        assert entry["peak_memory_bytes"] <= 80e9
    for entry in (found[0], found[-1]):
        assert braid.plan(*model, "--gpus", gpus, *entry["flags"])["peak_memory_bytes"] == entry["peak_memory_bytes"]


def test_the_gpus_are_not_taken_for_the_machine_at_hand(braid):
    planned = braid.plan(*HUGE, "--gpus", 1024)
    assert planned["layouts"] and "bfloat16" in {tensor["dtype"] for tensor in planned["tensors"]}
    exact = braid.plan(*models.flags("*-"), "--gpus", 2, "--fp32")
    assert {tensor["dtype"] for tensor in exact["tensors"]} == {"float32"}


def test_a_slow_network_is_spared(braid):
    """With one GPU to a node and a hundredth of the speed, only a pipeline's borders are worth sending."""
    model = ("--preset", "ling-v3-tiny", "--gpus", 8, "--gpu-memory", 200, "--global-batch-size", 64)
    near, far = (
        braid.plan(*model, *more)["layouts"][0] for more in ((), ("--gpus-per-node", 1, "--network-speed", 0.5))
    )
    assert near["pipeline_model_parallel_size"] < far["pipeline_model_parallel_size"] == 8
    assert near["step_seconds"] < far["step_seconds"]


def test_the_users_choices_are_kept_and_nothing_fitting_is_no_error(braid):
    model = ("--preset", "ling-v3-tiny", "--gpus", 8)
    found = braid.plan(*model, "--gpu-memory", 200, "--tensor-model-parallel-size", 2)["layouts"]
    assert {entry["tensor_model_parallel_size"] for entry in found} == {2}
    assert "None fits" in braid("plan", *model, "--gpu-memory", 1).stdout


def test_every_proposed_layout_trains(braid, tmp_path):
    model = (*models.flags("M-G*EK+E/*E", *layouts.SIZES), "--device", "cpu", "--threads", 1, "--seq-length", 32)
    run = ("--mock-data", "--train-iters", 2, "--eval-iters", 0)
    expected = models.train(braid, tmp_path / "alone", *model, *run)
    for number, entry in enumerate(braid.plan(*model, "--gpus", 2)["layouts"]):
        found = models.train(braid, tmp_path / str(number), *model, *run, *entry["flags"], ranks=2)
        layouts.assert_same_metrics(found, expected, ("lm_loss", "grad_norm"))
        assert found[0]["peak_memory_bytes"] == entry["peak_memory_bytes"]


def resident_bytes(braid, *flags):
    """The most of each of four ranks."""
    command = [*launcher(4), sys.executable, "-c", REPORT_MEMORY, braid.path, "train", *flags]
    result = subprocess.run([str(word) for word in command], capture_output=True, text=True, check=True, timeout=600)
    return [int(word) for word in result.stdout.split()]


@pytest.mark.parametrize(
    "model",
    [
        models.flags("*-" * 24, "--ffn-hidden-size", 1024, hidden=1024),
        models.flags("*-*E", "--vocab-size", 32000, hidden=1024),
    ],
    ids=["many small layers", "most weights in one bucket"],
)
def test_a_fully_sharded_rank_holds_a_quarter_and_what_plan_says(braid, tmp_path, model):
    """Saving and exporting are part of the run. The process itself and MPI are measured with a tiny model."""
    braid.needs_true_memory()
    settings = ("--device", "cpu", "--threads", 1, "--seq-length", 16, "--global-batch-size", 4, "--use-megatron-fsdp")
    run = (*settings, "--mock-data", "--train-iters", 1, "--eval-iters", 0)
    planned, alone = braid.plan(*model, *settings, "--gpus", 4), braid.plan(*model, *settings)
    assert planned["state_memory_bytes"] == pytest.approx(alone["state_memory_bytes"] / 4, rel=0.01)
    idle = max(resident_bytes(braid, *models.flags("*-"), *run))
    measured = resident_bytes(braid, *model, *run, "--save", tmp_path)
    assert [size - idle for size in measured] == pytest.approx([planned["peak_memory_bytes"]] * 4, rel=0.1)


def test_the_slurm_example_fits(braid):
    planned = braid.plan("examples/slurm/ling-16-gpus.yaml", "--gpus", 16, "--device", "cpu")
    assert planned["ranks"] == 16
    assert planned["peak_memory_bytes"] < 80e9


def test_the_memory_of_a_step_does_not_grow_with_its_rows(braid):
    shape = ("--num-layers", 4, "--hidden-size", 32, "--num-attention-heads", 2, "--seq-length", 16, "--device", "cpu")
    plan = ("plan", *shape, "--pipeline-model-parallel-size", 2, "--json", "--global-batch-size")
    [few], [many] = braid.json_lines(*plan, 64), braid.json_lines(*plan, 2**30)
    assert many["peak_memory_bytes"] == few["peak_memory_bytes"]
