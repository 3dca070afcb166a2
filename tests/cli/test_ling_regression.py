"""Ling-V3 Tiny, scaled down, for 50 steps on real text: KDA, gated MLA, experts, MTP and QK clip together.

The stored losses are braid's own, from a CPU in fp32. They show that training has not changed, not that it is right;
test_golden.py shows that. To store new ones, run the test with BRAID_STORE_LOSSES=1.
"""

import json
import os

import models
import numpy as np
import pytest
from conftest import ROOT
from files import DATA, read_json

STORED = DATA / "ling_regression.json"
THRESHOLD = 0.15  # unclipped, the largest logit reaches 0.46
RUN = (
    *(ROOT / "examples/ling-v3-tiny.yaml", "--data-path", DATA / "megatron/data/prose.jsonl"),
    *("--seq-length", 96, "--micro-batch-size", 2, "--global-batch-size", 4, "--train-iters", 50, "--eval-iters", 0),
    *("--lr", 1e-3, "--qk-clip", "--qk-clip-threshold", THRESHOLD),
)


def losses_of(steps):
    return {"lm_loss": [step["lm_loss"] for step in steps], "mtp_loss": [step["mtp_loss"][0] for step in steps]}


@pytest.mark.parametrize(("precision", "first", "any_step"), [("--fp32", 1e-5, 5e-3), ("--bf16", 2e-3, 2e-2)])
def test_fifty_steps_with_a_restart(braid, device, tmp_path, precision, first, any_step):
    """Another processor rounds otherwise, which in time flips some routes; hence the looser bound on later steps."""
    run = (*RUN, "--device", device, precision, "--exit-interval", 25)
    assert len(models.train(braid, tmp_path, *run)) == 25
    steps = models.train(braid, tmp_path, *run)
    if os.environ.get("BRAID_STORE_LOSSES") and (device, precision) == ("cpu", "--fp32"):
        rounded = {name: np.round(values, 6).tolist() for name, values in losses_of(steps).items()}
        STORED.write_text(json.dumps({"source": "braid's own, on a CPU in fp32"} | rounded) + "\n")

    stored = read_json(STORED)
    for name, losses in losses_of(steps).items():
        assert losses[0] == pytest.approx(stored[name][0], rel=first), name
        assert losses == pytest.approx(stored[name], rel=any_step), name
        assert losses[-1] < 0.7 * losses[0]
    logits = np.array([step["max_attention_logit"] for step in steps])
    assert (logits > THRESHOLD).sum() >= 10 and logits.max() < 2 * THRESHOLD
