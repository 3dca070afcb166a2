"""A small task for runs of reinforcement learning."""

import shlex
import sys

import pytest
from files import read_lines, write_lines
from models import flags, without_times

HYBRID = flags("M*EG-E/*E", "--mamba-head-dim", 16, "--moe-ffn-hidden-size", 16, "--moe-aux-loss-coeff", 0)
STOPS = ("--rollout-stop-token-ids", *range(1, 256, 9))  # so that responses differ in length
RECORDER = """
import json, sys
with open(sys.argv[1], "a") as log:
    for line in sys.stdin:
        log.write(line)
        log.flush()
        ids = json.loads(line)["output_ids"]
        print(json.dumps({"reward": sum(ids) % 5, "first": ids[0], "loss": 2, "note": "text"}))
"""


def python(script, *arguments):
    return shlex.join([sys.executable, "-S", "-c", script, *map(str, arguments)])


class Task:
    """Six prompts, and a reward command that keeps what it is asked."""

    def __init__(self, braid, folder):
        self.braid, self.folder = braid, folder
        self.log = folder / "asked.jsonl"
        records = [{"prompt": "7" * (3 + 9 * i) + "=", "label": i, "metadata": {"row": i}} for i in range(6)]
        self.prompts = write_lines(folder / "prompts.jsonl", records)
        self.reward = ("--reward-command", python(RECORDER, self.log))
        self.stops = STOPS
        self.flags = (
            *("--prompt-data", self.prompts, "--rollout-batch-size", 2, "--n-samples-per-prompt", 4),
            *("--rollout-max-response-len", 9, "--lr", 3e-3, "--lr-decay-style", "constant", "--lr-warmup-fraction", 0),
            *("--device", "cpu", "--threads", 1),
        )

    def run(self, name, *more, model=HYBRID, **settings):
        self.log.unlink(missing_ok=True)
        self.braid(
            "rl", *model, *self.flags, *self.stops, *self.reward, "--save", self.folder / name, *more, **settings
        )
        return without_times(read_lines(self.folder / name / "metrics.jsonl"), "peak_memory_bytes")

    def asked(self):
        return read_lines(self.log)


def assert_metrics_match(found, expected):
    for line, expected_line in zip(found, expected, strict=True):
        assert line.keys() == expected_line.keys()
        for key, value in expected_line.items():
            assert line[key] == pytest.approx(value, rel=1e-3, abs=2e-5), key
