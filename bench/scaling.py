"""How a run's time and memory grow with ten times the corpus, the document length and the steps; and what a save costs.

    python bench/scaling.py [corpus] [length] [steps] [rollouts] [saving]

Times are of the CPU, on one thread, but for those of saving. The models have no attention, whose cost is quadratic.
"""

import argparse
import json
import os
import random
import shlex
import statistics
import subprocess
import tempfile
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from program import BRAID

TINY = shlex.split("""--preset modern --hybrid-layer-pattern M-GE --hidden-size 32
--ffn-hidden-size 32 --num-attention-heads 2
--mamba-head-dim 16 --mamba-state-dim 16 --mamba-num-groups 1 --linear-num-key-heads 2 --linear-num-value-heads 2
--linear-key-head-dim 16 --linear-value-head-dim 16 --num-experts 4 --moe-ffn-hidden-size 16""")
ONE_ROW = ("--global-batch-size", 1, "--eval-iters", 0)
MEGABYTE = 10**6


@dataclass
class Usage:
    seconds: float
    peak_bytes: int
    resident: list[tuple[int, int]]  # the step, and the bytes when its line was read


def status_bytes(pid: int, field: str) -> int:
    """0 once the process has ended."""
    lines = Path(f"/proc/{pid}/status").read_text().splitlines()
    return next((1024 * int(line.split()[1]) for line in lines if line.startswith(field)), 0)


def measure(command: str, *flags: object) -> Usage:
    """The peak is read while the program runs: the kernel's own count at its end includes this script's memory."""
    settings = ("--device", "cpu", "--threads", 1, "--metrics-file", "/dev/stdout")
    words = [str(word) for word in (BRAID, command, *flags, *settings)]
    resident, peak = [], 0
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.DEVNULL, pipesize=4096) as process:
        assert process.stdout
        for step, _ in enumerate(process.stdout, 1):
            if step % 10 == 1:
                resident.append((step, status_bytes(process.pid, "VmRSS")))
                peak = max(peak, status_bytes(process.pid, "VmHWM"))
        _, status, usage = os.wait4(process.pid, 0)
        process.returncode = os.waitstatus_to_exitcode(status)
    if process.returncode != 0:
        raise SystemExit(f"this failed: {' '.join(words)}")
    return Usage(usage.ru_utime + usage.ru_stime, peak, [(step, size) for step, size in resident if size > 0])


def compare(title: str, usual: int, run: Callable[[int], Usage]) -> Usage:
    small, large = run(usual), run(10 * usual)
    times = f"{small.seconds:.2f} s -> {large.seconds:.2f} s ({large.seconds / small.seconds:.1f}x)"
    peaks = f"{small.peak_bytes / MEGABYTE:.1f} MB -> {large.peak_bytes / MEGABYTE:.1f} MB"
    print(f"{title}, {usual} -> {10 * usual}: {times}, {peaks}", flush=True)
    return large


def report_resident(usage: Usage) -> None:
    tenth = len(usage.resident) // 10
    for first in range(tenth, 10 * tenth, 4 * tenth):
        stretch = usage.resident[first : first + tenth]
        size = statistics.median(size for _, size in stretch)
        print(f"    resident in steps {stretch[0][0]} to {stretch[-1][0]}: {size / MEGABYTE:.2f} MB")


def write_text(path: Path, documents: int, length: int, key: str = "text") -> Path:
    letters = "".join(random.Random(1).choices("etaoin shrdlu", k=length + 1000))
    with path.open("w") as file:
        for i in range(documents):
            start = i % 1000
            file.write(json.dumps({key: letters[start : start + length - i % (length // 4)], "label": "e"}) + "\n")
    return path


def scale_corpus(folder: Path) -> None:
    def run(megabytes: int, more: Sequence[str]) -> Usage:
        data = write_text(folder / "corpus.jsonl", megabytes * MEGABYTE // 200, 200)
        cache = tempfile.mkdtemp(dir=folder)
        flags = ("--data-path", data, "--data-cache-path", cache, "--seq-length", 256, "--train-iters", 20)
        return measure("train", *TINY, *ONE_ROW, *flags, *more)

    compare("MB of text as a stream", 20, lambda size: run(size, ()))
    compare("MB of text in packed documents", 20, lambda size: run(size, ("--sft",)))


def scale_length(folder: Path) -> None:
    def run(tokens: int) -> Usage:
        data = write_text(folder / "long.jsonl", 20, tokens - 1)
        return measure("train", *TINY, *ONE_ROW, "--data-path", data, "--sft", "--seq-length", tokens)

    compare("tokens in a document", 4096, run)


def long_run_flags(folder: Path) -> tuple[object, ...]:
    save = Path(tempfile.mkdtemp(dir=folder))
    return ("--save", save, "--save-interval", 100, "--keep-last", 2, "--tensorboard-dir", save / "events")


def scale_steps(folder: Path) -> None:
    data = write_text(folder / "steps.jsonl", 2000, 200)
    flags = ("--data-path", data, "--seq-length", 32, "--global-batch-size", 2)
    validation = ("--split", "90,10,0", "--eval-interval", 50, "--eval-iters", 1)

    def run(steps: int) -> Usage:
        return measure("train", *TINY, *flags, *validation, *long_run_flags(folder), "--train-iters", steps)

    report_resident(compare("steps", 1000, run))


def scale_rollouts(folder: Path) -> None:
    prompts = write_text(folder / "prompts.jsonl", 100, 16, "prompt")
    flags = ("--prompt-data", prompts, "--reward", "exact", "--entropy-coef", 0.01)
    sizes = ("--rollout-batch-size", 2, "--n-samples-per-prompt", 2, "--rollout-max-response-len", 4)

    def run(rollouts: int) -> Usage:
        return measure("rl", *TINY, *flags, *sizes, *long_run_flags(folder), "--num-rollout", rollouts)

    report_resident(compare("rollouts", 1000, run))


def time_saving(folder: Path) -> None:
    """The pause is the time between two lines of metrics that the second step does not account for."""
    model = shlex.split("--preset modern --hybrid-layer-pattern=---- --hidden-size 1024 --ffn-hidden-size 2048")
    for gigabytes in (0, 0.1, 4):
        save = Path(tempfile.mkdtemp(dir=folder))
        flags = ("--mock-data", "--seq-length", 8, "--train-iters", 99, "--save", save, "--save-buffer-gb", gigabytes)
        words = [str(word) for word in (BRAID, "train", *model, *ONE_ROW, *flags, "--save-interval", 3, "--threads", 1)]
        with subprocess.Popen([*words, "--device", "cpu"], stderr=subprocess.DEVNULL) as process:
            while process.poll() is None and not (save / "iter_0000003").exists():
                time.sleep(0.01)
            peak = status_bytes(process.pid, "VmHWM")
            while process.poll() is None and (save / "metrics.jsonl").read_text().count("\n") < 4:
                time.sleep(0.01)
            process.kill()
        before, after = map(json.loads, (save / "metrics.jsonl").read_text().splitlines()[2:4])
        step = (after["tokens_seen"] - before["tokens_seen"]) / after["tokens_per_second"]
        pause = after["elapsed_seconds"] - before["elapsed_seconds"] - step
        size = sum(file.stat().st_size for file in (save / "iter_0000003").iterdir()) / MEGABYTE
        print(f"saving {size:.0f} MB with --save-buffer-gb {gigabytes}: {pause:.2f} s, peak {peak / MEGABYTE:.0f} MB")


def main() -> None:
    parts = {
        "corpus": scale_corpus,
        "length": scale_length,
        "steps": scale_steps,
        "rollouts": scale_rollouts,
        "saving": time_saving,
    }
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("parts", nargs="*", help="by default all")
    for name in parser.parse_args().parts or parts:
        if name not in parts:
            parser.error(f"{name} is none of {', '.join(parts)}")
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder))


if __name__ == "__main__":
    main()
