"""Layouts that cannot work, and ranks or hosts that die or stall."""

import contextlib
import os
import shutil
import signal
import subprocess

import layouts
import models
import pytest
from conftest import launcher
from files import read_lines, write_documents
from processes import errors_after_kill, ranks_of, wait_for

RUN = ("--mock-data", "--seq-length", 32, "--eval-iters", 0, "--device", "cpu", "--threads", 1)
TENSOR, STAGES = "--tensor-model-parallel-size", "--pipeline-model-parallel-size"
LAYOUT = "--pipeline-model-parallel-layout"
COPRIME_SIZES = (TENSOR, 65536, "--context-parallel-size", 65535)
COPRIME_SIZES += ("--expert-tensor-parallel-size", 65533, "--expert-model-parallel-size", 65531)


@pytest.mark.parametrize(
    ("pattern", "flags", "message"),
    [
        (
            "*-",
            (TENSOR, 3),
            f"{TENSOR} is 3, which does not divide --num-attention-heads, 2.\n       This model can take 1 or 2.",
        ),
        ("M-", (TENSOR, 2), "does not divide --mamba-num-groups, 1.\n       This model can take only 1."),
        ("G-", (TENSOR, 4), "does not divide --linear-num-key-heads, 2"),
        ("*E", ("--expert-model-parallel-size", 3), "--num-experts, 8.\n       This model can take 1, 2, 4 or 8."),
        ("*E", ("--expert-tensor-parallel-size", 3), "does not divide --moe-ffn-hidden-size, 256"),
        (
            "*-*-",
            (STAGES, 3),
            "3 stages cannot divide 4 layers evenly.\n       So many layers can go to 1, 2 or 4 stages",
        ),
        ("*|-*|-", (STAGES, 2), "makes 3 segments, so it can only be 1 or 3"),
        ("*-|*-", (STAGES, 2, "--decoder-last-pipeline-num-layers", 1), "does not go with the | in the pattern"),
        ("*-*-", (STAGES, 2, "--decoder-last-pipeline-num-layers", 5), "all the rest of the model's 4 layers"),
        ("*-*-", (STAGES, 2, "--num-virtual-stages-per-pipeline-rank", 3), "It can be 1 or 2."),
        ("*-*-", (STAGES, 2, LAYOUT, "Et|tL"), "has 2 layers (t), but the model has 4"),
        ("*-*-", (STAGES, 2, LAYOUT, "E(tt|tt"), "is malformed"),
        ("*-*-", (STAGES, 2, LAYOUT, "Et*99999999999|L"), "is malformed"),
        ("*-*-", (STAGES, 2, LAYOUT, "Ettm|ttL"), "end with any m and then L in one segment"),
        ("*-", (TENSOR, 2, "--gpus", 3), f"{TENSOR} is 2, but on 3 processes it can only be 1 or 3."),
        ("*E", (*COPRIME_SIZES, "--gpus", 8), "call for more than 1048576 ranks"),  # their product passes 2^63
        ("*-", ("--num-distributed-optimizer-instances", 2), "needs --use-distributed-optimizer"),
    ],
)
def test_a_layout_that_cannot_work_is_refused(braid, pattern, flags, message):
    assert message in braid.refused("plan", *models.flags(pattern), *flags, "--device", "cpu")


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ((TENSOR, 4), f"{TENSOR} is 4, but on 2 processes it can only be 1 or 2."),
        (("--global-batch-size", 3), "Make it a multiple of 2, such as 4."),
        (("--no-such-flag",), "no-such-flag"),
    ],
)
def test_all_ranks_refuse_with_one_message(braid, flags, message):
    errors = braid.refused("train", *models.flags("*-"), *RUN, "--train-iters", 1, *flags, ranks=2)
    assert message in errors
    assert errors.count("braid: ") == 1


def test_hosts_with_different_files_under_one_name_are_refused(braid, tmp_path):
    for rank in range(2):
        (tmp_path / str(rank)).mkdir()
        write_documents(tmp_path / f"{rank}/ids.jsonl", models.documents([40] * 20, seed=rank))
    in_own_folder = ("sh", "-c", 'cd "$OMPI_COMM_WORLD_RANK" && exec "$@"', "sh")
    run = ("train", *models.flags("*-"), "--data-path", "ids.jsonl", "--seq-length", 32, "--device", "cpu")
    command = [str(word) for word in (*launcher(2), *in_own_folder, braid.path, *run)]
    result = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=120)
    assert result.returncode == 2
    assert "rank 1 has other data than rank 0" in result.stderr


def test_a_launcher_of_another_mpi_is_refused(braid):
    """Its processes would each be a world of one."""
    launcher(2)
    foreign = {"PMI_SIZE": 2, "ASAN_OPTIONS": "detect_leaks=0"}  # Open MPI leaks
    errors = braid.refused("train", *models.flags("*-"), *RUN, "--train-iters", 1, env=foreign)
    assert "the launcher started 2 processes, but MPI connected 1" in errors


def steps_saved(folder):
    marker = folder / "latest_checkpointed_iteration.txt"
    return int(marker.read_text()) if marker.exists() else 0


@contextlib.contextmanager
def running_job(command, folder):
    """Yields the launcher's process once the run has saved a checkpoint."""
    job = subprocess.Popen([str(word) for word in command], stderr=subprocess.PIPE, encoding="utf-8")
    try:
        wait_for(job, lambda: steps_saved(folder) > 0)
        assert steps_saved(folder) > 0, job.stderr.read()
        yield job
    finally:
        job.terminate()
        job.wait()


STALLED = "another rank has not answered for 3s, so the job ends"
LOSSES = {
    "stalls": (signal.SIGSTOP, STALLED, ()),
    "stalls before a sum that goes in pieces": (signal.SIGSTOP, STALLED, ("--ffn-hidden-size", 8192)),
    "dies": (signal.SIGKILL, "exited on signal 9", ()),
}


@pytest.mark.parametrize("case", LOSSES)
def test_a_rank_that_is_lost_ends_the_job(braid, tmp_path, case):
    stroke, message, sizes = LOSSES[case]
    run = ("--train-iters", 10**4, "--save", tmp_path, "--save-interval", 2, "--keep-last", 1, "--log-interval", 10**4)
    start = [word for word in launcher(2) if word != "--quiet"]
    model = models.flags("G-*-", *sizes)
    command = (*start, braid.path, "train", *model, *RUN, *run, "--distributed-timeout-minutes", 0.05)
    with running_job(command, tmp_path) as job:
        os.kill(ranks_of(job)[1], stroke)
        errors = errors_after_kill(job)
    assert job.returncode != 0
    assert message in errors


@pytest.fixture
def two_hosts(tmp_path):
    """The names of two network namespaces that a cable joins, and the words that start a rank in each."""
    launcher(2)
    names = [f"braid{os.getpid()}{letter}" for letter in "ab"]
    if not shutil.which("ip") or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode != 0:
        pytest.skip("making network namespaces needs root and iproute2")
    try:
        set_up = [
            f"netns add {names[1]}",
            f"link add cable netns {names[0]} type veth peer name cable netns {names[1]}",
        ]
        for number, name in enumerate(names, 1):
            set_up += [
                f"-n {name} {words}"
                for words in (f"address add 10.213.0.{number}/24 dev cable", "link set cable up", "link set lo up")
            ]
        for words in set_up:
            subprocess.run(["ip", *words.split()], check=True)
        agent = tmp_path / "log-in"  # stands for ssh
        agent.write_text(f'#!/bin/sh\nshift\nexec ip netns exec {names[1]} unshare --uts sh -c "hostname second; $*"\n')
        agent.chmod(0o755)
        settings = f"--allow-run-as-root --bind-to none --mca plm_rsh_agent {agent} --mca btl self,tcp --mca pml ob1"
        settings += " -x ASAN_OPTIONS=detect_leaks=0"
        yield names, ["ip", "netns", "exec", names[0], "mpirun", *settings.split(), "--host", "10.213.0.1,10.213.0.2"]
    finally:
        for name in names:
            kill_host(name)
            subprocess.run(["ip", "netns", "delete", name])


def kill_host(name):
    for pid in subprocess.run(["ip", "netns", "pids", name], capture_output=True, text=True).stdout.split():
        with contextlib.suppress(ProcessLookupError):
            os.kill(int(pid), signal.SIGKILL)


def test_two_hosts_train_together_and_resume_after_one_is_killed(braid, two_hosts, tmp_path):
    names, start = two_hosts
    steps = 150
    flags = (*models.flags("G-*E"), *RUN, "--global-batch-size", 2, "--train-iters", steps, "--lr", 1e-4)
    more = ("--use-megatron-fsdp", "--save-interval", 5, "--keep-last", 1, "--save", tmp_path / "run")
    command = [str(word) for word in (*start, braid.path, "train", *flags, *more)]
    with running_job(command, tmp_path / "run") as job:
        kill_host(names[1])
        job.communicate(timeout=60)
    assert job.returncode != 0
    assert steps_saved(tmp_path / "run") < steps

    again = subprocess.run(command, capture_output=True, encoding="utf-8", timeout=300)
    assert again.returncode == 0, again.stderr
    assert "Ranks:  2: data 2" in again.stderr
    assert "Resuming from" in again.stderr
    expected = models.train(braid, tmp_path / "alone", *flags)
    layouts.assert_same_metrics(read_lines(tmp_path / "run/metrics.jsonl"), expected, ("iteration", "lm_loss"))
