"""Times whole training steps of braid, and with --peer those of PyTorch in the same run. Prints one JSON line.

    python bench/step.py cpu-small --device cpu --peer stock
    python bench/step.py qwen3.5-0.8b --data-path texts/ --tokenizer-model HuggingFaceTB/SmolLM2-135M-Instruct

The models are in bench/configs. A step is forward, backward, clipping and AdamW, at the peer's sizes. Flags that this
script does not know go to `braid train`. --peer needs torch and transformers.
"""

import argparse
import json
import statistics
import subprocess
import sys
import time
from typing import Any

from program import BENCH, CONFIGS, metrics_of, new_parser

UNTIMED_STEPS = 2


def parse_options() -> tuple[argparse.Namespace, list[str]]:
    parser = new_parser(__doc__)
    parser.add_argument("config", choices=CONFIGS)
    parser.add_argument("--device", choices=("cuda", "cpu"), default="cuda")
    parser.add_argument("--peer", choices=("stock", "tuned"), help="also time PyTorch, set up this way")
    parser.add_argument("--steps", type=int, default=8, help="timed steps, after two that are not")
    parser.add_argument("--micro-batch-size", type=int, default=4)
    parser.add_argument("--threads", type=int)
    return parser.parse_known_args()


def shared_flags(options: argparse.Namespace) -> list[str]:
    """The flags that mean the same to braid and to the peer."""
    length, rows = (4096, 16) if options.device == "cuda" else (512, 8)
    flags = f"--device {options.device} --seq-length {length} --global-batch-size {rows}".split()
    flags += ["--micro-batch-size", str(options.micro_batch_size)]
    return flags + (["--threads", str(options.threads)] if options.threads else [])


def time_braid(options: argparse.Namespace, extra: list[str]) -> dict[str, Any]:
    command = [str(options.braid), "train", "--model", str(BENCH / "configs" / options.config / "config.json")]
    command += shared_flags(options) + ["--train-iters", str(options.steps + UNTIMED_STEPS)]
    command += ["--lr", "1e-4", "--lr-decay-style", "constant", "--adam-beta2", "0.95", "--weight-decay", "0.1"]
    command += [] if "--data-path" in extra else ["--mock-data"]
    started = time.perf_counter()
    steps = metrics_of(*command, *extra)
    seconds = time.perf_counter() - started
    timed = steps[UNTIMED_STEPS:]
    return {
        "tokens_per_second": round(statistics.median(step["tokens_per_second"] for step in timed)),
        "tflops": round(statistics.median(step["tflops"] for step in timed), 3),
        "peak_memory_bytes": steps[0]["peak_memory_bytes"],
        "first_step_seconds": round(seconds - steps[-1]["elapsed_seconds"] + steps[0]["elapsed_seconds"], 1),
        "losses": [round(step["lm_loss"], 3) for step in steps],
    }


def time_peer(options: argparse.Namespace) -> dict[str, Any]:
    command = [sys.executable, str(BENCH / "peers/train_step.py"), str(BENCH / "configs" / options.config)]
    command += shared_flags(options) + ["--setup", options.peer, "--steps", str(options.steps)]
    record = json.loads(subprocess.run(command, check=True, stdout=subprocess.PIPE).stdout.splitlines()[-1])
    return {key: record[key] for key in ("tokens_per_second", "peak_memory_bytes", "threads", "versions")}


def main() -> None:
    options, extra = parse_options()
    record = {"config": options.config, "device": options.device, "braid": time_braid(options, extra)}
    if options.peer:
        record["peer"] = time_peer(options)
        record["ratio"] = round(record["braid"]["tokens_per_second"] / record["peer"]["tokens_per_second"], 2)
    print(json.dumps(record))


if __name__ == "__main__":
    main()
