"""Seeded random models: any layer beside any other, with MTP, at odd sizes and document lengths."""

import random
import shutil

import models
import numpy as np
import pytest
from files import Stored, read_tensors, read_values, write_documents, write_tensors

MTP_WEIGHT = 0.5
SYMBOLS = "MGK*+-EWCH"


def draw_flags(draw, symbols):
    def maybe(*flags):
        return flags if draw.random() < 0.5 else ()

    pattern = "".join(draw.choices(symbols, k=draw.randint(2, 4)))
    pattern += ("/" + "".join(draw.choices(symbols, k=draw.randint(1, 2)))) * draw.randint(0, 2)
    head, heads = draw.choice([6, 16, 24]), draw.choice([1, 2])
    values = heads if "K" in pattern else heads * draw.choice([1, 3])
    return (
        *models.flags(pattern, head=head, hidden=draw.choice([20, 32, 37])),
        *("--linear-num-key-heads", heads, "--linear-num-value-heads", values),
        *("--linear-value-head-dim", head if "K" in pattern else draw.choice([5, 16])),
        *("--mamba-num-heads", 4, "--mamba-head-dim", draw.choice([4, 10]), "--mamba-state-dim", draw.choice([7, 16])),
        *("--mamba-num-groups", draw.choice([1, 2]), "--num-attention-heads", 4, "--kv-lora-rank", 12),
        *("--qk-head-dim", head, "--qk-pos-emb-head-dim", 4, "--v-head-dim", draw.choice([7, 16])),
        *("--num-experts", draw.choice([3, 8]), "--moe-ffn-hidden-size", 11, "--moe-aux-loss-coeff", 0),
        *("--mtp-loss-scaling-factor", MTP_WEIGHT),
        *maybe("--group-query-attention", "--num-query-groups", 2),
        *("--o-lora-rank", 6, "--csa-window-size", 9, "--hca-compress-ratio", 7, "--dsa-indexer-topk", 64),
        *maybe("--enable-hyper-connections"),
        *maybe("--qk-layernorm"),
        *maybe("--attention-output-gate"),
        *maybe("--q-lora-rank", 9),
        *maybe("--window-size", "20,0"),
        *maybe("--softmax-type", "learnable"),
        *maybe("--kda-safe-gate", "--kda-lower-bound", -4),
        *maybe("--moe-router-score-function", "sigmoid"),
        *draw.choice([(), ("--moe-shared-expert-intermediate-size", 13), ("--disable-bias-linear=false",)]),
        *draw.choice([(), ("--swiglu=false",), ("--swiglu=false", "--squared-relu")]),
        *maybe("--moe-latent-size", 10),
        *maybe("--normalization", "LayerNorm"),
        *maybe("--apply-layernorm-1p"),
        *maybe("--untie-embeddings-and-output-weights"),
        *maybe("--mtp-use-repeated-layer"),
    )


class Trial:
    def __init__(self, braid, device, folder, seed, symbols=SYMBOLS):
        draw = random.Random(seed)
        self.braid, self.device, self.folder = braid, device, folder
        self.generator = np.random.default_rng(seed)
        self.flags = draw_flags(draw, symbols)
        self.ids = models.documents([draw.choice([1, 2, 63, 64, 65]), draw.randint(3, 40), draw.randint(66, 140)], seed)
        self.checkpoint = models.fresh_weights(braid, folder / "start", self.flags)
        models.edit_weights(self.checkpoint, self.disturb)

    def disturb(self, name, values):
        """No gain stays at 1 and no bias at 0, and recurrent heads remember across a chunk."""
        if values.ndim > 1:
            return None
        return values + 0.2 * self.generator.standard_normal(values.shape) - 3 * name.endswith("A_log")

    def gradient(self, *more):
        """Of the whole objective: with beta1 at 0, the first moment is the gradient."""
        run = self.folder / "run"
        shutil.rmtree(run, ignore_errors=True)
        data = ("--data-path", write_documents(self.folder / "train.jsonl", self.ids), "--sft", "--seq-length", 256)
        step = ("--train-iters", 1, "--lr", 0, "--adam-beta1", 0, "--clip-grad", 0, "--device", self.device, "--fp32")
        models.train(self.braid, run, "--model", self.checkpoint, *data, *step, *more)
        return read_values(run / "iter_0000001/first_moment.safetensors")

    def objective(self, tensors):
        path = write_tensors(self.folder / "moved.safetensors", tensors)
        _, summary = models.score(
            self.braid, self.folder, (*self.flags, "--model", path, "--device", "cpu", "--threads", 1), self.ids
        )
        return summary["loss"] + MTP_WEIGHT * np.mean(summary.get("mtp_loss", 0))

    def check_finite_differences(self, gradient):
        """Each tensor, along a direction that is half its gradient and half random. A step that crosses a change of
        route or a kink says nothing, so the best of a few step sizes counts."""
        tensors = read_tensors(self.checkpoint)
        for name, slope in gradient.items():
            noise = self.generator.standard_normal(slope.shape)
            direction = slope / max(np.linalg.norm(slope), 1e-12) + noise / np.linalg.norm(noise)
            expected, errors = np.sum(slope * direction), []
            for size in (2e-2, 5e-3, 1e-3, 3e-4):
                moved = [Stored.of(tensors[name].values() + sign * size * direction) for sign in (1, -1)]
                up, down = (self.objective(tensors | {name: tensor}) for tensor in moved)
                errors.append(abs((up - down) / (2 * size) - expected) / (0.01 * abs(expected) + 1.5e-7 / size))
                if errors[-1] <= 1:
                    break
            assert min(errors) <= 1, f"{name}: {errors} with {self.flags}"

    def check_all(self):
        gradient = self.gradient()
        recomputed = self.gradient("--recompute-granularity", "full")
        assert all((recomputed[name] == values).all() for name, values in gradient.items())
        if not self.braid.is_sanitised():  # a hundred scores of one model show a sanitiser no more than one
            self.check_finite_differences(gradient)
        model = ("--model", self.checkpoint, "--device", self.device, "--fp32")
        models.assert_packing_changes_nothing(self.braid, self.folder, model, self.ids, tolerance=5e-5)
        models.assert_decoding_matches_scoring(self.braid, self.folder, model, self.ids, 30, "--max-batch-size", 2)


@pytest.mark.parametrize("seed", range(14))
def test_a_random_model(braid, device, tmp_path, seed):
    Trial(braid, device, tmp_path, seed).check_all()


def test_the_layer_that_the_manual_adds(extended_braid, device, tmp_path):
    Trial(extended_braid, device, tmp_path, seed=0, symbols="P").check_all()
