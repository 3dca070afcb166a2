"""What fixes the order of the rows beyond the golden cases, and its cache."""

import json
import shutil
import subprocess

import numpy as np
import pytest
from files import DATA, read_json, read_lines, write_lines
from layouts import assert_same_metrics
from megatron import MEGATRON, TOKENIZER

CASES = {case["name"]: case for case in read_json(MEGATRON / "order.json")["cases"]}
SMALL = ["--data-path", MEGATRON / "data/small_text_document", *TOKENIZER]
TINY = ["--preset", "modern", "--hybrid-layer-pattern", "-", "--hidden-size", 32]
TINY += ["--micro-batch-size", 1, "--threads", 1]
SHAPE = ["--seq-length", 16, "--split", "1,0,0"]


def megatron_rows(wanted, length=16, seed=1234):
    """Megatron's order, with NumPy's own generator."""
    documents = [[*map(int, line["text"].split()), 127] for line in read_lines(MEGATRON / "data/small.jsonl")]
    tokens, random = sum(map(len, documents)), np.random.RandomState(seed)
    epochs = -(-(wanted * length + 1) // tokens)
    earlier = ((epochs - 1) * tokens - 1) // length
    apart = epochs > 1 and wanted - earlier < int(0.8 * ((tokens - 1) // length))

    def shuffled(values, early):
        return [value for part in np.split(values, [early] if apart else []) for value in random.permutation(part)]

    order = shuffled(np.tile(np.arange(len(documents)), epochs), (epochs - 1) * len(documents))
    stream = [token for document in order for token in documents[document]]
    samples = shuffled(np.arange((len(stream) - 1) // length), earlier)
    return [stream[sample * length : (sample + 1) * length] for sample in samples]


def peek(braid, *flags, **settings):
    return [row["input_ids"] for row in braid.json_lines("peek", *flags, "--rows", 999, "--json", **settings)]


RAMP = ["--global-batch-size", 8, "--rampup-batch-size", 4, 4, 10]
LENGTHS = {
    "the samples beyond the last whole step still add an epoch": (["--global-batch-size", 8], 141, 141, 136),
    "a growing batch passes the count": (RAMP, 130, 130, 132),
    "and passes the rows that Megatron has": (RAMP, 139, 140, 140),
}


@pytest.mark.parametrize(("flags", "samples", "wanted", "rows"), LENGTHS.values(), ids=LENGTHS)
def test_train_samples_fix_the_order(braid, flags, samples, wanted, rows):
    assert peek(braid, *SMALL, *SHAPE, *flags, "--train-samples", samples) == megatron_rows(wanted)[:rows]


@pytest.mark.parametrize(("start", "step", "ramp"), [(2, 2, 20), (1, 1, 3), (8, 1, 5)])
def test_the_batch_ramps_up(braid, tmp_path, start, step, ramp):
    length = ["--global-batch-size", 8, "--train-samples", 48, "--rampup-batch-size", start, step, ramp]
    braid("train", *TINY, *SMALL, *SHAPE, *length, "--metrics-file", tmp_path / "metrics")
    seen = [0]
    while (rows := seen[-1]) < 48:
        ramping = start < 8 and rows <= ramp
        seen.append(rows + (start + step * int(rows / (ramp / ((8 - start) / step))) if ramping else 8))
    assert [line["tokens_seen"] for line in read_lines(tmp_path / "metrics")] == [16 * rows for rows in seen[1:]]


def test_a_schedule_of_batches_may_be_counted_in_steps(braid):
    """Megatron asks for steps times the final batch, though the first steps take fewer."""
    flags = [*SMALL, *SHAPE, "--step-batch-size-schedule", "0:2 160:8", "--train-iters", 20, "--split", "'1,0,0'"]
    assert peek(braid, *flags, "--global-batch-size", 8) == megatron_rows(160)[: 5 * 2 + 15 * 8]
    assert "ends at 8 rows" in braid.refused("peek", *flags, "--global-batch-size", 4)


def test_a_ramp_that_misses_the_batch_is_refused(braid):
    flags = ["--global-batch-size", 8, "--train-samples", 48, "--rampup-batch-size", 2, 4, 10]
    assert "whole STEPs must lead from START to the 8 rows" in braid.refused("peek", *SMALL, *flags)


def test_a_file_may_list_each_parts_paths(braid, tmp_path):
    case = CASES["per_split_paths"]
    lists = {"train": case["flags"][1:5], "valid": case["flags"][6], "test": None}
    (tmp_path / "data.json").write_text(json.dumps(lists))
    found = peek(braid, "--per-split-data-args-path", tmp_path / "data.json", *case["flags"][7:], cwd=MEGATRON)
    assert found[: len(case["rows"])] == [row["input_ids"] for row in case["rows"]]


def test_the_order_is_cached_and_mended(braid, tmp_path):
    flags = [*SMALL, *SHAPE, "--train-samples", 150, "--data-cache-path", tmp_path]
    expected = megatron_rows(150)[:150]
    assert peek(braid, *flags) == expected
    (entry,) = tmp_path.iterdir()
    shutil.copy(DATA / "order_v1.order", entry)
    assert "comes from" in braid("peek", *flags).stderr
    assert peek(braid, *flags) == expected
    entry.write_bytes(entry.read_bytes()[:-8] + bytes(8))
    assert peek(braid, *flags) == expected
    assert peek(braid, *flags, "--seed", 5) == megatron_rows(150, seed=5)[:150]


def test_of_several_processes_one_fills_the_cache(braid, tmp_path):
    (tmp_path / "a.txt").write_text("".join(f"{number} " for number in range(500_000)))
    flags = ["--data-path", tmp_path / "a.txt", "--data-cache-path", tmp_path / "cache", "--threads", 1, "--json"]
    command = braid.command("peek", *flags, "--seq-length", 8)
    processes = [subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True) for _ in range(4)]
    outputs, logs = zip(*(process.communicate() for process in processes), strict=True)
    assert [process.returncode for process in processes] == [0] * 4
    assert len(set(outputs)) == 1
    assert sum("Tokenising" in log for log in logs) == 1
    assert sorted(path.suffix for path in (tmp_path / "cache").iterdir()) == [".order", ".tokens"]


@pytest.mark.parametrize(("flags", "order"), [([], "adgbecf"), (["--keep-sequential-samples"], "abcdefg")])
def test_prepare_deals_lines_out_to_partitions(braid, tmp_path, flags, order):
    for name, letters in (("part-0", "abcd"), ("part-1", "efg")):
        write_lines(tmp_path / name, [{"text": letter} for letter in letters])
    files = ["--input", tmp_path / "part-*", "--output-prefix", tmp_path / "out"]
    braid("prepare", *files, "--workers", 3, "--partitions", 3, "--log-interval", 10, *flags)
    assert np.fromfile(tmp_path / "out_text_document.bin", "<u2").tolist() == list(order.encode())


@pytest.mark.parametrize(
    ("flags", "masked"),
    [([5], 5), ([127], None), ([127, "--allow-ambiguous-pad-tokens"], 127)],
    ids=["a pad token", "one that also ends documents", "which is allowed"],
)
def test_padding_in_the_data_is_not_learnt(braid, flags, masked):
    arguments = ["peek", *SMALL, *SHAPE, "--rows", 99, "--json"]
    labels = np.array([row["labels"] for row in braid.json_lines(*arguments)])
    masks = [row["loss_mask"] for row in braid.json_lines(*arguments, "--null-tokenizer-pad-id", *flags)]
    assert flags[0] in labels
    assert np.array_equal(masks, labels != masked)


def test_data_ranks_take_the_same_rows_as_the_batch_grows(braid, tmp_path):
    flags = [*TINY, *SMALL, *SHAPE, "--global-batch-size", 6, "--train-samples", 30, "--rampup-batch-size", 2, 2, 12]
    for ranks in (1, 2):
        files = ["--metrics-file", tmp_path / f"{ranks}.jsonl", "--data-cache-path", tmp_path / f"cache{ranks}"]
        braid("train", *flags, *files, ranks=ranks)
    found, expected = (read_lines(tmp_path / f"{ranks}.jsonl") for ranks in (2, 1))
    assert_same_metrics(found, expected, ("lm_loss", "grad_norm", "tokens_seen"))
