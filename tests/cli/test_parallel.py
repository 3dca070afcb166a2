"""A layout changes the speed and the memory, never the result. These run under mpirun."""

import functools
from typing import NamedTuple

import layouts
import models
import numpy as np
import pytest
from files import assert_gradients_match, read_lines, read_tensors, read_values, write_documents, write_lines
from layouts import MODES, PAIRS, assert_same_metrics, layout


def on(device, precision="--fp32"):
    """Ranks that share a GPU take turns on it, which makes each exchange slow, so there a step has fewer rows."""
    return ("--device", device, precision, *(("--global-batch-size", 4) if device == "cuda" else ()))


@pytest.fixture(scope="module")
def data(tmp_path_factory):
    return layouts.ragged_documents(tmp_path_factory.mktemp("data"))


@pytest.fixture(scope="module")
def alone(braid, data, tmp_path_factory):
    """The folder and the metrics of one process's run with these flags."""

    @functools.cache
    def run(*more):
        folder = tmp_path_factory.mktemp("alone") / "run"
        return folder, layouts.train(braid, folder, layout("one"), data, *more)

    return run


@pytest.mark.parametrize("name", MODES)
def test_each_mode_gives_the_numbers_of_one_process(braid, device, alone, data, tmp_path, name):
    more = on(device)
    assert_same_metrics(layouts.train(braid, tmp_path, layout(name), data, *more), alone(*more)[1])


@pytest.mark.parametrize("name", [*PAIRS, "sequence+interleaved+chunkwise+expert", "fsdp+sequence+pipeline+expert"])
def test_modes_combine(braid, alone, data, tmp_path, name):
    more = on("cpu")
    assert_same_metrics(layouts.train(braid, tmp_path, layout(name), data, *more), alone(*more)[1])


PLAIN = ("M-G", "*EK", "+-", "*E")  # without the layers that --qk-clip refuses
MUON = (
    *("--optimizer", "muon", "--qk-clip", "--qk-clip-threshold", 1.5, "--qk-layernorm=false"),
    *("--muon-fp32-matmul-prec", "highest"),  # by default a GPU orthogonalises in bf16, even under --fp32
)
GPT = (
    *("--normalization", "LayerNorm", "--position-embedding-type", "learned_absolute", "--disable-bias-linear=false"),
    *("--hidden-dropout", 0.1, "--attention-dropout", 0.1, "--moe-shared-expert-intermediate-size", 0),
    *("--moe-latent-size", 8, "--vocab-size", 259, "--make-vocab-size-divisible-by", 1, "--swiglu=false"),
)
FULL = ("--recompute-granularity", "full")
ONE_KV_HEAD = ("--group-query-attention", "--num-query-groups", 1, "--softmax-type", "learnable")
ROW_LOSS = ("--micro-batch-size", 2, "--moe-router-load-balancing-type", "seq_aux_loss")
INSTANCES = ("--num-distributed-optimizer-instances", 2)
STRATEGY = ("--data-parallel-sharding-strategy", "optim_grads")


class Feature(NamedTuple):
    """`flags` go to both runs, and `only_here` to the parallel one."""

    why: str
    layout: str
    flags: tuple
    segments: tuple = layouts.SEGMENTS
    block: str = "/*E"
    only_here: tuple = ()


FEATURES = [
    Feature("Muon and QK clip, copied", "data", MUON, PLAIN),
    Feature("Muon's matrices are dealt out", "optimiser+expert", MUON, PLAIN),
    Feature("Muon's matrices are gathered too", "fsdp+sequence", MUON, PLAIN),
    Feature("clipped heads on several ranks and stages", "tensor+pipeline", MUON, PLAIN),
    Feature("biases, dropout, learned positions, an odd vocabulary", "fsdp+sequence", GPT, PLAIN, ""),
    Feature("the same, with experts cut", "tensor+expert", GPT, PLAIN, ""),
    Feature(
        "an untied head, and MTP's own embedding", "optimiser+pipeline", ("--untie-embeddings-and-output-weights",)
    ),
    Feature("recomputation repeats exchanges", "sequence+expert", FULL),
    Feature("recomputation gathers weights again", "fsdp+interleaved", (*FULL, "--recompute-num-layers", 2)),
    Feature("several streams cross a border", "sequence+pipeline", ("--enable-hyper-connections",)),
    Feature("more tensor ranks than KV heads", "sequence", ONE_KV_HEAD),
    Feature("whole experts beside cut layers", "sequence", (), only_here=("--expert-tensor-parallel-size", 1)),
    Feature("rows keep their own balance loss", "data+sequence", ROW_LOSS),
    Feature("gradients sharded, weights not", "fsdp", (), only_here=STRATEGY),
    Feature("two instances of the sharded state", "fsdp+expert", (), only_here=INSTANCES),
    Feature("the data axis last", "expert+pipeline", (), only_here=("--use-tp-pp-dp-mapping",)),
    Feature("groups of micro-batches left unfilled", "interleaved", ("--global-batch-size", 3)),
    Feature("rounded working weights", "optimiser", ("--bf16",)),
    Feature("adapters, also on experts elsewhere", "sequence+expert", ("--lora-rank", 4), PLAIN),
    Feature("adapters on sharded, frozen weights", "fsdp+pipeline", ("--lora-rank", 4), PLAIN),
]


@pytest.mark.parametrize("feature", FEATURES, ids=lambda feature: feature.why)
def test_features_hold_under_a_layout(braid, device, data, tmp_path, feature):
    """The exported weights are compared too, which takes in clipping, router biases and merged adapters."""
    more = (*on(device, "--bf16" if "--bf16" in feature.flags else "--fp32"), *feature.flags)
    if device == "cuda" and "--bf16" in more:
        pytest.skip("a GPU rounds activations too, and so differently in each layout")
    one, many = (layout(name, feature.segments, feature.block) for name in ("one", feature.layout))
    expected = layouts.train(braid, tmp_path / "one", one, data, *more)
    found = layouts.train(braid, tmp_path / "many", many, data, *more, *feature.only_here)
    assert_same_metrics(found, expected, (*layouts.COMPARED, "max_attention_logit", "seq_load_balancing_loss"))
    weights = read_values(tmp_path / "many/hf/model.safetensors")
    for name, wanted in read_values(tmp_path / "one/hf/model.safetensors").items():
        assert np.abs(weights[name] - wanted).mean() < 1e-4, name  # a step moves each weight by about 1e-3


@pytest.mark.parametrize("name", ["tensor+expert", "fsdp+sequence+pipeline"])
@pytest.mark.parametrize("precision", ["--fp32", "--bf16"])
def test_fresh_weights_are_the_same_bits(braid, alone, data, tmp_path, name, precision):
    more = ("--device", "cpu", precision, "--lr", 0, "--train-iters", 1, "--moe-router-bias-update-rate", 0)
    layouts.train(braid, tmp_path, layout(name), data, *more)
    for file in ("iter_0000001/model.safetensors", "hf/model.safetensors"):
        assert (tmp_path / file).read_bytes() == (alone(*more)[0] / file).read_bytes()


def test_a_run_goes_on_under_other_layouts(braid, alone, data, tmp_path):
    """Each step is taken under another, so wrong moments or a wrong place in the data would show in the next."""
    more = on("cpu")
    for name in ("optimiser+sequence", "interleaved+expert", "fsdp+chunkwise", "one", "tensor+pipeline"):
        metrics = layouts.train(braid, tmp_path, layout(name), data, *more, "--exit-interval", 1)
    folder, expected = alone(*more)
    assert_same_metrics(metrics, expected)
    for file in ("first_moment.safetensors", "second_moment.safetensors"):
        assert_gradients_match(*(read_values(run / "iter_0000005" / file) for run in (tmp_path, folder)), 1e-3)


def test_a_resumed_run_has_the_bits_of_one_that_never_stopped(braid, device, data, tmp_path):
    where, more = layout("fsdp"), on(device, "--bf16")
    layouts.train(braid, tmp_path / "whole", where, data, *more)
    layouts.train(braid, tmp_path / "halves", where, data, *more, "--exit-interval", 3)
    layouts.train(braid, tmp_path / "halves", where, data, *more)
    assert models.files_of(tmp_path / "halves/iter_0000005") == models.files_of(tmp_path / "whole/iter_0000005")


def test_layer_statistics_are_those_of_the_whole_step(braid, alone, data, tmp_path):
    more = ("--device", "cpu", "--log-layer-statistics", "--train-iters", 1)
    [found] = layouts.train(braid, tmp_path, layout("sequence+pipeline+expert"), data, *more)
    [expected] = alone(*more)[1]
    assert found["layers"].keys() == expected["layers"].keys()
    for name, statistics in expected["layers"].items():
        for key, value in statistics.items():
            assert found["layers"][name][key] == pytest.approx(value, rel=1e-4), (name, key)


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (1, ("--micro-batch-size", 1)),
        (2, ("--micro-batch-size", 1)),
        (2, ("--micro-batch-size", 2, "--context-parallel-size", 2)),
    ],
    ids=["two micro-batches", "two data ranks", "two context ranks"],
)
def test_the_loss_is_the_mean_over_the_whole_step(braid, tmp_path, ranks, flags):
    """Samples with 5 and 200 targets. `score` gives the expected loss and gradient, from one batch."""
    data = write_documents(tmp_path / "two.jsonl", models.documents([6, 201]))
    model = (*models.flags("G-*-"), "--device", "cpu", "--threads", 1, "--data-path", data)
    *_, expected = braid.json_lines("score", *model, "--grads", tmp_path / "gradients.safetensors")
    run = ("--sft", "--seq-length", 204, "--global-batch-size", 2, "--train-iters", 1, "--split", "1,0,0")
    [found] = models.train_unsaved(braid, tmp_path, *model, *run, *flags, ranks=ranks)
    assert found["tokens_seen"] == 207
    assert (found["lm_loss"], found["grad_norm"]) == pytest.approx((expected["loss"], expected["grad_norm"]), rel=1e-5)


def score(braid, folder, model, data, ranks, *flags):
    gradients = folder / f"gradients{ranks}.safetensors"
    more = ("--device", "cpu", "--threads", 1, "--seq-length", 80, "--return-routed-experts", "--grads", gradients)
    *lines, summary = braid.json_lines("score", "--model", model, "--data-path", data, *more, *flags, ranks=ranks)
    return lines, summary, read_values(gradients)


def assert_same_scores(found, expected):
    for line, wanted in zip(found[0], expected[0], strict=True):
        assert line["logprobs"] == pytest.approx(wanted["logprobs"], abs=1e-4)
        assert line["routed_experts"] == wanted["routed_experts"]
    for key, value in expected[1].items():
        assert found[1][key] == pytest.approx(value, rel=1e-4)
    assert_gradients_match(found[2], expected[2])


@pytest.mark.parametrize("name", ["expert", "tensor", "fsdp+interleaved"])
def test_each_rank_loads_its_own_slice(braid, tmp_path, name):
    """Every element of expert e's fused gate and up rows tells which it is."""
    where = layout(name)
    checkpoint = models.fresh_weights(braid, tmp_path / "fresh", models.flags(where.pattern, *layouts.SIZES))

    def number_experts(tensor, values):
        if "experts.linear_fc1.weight" in tensor and "shared" not in tensor:
            return 0.01 * (1 + int(tensor[-1])) + 1e-3 * np.arange(values.shape[0])[:, None] + 0 * values

    models.edit_weights(checkpoint, number_experts)
    data = write_documents(tmp_path / "ids.jsonl", models.documents([40, 3, 70, 25, 61]))
    flags = (*where.flags, "--hybrid-layer-pattern", where.pattern)
    expected = score(braid, tmp_path, checkpoint, data, 1)
    assert_same_scores(score(braid, tmp_path, checkpoint, data, where.ranks, *flags), expected)
    braid("convert", "--model", checkpoint, "--output", tmp_path / "saved", "--to", "hf", *flags, ranks=where.ranks)
    assert read_tensors(tmp_path / "saved") == read_tensors(checkpoint)


@pytest.mark.parametrize("more", [(), FULL], ids=["kept", "recomputed"])
def test_replayed_routes_follow_their_tokens_to_one_rank(braid, device, tmp_path, more):
    """All pairs go to the first of four ranks, which then needs four rounds, while the others get nothing."""
    records = [
        {"input_ids": ids, "routed_experts": [[[0, 1], [1, 0]]] * len(ids)} for ids in models.documents([75] * 16)
    ]
    data = write_lines(tmp_path / "routed.jsonl", records)
    one = layout("one", ("GE", "*", "E", "-"), "")
    four = layouts.Layout(4, ("--expert-model-parallel-size", 4), one.pattern)
    flags = ("--device", device, "--fp32", "--num-experts", 8, "--split", "1,0,0", "--train-iters", 2, *more)
    expected = layouts.train(braid, tmp_path / "one", one, data, *flags)
    assert_same_metrics(layouts.train(braid, tmp_path / "four", four, data, *flags), expected)


def test_a_last_step_with_too_few_rows_for_all_ranks(braid, tmp_path):
    data = write_documents(tmp_path / "nine.jsonl", models.documents([75] * 9))

    def run(where):
        model = (*models.flags(where.pattern, *layouts.SIZES), *where.flags, "--device", "cpu", "--threads", 1)
        flags = ("--data-path", data, "--sft", "--seq-length", 75, "--split", "1,0,0")
        return models.train(braid, tmp_path / str(where.ranks), *model, *flags, ranks=where.ranks)

    expected = run(layout("one"))
    assert [line["tokens_seen"] for line in expected] == [8 * 75, 9 * 75]
    assert_same_metrics(run(layout("fsdp+expert")), expected)


def test_a_growing_batch_resumes_on_other_ranks(braid, tmp_path):
    batches = ("--step-batch-size-schedule", "0:2 32:4", "--micro-batch-size", 1, "--train-iters", 4, "--seq-length", 8)
    shape = ("--hybrid-layer-pattern=-", "--hidden-size", 8, "--device", "cpu")
    run = ("train", *shape, "--mock-data", "--lr", 1e-3, *batches, "--save", tmp_path)
    braid(*run, "--exit-interval", 2, ranks=2)
    braid(*run)
    assert [line["tokens_seen"] for line in read_lines(tmp_path / "metrics.jsonl")] == [16, 32, 64, 96]
