"""The pitfalls of tests/README.md that no other file covers, and the upkeep of that table and of the planted faults."""

import re
import runpy
import shutil
import subprocess

import models
import numpy as np
import pytest
from conftest import ROOT
from files import read_lines, read_values, write_documents, write_lines


@pytest.mark.parametrize("balance", ["aux_loss", "seq_aux_loss", "global_aux_loss"])
def test_a_balance_loss_keeps_its_weight_on_two_ranks(braid, tmp_path, balance):
    """Each of two data ranks takes the row that one rank takes alone. With beta1 at 0 the first moment is the gradient,
    and what the coefficient adds to it is the balance loss's own."""
    data = write_documents(tmp_path / "data.jsonl", models.documents([48]) * 2)
    model = models.flags("E", "--moe-ffn-hidden-size", 16, "--moe-router-load-balancing-type", balance)
    step = ("--data-path", data, "--sft", "--seq-length", 48, "--train-iters", 1, "--lr", 0, "--adam-beta1", 0)
    step += ("--clip-grad", 0, "--micro-batch-size", 1, "--device", "cpu", "--threads", 1)

    def router_gradient(ranks, coefficient):
        folder = tmp_path / f"{ranks}-{coefficient}"
        more = ("--global-batch-size", ranks, "--moe-aux-loss-coeff", coefficient, "--save", folder)
        braid("train", *model, *step, *more, ranks=ranks)
        return read_values(folder / "iter_0000001/first_moment.safetensors")["decoder.layers.0.mlp.router.weight"]

    without = router_gradient(1, 0)
    alone, shared = (router_gradient(ranks, 10) - without for ranks in (1, 2))
    assert np.linalg.norm(alone) > np.linalg.norm(without)
    assert np.linalg.norm(shared - alone) < 1e-5 * np.linalg.norm(alone)


def test_a_presets_balance_loss_goes_on_after_load(braid, tmp_path):
    """Under --load the checkpoint describes the model, and its description does not have the coefficient."""
    run = (*models.flags("E"), "--mock-data", "--seq-length", 16, "--train-iters", 2, "--eval-iters", 0)
    whole = models.train(braid, tmp_path / "whole", *run)
    models.train(braid, tmp_path / "half", *run, "--exit-interval", 1)
    [resumed] = models.train(braid, tmp_path / "rest", *run, "--load", tmp_path / "half")
    assert resumed["load_balancing_loss"] == whole[1]["load_balancing_loss"]
    assert models.files_of(tmp_path / "rest/iter_0000002") == models.files_of(tmp_path / "whole/iter_0000002")


def test_memory_of_rl_never_grows_as_tokens_times_vocabulary(braid, tmp_path):
    """The plan for passes of 4K and of 32K tokens, with entropies, a reference and MTP."""
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"prompt": "7", "label": "7"}])
    run = ("--prompt-data", prompts, "--reward", "exact", "--num-rollout", 1, "--n-samples-per-prompt", 2)
    run += ("--use-kl-loss", "--entropy-coef", 0.01, "--enable-mtp-training", "--device", "cpu", "--threads", 1)

    def peak(words, tokens):
        model = models.flags("-/-", "--vocab-size", words, "--max-tokens-per-gpu", tokens, hidden=2)
        early_stops = ("--rollout-max-response-len", tokens // 2, "--rollout-stop-token-ids", *range(words // 16))
        braid("rl", *model, *run, *early_stops, "--metrics-file", tmp_path / f"{words}-{tokens}")
        return read_lines(tmp_path / f"{words}-{tokens}")[0]["peak_memory_bytes"]

    assert 0 < peak(248320, 32768) - peak(248320, 4096) <= 1.05 * (peak(256, 32768) - peak(256, 4096))


def test_a_missing_gpu_is_an_error_and_not_the_cpu(braid, tmp_path):
    run = (*models.flags("-"), "--mock-data", "--train-iters", 1, "--device", "cuda", "--save", tmp_path / "run")
    assert "use the cpu" in braid.refused("train", *run, env={"CUDA_VISIBLE_DEVICES": ""}).lower()
    assert not (tmp_path / "run").exists()


def test_a_build_without_its_tools_names_their_packages(tmp_path):
    """On this PATH there is no compiler, and nothing that could install one."""
    (programs := tmp_path / "bin").mkdir()
    for name in ("bash", "env", "basename", "dirname", "nproc", "uname", "cut", "xargs", "echo"):
        (programs / name).symlink_to(shutil.which(name))
    shutil.copytree(ROOT / "scripts", tmp_path / "scripts")
    result = subprocess.run([tmp_path / "scripts/build"], env={"PATH": programs}, capture_output=True, text=True)
    assert result.returncode == 1
    assert re.search("apt-get install gcc .*cmake .*libjson-c-dev", result.stderr)


def test_every_test_in_the_table_exists():
    rows = [line for line in (ROOT / "tests/README.md").read_text().splitlines() if line.startswith("| ")]
    named = [re.findall(r"`(\w+/test_\w+\.\w+)` ([^;|]+?) *[;|]", row) for row in rows]
    assert sum(map(bool, named)) >= 29
    for file, names in (pair for row in named for pair in row):
        source = (ROOT / "tests" / file).read_text()
        assert all(name in source for name in re.findall("`([^`]+)`", names)), (file, names)


def test_every_fault_can_still_be_planted():
    for fault in runpy.run_path(str(ROOT / "scripts/plant_faults.py"))["FAULTS"]:
        assert (ROOT / fault.file).read_text().count(fault.right) == 1, fault.title
