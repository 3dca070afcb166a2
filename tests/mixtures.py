"""A model of experts with random weights, run by braid and by expert_formulas.py."""

import re

import models
import numpy as np
import pytest
from expert_formulas import Router, Run
from files import Stored, read_values, write_lines, write_tensors

EXPERTS, WORDS = 8, 128
SMALL = f"""--hidden-size 16 --vocab-size {WORDS} --normalization RMSNorm --position-embedding-type none
    --hidden-dropout 0 --seq-length 32 --num-experts {EXPERTS} --moe-ffn-hidden-size 12"""
GATED = "--swiglu --disable-bias-linear "
SIGMOID = GATED + "--moe-router-score-function sigmoid "
BIASED = SIGMOID + "--moe-router-enable-expert-bias "
# With these, the first moment of a checkpoint is the step's gradient.
STILL = ("--sft", "--lr", 0, "--adam-beta1", 0, "--clip-grad", 0, "--eval-iters", 0)
DOCUMENTS = [np.random.default_rng(length).integers(0, WORDS, length).tolist() for length in (32, 17, 25, 20)]
TOKENS = sum(map(len, DOCUMENTS))


class Mixture:
    """A model with random weights in one file, as braid and the float64 model run it."""

    def __init__(self, braid, folder, device, pattern, flags=GATED, router=None):
        self.braid, self.folder, self.router, self.runs = braid, folder, router or Router(), 0
        self.depths = pattern.count("/")
        self.shape = ("--hybrid-layer-pattern", pattern, *SMALL.split(), *flags.split())
        self.plan = braid.plan(*self.shape, "--device", "cpu")
        generator = np.random.default_rng(0)
        self.stored = {t["name"]: self.draw(generator, t["dtype"], tuple(t["shape"])) for t in self.plan["tensors"]}
        self.flags = (*self.shape, "--model", folder / "model.safetensors", "--device", device)
        self.data = folder / "data.jsonl"
        self.change({})
        self.use(DOCUMENTS)

    @staticmethod
    def draw(generator, dtype, shape):
        if dtype == "int32":
            return Stored("I64", shape, generator.integers(0, EXPERTS, shape).astype("<i8").tobytes())
        return Stored.of(generator.normal(0, 0.4, shape) + (shape == (16,)))

    def change(self, tensors):
        self.stored |= {name: t if isinstance(t, Stored) else Stored.of(t) for name, t in tensors.items()}
        self.tensors = read_values(write_tensors(self.folder / "model.safetensors", self.stored))

    def use(self, documents, routes=None):
        self.records = [{"input_ids": ids} for ids in documents]
        for record, own in zip(self.records, routes or [], strict=False):
            record["routed_experts"] = own
        write_lines(self.data, self.records)

    def expect(self, tensors=None):
        weights = tensors or self.tensors
        return [Run(weights, self.router, r["input_ids"], r.get("routed_experts"), self.depths) for r in self.records]

    def score(self, *flags, precision="--fp32"):
        """Each document's line, the summary, and the gradients."""
        grads = self.folder / "grads.safetensors"
        more = ("--data-path", self.data, "--grads", grads, "--return-routed-experts", precision, *flags)
        *lines, summary = self.braid.json_lines("score", *self.flags, *more)
        return lines, summary, read_values(grads)

    def training_flags(self, *flags):
        return (*self.flags, "--data-path", self.data, *STILL, "--train-iters", 1, "--global-batch-size", 4, *flags)

    def train(self, *flags, precision="--fp32"):
        """The last step's metrics, checkpoint and gradients."""
        self.runs += 1
        run = self.folder / f"run{self.runs}"
        step = models.train(self.braid, run, *self.training_flags(*flags), precision)[-1]
        checkpoint = run / f"iter_{step['iteration']:07}"
        return step, checkpoint, read_values(checkpoint / "first_moment.safetensors")

    def assert_slopes(self, gradients, objective, part=""):
        """Along a random direction for each kind of tensor whose name has `part`, against central differences."""
        generator = np.random.default_rng(1)
        kinds = {name: re.sub(r"\d+$", "", name) for name in gradients if part in name}
        assert kinds
        for kind in sorted(set(kinds.values())):
            way = {name: generator.normal(size=gradients[name].shape) for name in kinds if kinds[name] == kind}
            up, down = (self.tensors | {n: self.tensors[n] + h * d for n, d in way.items()} for h in (1e-7, -1e-7))
            size = np.sqrt(sum(np.sum(gradients[name] ** 2) for name in way))
            found = sum(np.sum(gradients[name] * d) for name, d in way.items())
            assert size > 0, kind
            assert found == pytest.approx((objective(up) - objective(down)) / 2e-7, abs=2e-4 * size), kind

    def assert_scores(self):
        lines, summary, gradients = self.score()
        runs = self.expect()
        for line, run in zip(lines, runs, strict=True):
            assert line["routed_experts"] == run.routes()
            assert line["logprobs"] == pytest.approx(run.logprobs[0], abs=2e-4)
        expected = [mean_loss(runs, depth) for depth in range(1, self.depths + 1)]
        assert summary.get("mtp_loss", []) == pytest.approx(expected, abs=2e-5)
        return gradients


def mean_loss(runs, depth=0):
    return -np.concatenate([run.logprobs[depth] for run in runs]).mean()
