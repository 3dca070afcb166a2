"""A run's log, golden values and early ends, as Megatron's users know them."""

import re
import signal

import models
import numpy as np
import pytest
from files import DATA, read_json, read_lines, read_values, whole_norm
from megatron import golden_run, unpacked
from processes import started

RUN, STEPS = golden_run("gpt")
SMALL = (*models.flags("*E/*E"), "--mock-data", "--seq-length", 8, "--global-batch-size", 2, "--eval-iters", 0)
SMALL += ("--device", "cpu", "--threads", 1)
LINE = re.compile(
    r" \[\d{4}-\d\d-\d\d \d\d:\d\d:\d\d\.\d{6}\] iteration ([ \d]{8})/      12 \| consumed samples: ([ \d]{12}) \|"
    r" elapsed time per iteration \(ms\): \d+\.\d \| throughput per GPU \(TFLOP/s/GPU\): \d+\.\d \|"
    r" learning rate: (\d\.\d{6}E-\d\d) \| global batch size:     4 \| lm loss: (\d\.\d{6}E\+00) \| loss scale: 1\.0 \|"
    r" grad norm: (\d\.\d{3}) \| number of skipped iterations:   0 \| number of nan iterations:   0 \|"
)


def test_the_lines_are_megatrons(braid, tmp_path):
    flags = (*RUN, "--model", unpacked("gpt_dist", tmp_path), "--log-interval", 5, "--log-throughput")
    log = braid("train", *flags).stderr
    lines = [[float(word) for word in LINE.fullmatch(line).groups()] for line in log.split("\n") if "consumed" in line]
    rates = [step["learning_rate"] for step in STEPS[1:]] + [0.001]  # that of the next step
    for line, (first, last) in zip(lines, [(1, 1), (1, 5), (6, 10), (11, 12)], strict=True):
        loss = np.mean([step["lm_loss"] for step in STEPS[first - 1 : last]])
        assert line[:4] == pytest.approx([last, 4 * last, rates[last - 1], loss], rel=2e-5)
        assert line[4] == pytest.approx(STEPS[last - 1]["grad_norm"], abs=2e-3)
    loss, perplexity = re.search(
        r"\n validation loss at iteration 6 \| lm loss value: (\S+) \| lm loss PPL: (\S+) \|", log
    ).groups()
    assert (float(loss), np.log(float(perplexity))) == pytest.approx([STEPS[5]["validation_loss"]] * 2, abs=1e-4)


def test_further_losses_and_skipped_steps_are_on_the_line(braid):
    log = braid("train", *SMALL, "--train-iters", 1, "--moe-z-loss-coeff", 0.1).stderr
    assert re.search(r"lm loss: \S+ \| mtp_1 loss: \S+ \|.* z_loss: \S+ \| loss scale", log)
    log = braid(
        "train", *SMALL, "--train-iters", 3, "--fp16", "--loss-scale", 1024, "--mtp-loss-scaling-factor", 1e38
    ).stderr
    assert "number of skipped iterations:   3" in log and "grad norm" not in log


def test_golden_values_hold_every_step_across_a_restart(braid, tmp_path):
    flags = (*RUN, "--model", unpacked("gpt_dist", tmp_path), "--save", tmp_path / "run", "--exit-interval", 7)
    for _ in range(2):
        braid("train", *flags, "--golden-values-file", tmp_path / "golden.json", "--log-memory-to-tensorboard")
    golden = read_json(tmp_path / "golden.json")
    losses = golden["lm loss"].pop("values")
    assert golden["lm loss"] == {"start_step": 1, "end_step": 12, "step_interval": 1}
    assert losses == pytest.approx({str(step["iteration"]): step["lm_loss"] for step in STEPS}, abs=1e-4)
    assert all(loss == round(loss, 5) for loss in losses.values())
    assert [step for step, loss in golden["lm loss validation"]["values"].items() if loss != "nan"] == ["6", "12"]
    assert golden["mem-max-allocated-bytes"]["values"]["12"] > 0


def test_weights_and_biases_get_a_warning(braid, tmp_path):
    log = braid(
        "train", *SMALL, "--train-iters", 1, "--wandb-project", "p", "--tensorboard-dir", tmp_path / "tb"
    ).stderr
    assert re.search(f"warning: .*wandb sync {tmp_path / 'tb'}", log)


@pytest.mark.parametrize("flag", ["--tensorboard-dir", "--golden-values-file"])
def test_a_report_that_cannot_be_written_is_refused_before_the_first_step(braid, flag):
    message = braid.refused("train", *SMALL, "--train-iters", 1, flag, DATA / "flops.json/below")
    assert "flops.json" in message and "consumed samples" not in message


def test_a_run_ends_with_a_checkpoint_when_its_time_is_up(braid, tmp_path):
    assert len(models.train(braid, tmp_path, *SMALL, "--train-iters", 9, "--exit-duration-in-mins", 1e-9)) == 1
    assert (tmp_path / "iter_0000001").is_dir()


def test_a_run_ends_with_a_checkpoint_on_sigterm(braid, tmp_path):
    run = ("train", *SMALL, "--train-iters", 100_000, "--exit-signal-handler", "--save", tmp_path)
    with started(braid, *run) as process:
        next(line for line in process.stderr if "consumed samples" in line)
        process.send_signal(signal.SIGTERM)
        assert "Stopped after step" in process.stderr.read() and process.wait() == 0
    last = read_lines(tmp_path / "metrics.jsonl")[-1]["iteration"]
    assert (tmp_path / "latest_checkpointed_iteration.txt").read_text() == str(last)


@pytest.mark.parametrize(
    ("ranks", "layout"), [(1, ""), (4, "--pipeline-model-parallel-size 2 --use-distributed-optimizer")]
)
def test_the_norm_of_the_weights_and_the_zeros_of_the_gradient(braid, tmp_path, ranks, layout):
    start = models.fresh_weights(braid, tmp_path / "start", models.flags("*E*-", "--moe-aux-loss-coeff", 0))
    _, gradients = models.gradients(braid, tmp_path, ("--model", start), models.documents([3, 3]))
    run = ("--data-path", tmp_path / "score.jsonl", "--sft", "--seq-length", 3, "--global-batch-size", 2, "--lr", 0.1)
    run += ("--log-params-norm", "--log-num-zeros-in-grad", "--device", "cpu", "--threads", 1, *layout.split())
    log = braid("train", "--model", start, *run, "--save", tmp_path / "run", ranks=ranks).stderr
    zeros = sum(int(np.sum(values == 0)) for values in gradients.values())
    norm = whole_norm({name: v for name, v in read_values(tmp_path / "run/hf").items() if "bias" not in name})
    assert zeros > 0 and f" num zeros: {zeros} | params norm: {norm:.3f} |" in log
