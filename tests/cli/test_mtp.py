"""What each depth of multi-token prediction reads and predicts, against lists written by hand."""

import models
import numpy as np
import pytest
from files import read_values, write_lines
from mixer_formulas import rms, sigmoid, silu

A0, A1, A2, A3, A4, B0, B1, B2 = 11, 12, 13, 14, 15, 21, 22, 23
PAIRS = [
    {"input_ids": [A0, A1, A2, A3, A4], "loss_mask": [0, 0, 0, 1, 1]},
    {"input_ids": [B0, B1, B2], "loss_mask": [0, 1, 1]},
]
# By depth: the token at a position, those that the depths embed there, and the target.
TARGETS = [
    [(A1, [A2], A3), (A2, [A3], A4), (B0, [B1], B2)],
    [(A0, [A1, A2], A3), (A1, [A2, A3], A4)],
]


def loss_at(weights, blocks, token, embedded, target):
    """The layers add nothing and every gain is 1, so a position depends on these tokens alone."""
    words = weights["embedding.word_embeddings.weight"]
    hidden = rms(words[token])
    for block, ahead in zip(blocks, embedded, strict=False):
        hidden = rms(weights[f"mtp.layers.{block}.eh_proj.weight"] @ np.concatenate([rms(words[ahead]), rms(hidden)]))
    logits = words @ hidden
    return np.log(np.exp(logits).sum()) - logits[target]


@pytest.mark.parametrize(("flags", "blocks"), [((), (0, 1)), (("--mtp-use-repeated-layer",), (0, 0))])
def test_targets_are_supervised_and_in_the_same_document(braid, device, tmp_path, flags, blocks):
    """With the pairs in one row, in two rows at once, and in two micro-batches."""
    start = models.fresh_weights(braid, tmp_path / "start", models.flags("-/-/-", *flags))
    models.edit_weights(start, lambda name, _: 0 if name.endswith("linear_fc2.weight") else None)
    weights = read_values(start)
    expected = [np.mean([loss_at(weights, blocks, *entry) for entry in depth]) for depth in TARGETS]

    data = write_lines(tmp_path / "pairs.jsonl", PAIRS)
    model = ("--model", start, "--data-path", data, "--fp32", "--device", device)
    assert braid.json_lines("score", *model)[-1]["mtp_loss"] == pytest.approx(expected, abs=2e-5)
    for length, micro, rows in [(8, 1, 1), (5, 2, 2), (5, 1, 2)]:
        batch = ("--seq-length", length, "--micro-batch-size", micro, "--global-batch-size", rows, "--train-iters", 1)
        [step] = models.train(braid, tmp_path / f"run-{micro}-{rows}", *model, *batch)
        assert step["mtp_loss"] == pytest.approx(expected, abs=2e-5)


@pytest.mark.parametrize("rate", [0, 0.5])
def test_each_depth_of_a_repeated_block_draws_its_own_dropout(braid, tmp_path, rate):
    """The block sees only the embedding ahead, so on equal ids two depths at one place differ by their masks alone."""
    model = models.flags("-/-/-", "--mtp-use-repeated-layer", "--hidden-dropout", rate)
    start = models.fresh_weights(braid, tmp_path / "start", model)

    def blind(name, values):
        if name.endswith("eh_proj.weight"):
            return values * (np.arange(values.shape[1]) < values.shape[0])
        return 0 if name.endswith("linear_fc2.weight") else None

    models.edit_weights(start, blind)
    losses = []
    for depth in (1, 2):
        data = write_lines(tmp_path / f"{depth}.jsonl", [{"input_ids": [7] * (depth + 2)}])
        run = ("--sft", "--seq-length", 4, "--global-batch-size", 1, "--train-iters", 1, "--hidden-dropout", rate)
        [step] = models.train(braid, tmp_path / f"run-{depth}", "--model", start, "--data-path", data, *run)
        losses.append(step["mtp_loss"][depth - 1])
    assert (losses[0] == pytest.approx(losses[1], abs=1e-5)) == (rate == 0)


def test_a_depth_without_targets_has_no_loss_and_no_gradient(braid, device, tmp_path):
    data = ("--data-path", write_lines(tmp_path / "pair.jsonl", PAIRS[1:]), "--seq-length", 3, "--global-batch-size", 1)
    [step] = models.train(braid, tmp_path / "run", *models.flags("*-/*-/*-"), *data, "--device", device)
    assert step["mtp_loss"][0] > 0 and step["mtp_loss"][1] == 0
    for name, moment in read_values(tmp_path / "run/iter_0000001/first_moment.safetensors").items():
        if name.endswith("eh_proj.weight"):
            assert moment.any() == name.startswith("mtp.layers.0."), name


def mlp_on_streams(weights, layer, streams):
    """One layer under hyper-connections, with fresh scales and bases, and a single round of Sinkhorn's."""
    count = len(streams)
    pre, post, mix = np.split(
        weights[layer + "hyper_connection.mapping_proj.weight"] @ rms(streams.ravel()), [count, 2 * count]
    )
    mix = np.exp(mix.reshape(count, count))
    mix = mix / mix.sum(1, keepdims=True) + 1e-6
    mix /= mix.sum(0) + 1e-6
    gate, up = np.split(weights[layer + "mlp.linear_fc1.weight"] @ rms((sigmoid(pre) + 1e-6) @ streams), 2)
    return mix.T @ streams + np.outer(2 * sigmoid(post), weights[layer + "mlp.linear_fc2.weight"] @ (silu(gate) * up))


def loss_through_streams(weights, token, embedded, target):
    words = weights["embedding.word_embeddings.weight"]
    streams = mlp_on_streams(weights, "decoder.layers.0.", np.stack([words[token]] * 3))
    for block, ahead in enumerate(embedded):
        own = f"mtp.layers.{block}."
        common = weights[own + "e_proj.weight"] @ rms(words[ahead])
        streams = np.stack([common + weights[own + "h_proj.weight"] @ rms(stream) for stream in streams])
        streams = mlp_on_streams(weights, own + "transformer_layer.layers.0.", streams)
    shares = sigmoid(weights[own + "hyper_head.mapping_proj.weight"] @ rms(streams.ravel())) + 1e-6
    logits = words @ rms(shares @ streams)
    return np.log(np.exp(logits).sum()) - logits[target]


def test_with_hyper_connections_a_depth_reads_the_streams_before_their_merge(braid, device, tmp_path):
    flags = ("--enable-hyper-connections", "--num-residual-streams", 3, "--mhc-sinkhorn-iterations", 1)
    start = models.fresh_weights(braid, tmp_path / "start", models.flags("-/-/-", *flags))
    expected = [np.mean([loss_through_streams(read_values(start), *entry) for entry in depth]) for depth in TARGETS]
    data = write_lines(tmp_path / "pairs.jsonl", PAIRS)
    summary = braid.json_lines("score", "--model", start, "--data-path", data, "--fp32", "--device", device)[-1]
    assert summary["mtp_loss"] == pytest.approx(expected, abs=2e-5)
