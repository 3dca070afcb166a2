"""Runs that are killed, signalled, damaged, doubled or short of disk. BRAID_KILLS sets the number of kills."""

import contextlib
import fcntl
import os
import random
import resource
import shutil
import signal
import struct
import time
import zlib

import models
import pytest
from files import DATA, read_json, read_lines
from processes import errors_after_kill, ranks_of, started, wait_for
from rl_task import Task

PROSE = DATA / "megatron/data/prose.jsonl"
MODEL = models.flags("G*E", "--moe-ffn-hidden-size", 16, "--moe-router-enable-expert-bias")
MODEL += ("--moe-router-score-function", "sigmoid")
RUN = (*MODEL, "--data-path", PROSE, "--seq-length", 32, "--global-batch-size", 2, "--eval-iters", 0, "--threads", 1)
RUN += ("--hidden-dropout", 0.1)
CPU = (*RUN, "--device", "cpu")
TENSOR = ("--tensor-model-parallel-size", 2)
LATEST = "latest_checkpointed_iteration.txt"


def steps_of(folder):
    return models.without_times(read_lines(folder / "metrics.jsonl"), "peak_memory_bytes")


def names_in(folder, pattern="*"):
    return sorted(path.name for path in folder.glob(pattern))


def checkpoints_in(folder):
    return [int(name[5:]) for name in names_in(folder, "iter_*")]


def events_of(folder):
    """The step, tag and value of every scalar, in the order in which TensorBoard meets them."""
    events = []
    for path in sorted(folder.iterdir()):
        rest = path.read_bytes()
        while rest:
            (length,) = struct.unpack("<Q", rest[:8])
            event, rest = rest[12 : 12 + length], rest[16 + length :]
            if b"brain.Event" not in event:
                events.append(event[9:])  # without the time
    return events


def assert_same_run(found, expected):
    assert names_in(found) == names_in(expected)
    assert steps_of(found) == steps_of(expected)
    for folder in [*names_in(expected, "iter_*"), "hf"]:
        assert models.files_of(found / folder) == models.files_of(expected / folder)
    if (expected / "events").exists():
        assert events_of(found / "events") == events_of(expected / "events") != []


def steps_done(folder):
    metrics = folder / "metrics.jsonl"
    return metrics.read_text().count("\n") if metrics.exists() else 0


def saves_in_hand(folder):
    return {name for name in (os.listdir(folder) if folder.exists() else []) if ".braid-" in name or ".partial" in name}


def wait_for_lock(folder):
    """A killed rank keeps its lock until the driver has closed its GPU, and mpirun does not wait for that."""
    deadline = time.monotonic() + 60
    with contextlib.suppress(FileNotFoundError), open(folder / ".lock") as lock:
        while True:
            with contextlib.suppress(BlockingIOError):
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return
            assert time.monotonic() < deadline
            time.sleep(0.01)


def kill_once(braid, command, folder, ranks, chance):
    """Whether the kill came during a save; None if the run ended first."""
    steps, stale = steps_done(folder) + chance.randint(1, 3), saves_in_hand(folder)
    moments = [lambda: True, lambda: steps_done(folder) >= steps, *[lambda: saves_in_hand(folder) - stale] * 2]
    unnamed = names_in(folder, "iter_" + "[0-9]" * 7) and not (folder / LATEST).exists()
    with started(braid, *command, ranks=ranks) as process:
        moment = chance.choice(moments)
        wait_for(process, lambda: ranks == 1 or len(ranks_of(process)) == ranks)
        wait_for(process, moment)
        time.sleep(chance.uniform(0, 0.06 if moment is moments[0] else 0.008))
        victims = ranks_of(process) if ranks > 1 else [process.pid] * (process.poll() is None)
        with contextlib.suppress(ProcessLookupError):
            for pid in chance.sample(victims, chance.randint(min(len(victims), 1), len(victims))):
                os.kill(pid, signal.SIGKILL)
        errors = errors_after_kill(process)
    if ranks > 1:
        wait_for_lock(folder)
    if unnamed:  # the last kill came between the first checkpoint and the file that names it
        errors = errors.replace(f"braid: warning: {folder / LATEST} is missing.", "")
    assert "braid: " not in errors or ranks > 1, errors
    assert "damaged" not in errors
    return None if process.returncode == 0 else bool(saves_in_hand(folder) - stale)


@pytest.mark.parametrize(("kind", "share"), [("train", 1), ("lora", 0.25), ("rl", 0.25), ("two ranks", 0.15)])
def test_kills_at_random_moments_change_no_bit(braid, device, tmp_path, kind, share):
    wanted, ranks = round(share * int(os.environ.get("BRAID_KILLS", 20))), 1 + (kind == "two ranks")
    command = ("train", *RUN, "--train-iters", 4 * wanted)
    if kind == "rl":
        task = Task(braid, tmp_path)
        command = ("rl", *MODEL, *task.flags, *task.reward, "--num-rollout", 4 * wanted)
        command += ("--use-kl-loss", "--kl-loss-coef", 0.1, "--ref-update-interval", 3)
    command += {"lora": ("--lora-rank", 2), "two ranks": TENSOR}.get(kind, ())
    command += ("--device", device, "--save-interval", 2, "--keep-last", 2)
    whole, folder = tmp_path / "whole", tmp_path / "killed"
    braid(*command, "--save", whole, "--tensorboard-dir", whole / "events", "--save-buffer-gb", 0, ranks=ranks)

    command += ("--save", folder, "--tensorboard-dir", folder / "events")
    chance, kills = random.Random(1), []
    while len(kills) < wanted:
        during_save = kill_once(braid, command, folder, ranks, chance)
        if during_save is None:
            assert_same_run(folder, whole)
            shutil.rmtree(folder)
        else:
            kills.append(during_save)
    braid(*command, ranks=ranks)
    assert_same_run(folder, whole)
    print(f"{kind}: {len(kills)} kills, {sum(kills)} of them during a save")


@pytest.fixture(scope="module")
def whole(braid, tmp_path_factory):
    folder = tmp_path_factory.mktemp("whole")
    braid("train", *CPU, "--train-iters", 6, "--save-interval", 2, "--save", folder)
    return folder


def copy_stopped(whole, folder, saved, named):
    """The same run up to the checkpoint `saved`, and its flags. LATEST holds `named`, or is missing."""
    later = [f"iter_{step:07}" for step in checkpoints_in(whole) if step > saved]
    shutil.copytree(whole, folder, ignore=shutil.ignore_patterns("hf", LATEST, *later))
    if named:
        (folder / LATEST).write_text(str(named))
    return folder, ("train", *CPU, "--train-iters", 6, "--save-interval", 2, "--save", folder)


@pytest.fixture
def stopped(whole, tmp_path):
    return copy_stopped(whole, tmp_path / "run", saved=4, named=4)


def flip_a_bit(path):
    data = bytearray(path.read_bytes())
    data[-9] ^= 1
    path.write_bytes(data)


def cut_short(path):
    os.truncate(path, path.stat().st_size // 2)


def empty(path):
    shutil.rmtree(path)
    path.mkdir()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("buffer", [4, 1e-5], ids=["all at once", "a piece at a time"])
def test_the_checksums_are_zlibs_of_every_file(braid, tmp_path, ranks, buffer):
    """The embedding is several blocks long, and two ranks each write a part of every row of some matrices."""
    model = (*models.flags("*-"), "--vocab-size", 80_000, *TENSOR * (ranks - 1), "--device", "cpu", "--threads", 1)
    run = ("train", *model, "--mock-data", "--seq-length", 4, "--global-batch-size", 1, "--train-iters", 2)
    run += ("--eval-iters", 0, "--save", tmp_path, "--save-buffer-gb", buffer, "--exit-interval", 1)
    braid(*run, ranks=ranks)
    files = {str(name): data for name, data in models.files_of(tmp_path / "iter_0000001").items()}
    listed = read_json(tmp_path / "iter_0000001/checksums.json")["files"]
    del files["checksums.json"]
    assert {n: (e["bytes"], int(e["crc32"], 16)) for n, e in listed.items()} == {
        name: (len(data), zlib.crc32(data)) for name, data in files.items()
    }
    other = 3 - ranks
    assert "Resuming from" in braid(*run, "--tensor-model-parallel-size", other, ranks=other).stderr


@pytest.mark.parametrize(
    ("name", "harm", "ranks"),
    [
        ("model.safetensors", flip_a_bit, 1),
        ("model.safetensors", flip_a_bit, 2),
        ("first_moment.safetensors", cut_short, 1),
        ("second_moment.safetensors", os.remove, 1),
        ("trainer.json", flip_a_bit, 1),
        ("trainer.json", os.remove, 1),
        ("tokenizer.json", flip_a_bit, 1),
        ("checksums.json", cut_short, 1),
        ("checksums.json", os.remove, 1),
        ("", empty, 1),
    ],
)
def test_a_damaged_checkpoint_is_named_and_the_one_before_used(braid, whole, stopped, name, harm, ranks):
    folder, run = stopped
    harm(folder / "iter_0000004" / name)
    log = braid(*run, ranks=ranks).stderr
    [warning] = [line for line in log.split("\n") if "iter_0000004 is damaged" in line]
    assert name in warning and f"Resuming from {folder}/iter_0000002" in log
    shutil.rmtree(folder / "damaged_iter_0000004")
    assert [step["iteration"] for step in steps_of(folder)] == [1, 2, 3, 4, 5, 6]
    if ranks == 1:
        assert_same_run(folder, whole)


@pytest.mark.parametrize("text", ["", "\0\0", "5", None])
def test_the_newest_checkpoint_is_found_without_its_name(braid, whole, stopped, text):
    folder, run = stopped
    (folder / LATEST).unlink() if text is None else (folder / LATEST).write_text(text)
    log = braid(*run).stderr
    assert LATEST in log and f"Resuming from {folder}/iter_0000004" in log
    assert_same_run(folder, whole)


@pytest.mark.parametrize(("saved", "named"), [(2, None), (4, 2), (6, 4), (6, None)])
def test_a_kill_between_a_checkpoint_and_its_naming_loses_nothing(braid, whole, tmp_path, saved, named):
    """Random kills seldom meet this moment."""
    folder, run = copy_stopped(whole, tmp_path / "run", saved, named)
    log = braid(*run).stderr
    assert ("braid: " in log) == (named is None)
    assert (folder / LATEST).read_text() == "6"
    assert_same_run(folder, whole)


def test_with_no_good_checkpoint_the_run_is_refused_and_left_alone(braid, stopped):
    folder, run = stopped
    for checkpoint in folder.glob("iter_*"):
        flip_a_bit(checkpoint / "model.safetensors")
    before = models.files_of(folder)
    assert "No earlier checkpoint is left" in braid.refused(*run, "--keep-last", 1)
    assert models.files_of(folder) == before


def test_load_goes_back_too_unless_it_names_the_checkpoint(braid, stopped, tmp_path):
    folder, run = stopped
    flip_a_bit(folder / "iter_0000004/first_moment.safetensors")
    before, run = models.files_of(folder), (*run, "--save", tmp_path / "other")
    for named in [(folder, "--ckpt-step", 4), (folder / "iter_0000004",)]:
        assert "iter_0000004 is damaged" in braid.refused(*run, "--load", *named)
    assert not (tmp_path / "other").exists()
    assert f"Resuming from {folder}/iter_0000002" in braid(*run, "--load", folder).stderr
    assert models.files_of(folder) == before


def test_a_model_is_refused_if_damaged_and_taken_if_edited(braid, stopped):
    checkpoint = stopped[0] / "iter_0000004"
    score = ("score", "--model", checkpoint, "--data-path", DATA / "megatron/data/small.jsonl", "--device", "cpu")
    (checkpoint / "first_moment.safetensors").unlink()
    assert "warning" not in braid(*score).stderr
    flip_a_bit(checkpoint / "model.safetensors")
    assert "model.safetensors has the checksum" in braid.refused(*score)
    models.edit_weights(checkpoint, lambda name, values: 2 * values)
    assert "model.safetensors has been changed since braid saved it" in braid(*score).stderr


def test_thinning_counts_only_good_checkpoints(braid, stopped):
    folder, run = stopped
    flip_a_bit(folder / "iter_0000004/model.safetensors")
    braid(*run, "--save-interval", 5, "--exit-interval", 5, "--keep-last", 2)
    assert checkpoints_in(folder) == [2, 5]


@pytest.mark.parametrize(("more", "kept"), [((), [3, 6, 8]), (("--keep-last", 4), [3, 5, 6, 7, 8])])
def test_checkpoints_at_an_interval_are_retained(braid, tmp_path, more, kept):
    models.train(braid, tmp_path, *CPU, "--train-iters", 8, "--save-interval", 1, "--save-retain-interval", 3, *more)
    assert checkpoints_in(tmp_path) == kept


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_save_that_finds_no_room_harms_nothing(braid, whole, stopped, ranks):
    """A limit on the size of files stands for a full disk. MPI's own files must not meet it."""
    folder, run = stopped
    before = models.files_of(folder / "iter_0000004")
    limit = (folder / "iter_0000004/model.safetensors").stat().st_size - 9
    endless = (*run, "--train-iters", 10**5, "--save-interval", 10**5, "--keep-last", 1, *TENSOR * (ranks - 1))
    with started(braid, *endless, ranks=ranks) as process:
        wait_for(process, lambda: not (folder / "iter_0000002").exists())
        wait_for(process, lambda: steps_done(folder) > 6)
        last = ranks_of(process)[-1] if ranks > 1 else process.pid
        resource.prlimit(last, resource.RLIMIT_FSIZE, (limit // ranks,) * 2)
        os.kill(last, signal.SIGTERM)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 1 and errors.count("File too large") == 1 and "are unharmed" in errors
    assert names_in(folder, "iter_*") == ["iter_0000004"] and models.files_of(folder / "iter_0000004") == before
    braid(*run)
    assert models.files_of(folder / "hf") == models.files_of(whole / "hf") and steps_of(folder) == steps_of(whole)


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_second_run_in_the_same_directory_is_refused(braid, tmp_path, ranks):
    run = ("train", *CPU, "--train-iters", 10**5, "--save", tmp_path)
    with started(braid, *run) as first:
        wait_for(first, lambda: steps_done(tmp_path) > 0)
        first.send_signal(signal.SIGSTOP)
        os.waitid(os.P_PID, first.pid, os.WSTOPPED)
        before = models.files_of(tmp_path)
        errors = braid.refused(*run, ranks=ranks)
        assert f"another run is using {tmp_path}: process {first.pid} on " in errors and errors.count("braid: ") == 1
        assert models.files_of(tmp_path) == before


@pytest.mark.parametrize(
    ("command", "number", "target"),
    [
        ("train", signal.SIGTERM, "process"),
        ("train", signal.SIGINT, "process"),
        ("train", signal.SIGTERM, "last rank"),
        ("train", signal.SIGUSR1, "mpirun"),
        ("rl", signal.SIGINT, "process"),
        ("rl", signal.SIGTERM, "last rank"),
    ],
)
def test_a_signal_saves_and_stops_all_ranks(braid, tmp_path, command, number, target):
    folder, ranks, task = tmp_path / "run", 1 if target == "process" else 2, Task(braid, tmp_path)
    rl = (*MODEL, *task.flags, *task.reward, "--num-rollout", 10**5)
    run = (command, *(rl if command == "rl" else (*CPU, "--train-iters", 10**5)), "--save", folder)
    with started(braid, *run, ranks=ranks) as process:
        wait_for(process, lambda: steps_done(folder) > 0)
        os.kill(ranks_of(process)[-1] if target == "last rank" else process.pid, number)
        errors = process.communicate(timeout=60)[1]
    assert process.returncode == 0 and "Stopped after" in errors
    done = steps_done(folder)
    assert checkpoints_in(folder) == [done] and (folder / LATEST).read_text() == str(done)
    braid(*run, "--exit-duration-in-mins", 1e-9, ranks=ranks)
    assert [step["iteration"] for step in steps_of(folder)] == list(range(1, done + 2))
    assert checkpoints_in(folder) == [done, done + 1]


def test_a_second_ctrl_c_ends_a_run_at_once(braid, tmp_path):
    """The reward never comes."""
    task, asked = Task(braid, tmp_path), tmp_path / "asked"
    run = ("rl", *MODEL, *task.flags, "--reward-command", f"sh -c 'cat 3>&1 > {asked}'", "--save", tmp_path / "run")
    with started(braid, *run, preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)) as process:
        wait_for(process, lambda: asked.exists() and asked.stat().st_size > 0)
        process.send_signal(signal.SIGINT)
        next(line for line in process.stderr if "Ctrl-C again" in line)
        time.sleep(1.1)
        process.send_signal(signal.SIGINT)
        assert process.wait(timeout=10) == -signal.SIGINT


def test_a_resume_cuts_only_its_own_events(braid, tmp_path):
    run = ("train", *CPU, "--train-iters", 4, "--save-interval", 2, "--tensorboard-dir", tmp_path / "events")
    braid(*run, "--save", tmp_path / "first")
    once = events_of(tmp_path / "events")
    braid(*run, "--save", tmp_path / "second")
    (tmp_path / "second" / LATEST).write_text("2")
    braid(*run, "--save", tmp_path / "second")
    assert events_of(tmp_path / "events") == once + once
