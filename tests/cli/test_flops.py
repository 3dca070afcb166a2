"""FLOP counts against those of Megatron's own parser and formula."""

import pytest
from files import DATA, read_json, write_documents
from models import train_unsaved

CASES = read_json(DATA / "flops.json")


def planned(braid, *flags):
    return braid.plan(*flags)["flops_per_step"]


@pytest.mark.parametrize("case", CASES, ids=lambda case: case["flags"][1][:12])
def test_plan_gives_megatrons_count(braid, case):
    assert planned(braid, *case["flags"]) == case["flops_per_step"]


def test_recomputation_and_windows_change_nothing(braid):
    more = ("--recompute-granularity", "full", "--window-size", "15,0")
    assert planned(braid, *CASES[1]["flags"], *more) == CASES[1]["flops_per_step"]


@pytest.mark.parametrize(
    ("pattern", "flags", "per_token", "per_pair"),
    [
        # Megatron has no formula for these. h = 256, with 4 heads of 64.
        ("K", "--kda-low-rank-gates", 2 * (256 * (4 * 256 + 4) + 64 * 4 * 256 + 4 * 768 + 16 * 64 * 64), 0),
        ("*", "--attention-value-head-dim 16", 2 * 256 * (4 + 4) * (64 + 16), 4 * (64 + 16)),
    ],
)
def test_braids_own_layers(braid, pattern, flags, per_token, per_pair):
    model = ("--preset", "modern", "--hybrid-layer-pattern", pattern, *flags.split(), "--vocab-size", 128)
    found = planned(braid, *model, "--seq-length", 100, "--global-batch-size", 1)
    assert found == 3 * ((per_token + 2 * 256 * 128) * 100 + per_pair * 100**2)


def test_packed_rows_count_the_real_documents(braid, device, tmp_path):
    """Megatron's formula for attention and an MLP, on four rows that hold seven documents and some padding."""
    lengths, hidden, inner, words = [1000, 24, 512, 300, 200, 1024, 700], 32, 48, 1024
    data = write_documents(tmp_path / "ragged.jsonl", [range(length) for length in lengths])
    sizes = ("--hidden-size", hidden, "--ffn-hidden-size", inner, "--vocab-size", words)
    run = ("--data-path", data, "--sft", "--train-iters", 1, "--device", device)
    (step,) = train_unsaved(braid, tmp_path, *CASES[0]["flags"], *sizes, *run)
    assert step["tokens_seen"] == sum(lengths)

    per_token, per_pair = 2 * (8 * hidden**2 + 4 * hidden * inner) + 2 * hidden * words, 2 * 2 * hidden
    expected = 3 * sum(per_token * length + per_pair * length**2 for length in lengths)
    seconds = sum(lengths) / step["tokens_per_second"]
    assert step["tflops"] * 1e12 * seconds == pytest.approx(expected, rel=1e-6)
