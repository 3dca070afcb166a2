"""Reading Megatron's checkpoints, going on from them, and writing them."""

import shlex

import models
import numpy as np
import pytest
from files import DATA, read_json, read_tensors, read_values
from megatron import MEGATRON, facts, golden_run, unpacked
from models import train_unsaved

LING = DATA / "models/ling"
RUN, STEPS = golden_run("gpt")


def converted(braid, output, *flags):
    braid("convert", *flags, "--output", output)
    return output


def planned_tensors(braid, *flags):
    return braid.plan(*flags)["tensors"]


def assert_follows(steps, expected):
    assert [step["iteration"] for step in steps] == [step["iteration"] for step in expected]
    for key, bound in {"lm_loss": 1e-4, "validation_loss": 1e-4, "learning_rate": 1e-14, "grad_norm": 2e-3}.items():
        assert [step.get(key) for step in steps] == pytest.approx([step.get(key) for step in expected], abs=bound), key


@pytest.mark.parametrize("name", ["gpt_dist", "gpt_legacy", "hybrid_dist", "moe_trained_dist"])
def test_tensors_and_scores_are_megatrons(braid, tmp_path, name):
    model, checkpoint = name.rpartition("_")[0], unpacked(name, tmp_path)
    whole = ("--model", MEGATRON / f"checkpoints/{model}.safetensors", *facts(model)["flags"])
    expected = read_values(converted(braid, tmp_path / "expected", *whole))
    found = read_values(converted(braid, tmp_path / "found", "--model", checkpoint))
    assert found.keys() == expected.keys() and all(np.array_equal(found[key], expected[key]) for key in expected)

    documents = facts(model)["documents"]
    logprobs, _ = models.score(braid, tmp_path, ("--model", checkpoint, "--fp32"), [d["input_ids"] for d in documents])
    for own, document in zip(logprobs, documents, strict=True):
        assert own == pytest.approx(document["logprobs"], abs=1e-4)


@pytest.mark.parametrize("model", ["hybrid", "moe_trained", "ling"])
def test_the_script_that_saved_a_checkpoint_does_not_contradict_it(braid, tmp_path, model):
    flags = (LING / "flags.txt").read_text().split() if model == "ling" else facts(model)["flags"]
    checkpoint = unpacked(f"{model}_dist", tmp_path)
    assert planned_tensors(braid, "--model", checkpoint, *flags) == planned_tensors(braid, *flags)


def test_ling_scores_as_megatron_does(braid, tmp_path):
    flags = ("--model", unpacked("ling_dist", tmp_path), "--fp32")
    logprobs, summary = models.score(braid, tmp_path, flags, read_json(LING / "batch.json")["documents"])
    expected = read_json(LING / "expected.json")
    for own, document in zip(logprobs, expected["documents"], strict=True):
        assert own == pytest.approx(document["logprobs"], abs=1e-4)
    assert summary["mtp_loss"] == pytest.approx(expected["mtp_loss"], abs=1e-4)


def test_a_legacy_checkpoint_of_every_kind_of_rank_equals_the_distributed_one(braid, tmp_path):
    legacy, whole = (unpacked(name, tmp_path) for name in ("moe_bf16_legacy", "moe_bf16"))
    assert read_tensors(converted(braid, tmp_path / "a", "--model", legacy)) == read_tensors(
        converted(braid, tmp_path / "b", "--model", whole)
    )
    for rank in legacy.glob("iter_*/mp_rank_*_001_*"):
        rank.rename(tmp_path / rank.name)
    assert "no mp_rank_ folder of pipeline-parallel rank 1 of 2" in braid.refused("plan", "--model", legacy)


@pytest.mark.parametrize("start", [("--model",), ("--finetune", "--load"), ("--pretrained-checkpoint",)])
def test_a_run_from_the_weights_is_megatrons(braid, tmp_path, start):
    assert_follows(train_unsaved(braid, tmp_path, *RUN, *start, unpacked("gpt_dist", tmp_path)), STEPS)


@pytest.mark.parametrize("name", ["gpt_reshardable", "gpt_flattened"])
def test_a_run_goes_on_as_megatron_went_on(braid, tmp_path, name):
    flags = (*facts("gpt")["flags"], *RUN, "--load", unpacked(name, tmp_path))
    assert_follows(train_unsaved(braid, tmp_path, *flags), STEPS[6:])


def test_a_run_goes_on_under_another_layout(braid, tmp_path):
    layout = ("--pipeline-model-parallel-size", 2, "--use-distributed-optimizer")
    flags = (*RUN, "--load", unpacked("gpt_flattened", tmp_path), *layout)
    assert_follows(train_unsaved(braid, tmp_path, *flags, ranks=4), STEPS[6:])


def test_legacy_shards_load_under_another_layout(braid, tmp_path):
    flags = (*RUN, "--model", unpacked("moe_bf16_legacy", tmp_path), "--exit-interval", 3)
    found = train_unsaved(braid, tmp_path, *flags, "--tensor-model-parallel-size", 2, "--sequence-parallel", ranks=2)
    assert_follows(found, train_unsaved(braid, tmp_path, *flags))


def test_the_hybrids_run_is_megatrons_until_two_experts_tie(braid, tmp_path):
    """test_optimisers.py follows it past the tie, in its ninth step, which rounding decides."""
    flags, steps = golden_run("hybrid")
    found = train_unsaved(braid, tmp_path, *flags, "--model", unpacked("hybrid_dist", tmp_path), "--exit-interval", 8)
    assert_follows(found, steps[:8])


def test_one_directory_serves_megatron_and_then_braid_twice(braid, tmp_path):
    folder = unpacked("gpt_reshardable", tmp_path)
    theirs = models.files_of(folder / "iter_0000006")
    assert "pass --load" in braid.refused("train", *facts("gpt")["flags"], *RUN, "--save", folder)
    for _ in range(2):
        steps = models.train(braid, folder, *RUN, "--load", folder, "--exit-interval", 3, "--keep-last", 1)
    assert_follows(steps, STEPS[6:])
    assert models.files_of(folder / "iter_0000006") == theirs


def test_rounded_weights_go_on_from_their_masters(braid, tmp_path):
    flags = (*RUN, "--load", unpacked("moe_bf16", tmp_path), "--bf16")
    megatrons = [4.478977, 4.399702, 4.438433, 4.548828, 4.637168, 4.438327]  # with activations in bf16 too
    assert [step["lm_loss"] for step in train_unsaved(braid, tmp_path, *flags)] == pytest.approx(megatrons, abs=3e-3)
    still = ("--lr", 0, "--min-lr", 0, "--override-opt-param-scheduler", "--exit-interval", 1)
    models.train(braid, tmp_path / "run", *flags, *still)
    low_bits = (
        read_tensors(tmp_path / "run/iter_0000007")["embedding.word_embeddings.weight"].values().view("<u4") & 0xFFFF
    )
    assert np.mean(low_bits != 0) > 0.99


def test_fp16_goes_on_with_its_loss_scale_and_without_its_skipped_steps(braid, tmp_path):
    flags = ("--load", unpacked("gpt_fp16", tmp_path), "--fp16", "--hysteresis", 1, "--loss-scale-window", 4)
    first, second = train_unsaved(braid, tmp_path, *RUN, *flags)[:2]
    assert (first["iteration"], first["loss_scale"]) == (7, 524288)
    assert (first["learning_rate"], second["learning_rate"]) == pytest.approx((9.140576e-3, 8.145033e-3))
    assert first["lm_loss"] == pytest.approx(4.649120, abs=1e-3)


def test_without_the_optimiser_the_data_goes_on_and_the_schedule_starts_again(braid, tmp_path):
    steps = train_unsaved(braid, tmp_path, *RUN, "--load", unpacked("gpt_reshardable", tmp_path), "--no-load-optim")
    assert steps[0]["iteration"] == 7 and steps[0]["lm_loss"] == pytest.approx(STEPS[6]["lm_loss"], abs=1e-4)
    assert [step["learning_rate"] for step in steps] == pytest.approx([step["learning_rate"] for step in STEPS[:6]])


def test_the_same_flags_on_braids_own_checkpoints(braid, tmp_path):
    folder, flags = tmp_path / "run", (*RUN, "--model", unpacked("gpt_dist", tmp_path))
    models.train(braid, folder, *flags, "--save-interval", 3, "--exit-interval", 6)
    assert_follows(train_unsaved(braid, tmp_path, *RUN, "--load", folder, "--ckpt-step", 3), STEPS[3:])
    models.train(braid, folder, *flags, "--exit-interval", 7, "--no-save-optim")
    assert "--no-load-optim" in braid.refused("train", *flags, "--save", folder)
    resumed = models.train(braid, folder, *flags, "--load", folder, "--no-load-optim")[7]
    assert (resumed["lm_loss"], resumed["learning_rate"]) == pytest.approx((STEPS[7]["lm_loss"], 0), abs=1e-4)


def test_a_release_is_weights_and_the_checkpoints_arguments_can_supply_the_rest(braid, tmp_path):
    folder = unpacked("gpt_reshardable", tmp_path)
    (folder / "iter_0000006").rename(folder / "release")
    (folder / "latest_checkpointed_iteration.txt").write_text("release\n")
    flags = ("--load", folder, "--use-checkpoint-args", "--mock-data", "--train-iters", 1)
    assert [step["iteration"] for step in models.train(braid, tmp_path / "run", *flags)] == [1]
    assert read_json(tmp_path / "run/run.json")["tokenizer-type"] == "NullTokenizer"


def test_only_validating(braid, tmp_path):
    log = braid("train", *RUN, "--load", unpacked("gpt_reshardable", tmp_path), "--skip-train").stderr
    loss = float(log.split("validation loss at iteration 6 | lm loss value: ")[1].split()[0])
    assert loss == pytest.approx(STEPS[5]["validation_loss"], abs=1e-4) and "consumed samples" not in log


@pytest.mark.parametrize(
    ("name", "flags", "words"),
    [
        ("moe_trained_dist", (), ("flat buckets", "--finetune")),
        ("gpt_dist", (), ("no optimiser state", "--finetune")),
        ("gpt_legacy", (), ("--finetune",)),
        ("gpt_reshardable", ("--optimizer", "muon"), ("--optimizer adam",)),
        ("gpt_reshardable", ("--lr", 0.02), ("--lr was 0.01 there", "--override-opt-param-scheduler")),
        ("gpt_reshardable", ("--train-iters", 20), ("was 48 there, and is 80 here",)),
        ("gpt_reshardable", ("--hidden-size", 64), ("--hidden-size is 64",)),
        ("gpt_reshardable", ("--ckpt-step", 5), ("iter_0000005",)),
    ],
)
def test_a_run_that_cannot_go_on_is_refused(braid, tmp_path, name, flags, words):
    message = braid.refused("train", *RUN, "--load", unpacked(name, tmp_path), *flags)
    assert all(word in message for word in words), message


def test_a_missing_checkpoint_can_be_an_error(braid, tmp_path):
    flags = (*facts("gpt")["flags"], *RUN, "--load", tmp_path, "--exit-on-missing-checkpoint")
    assert "holds no checkpoint" in braid.refused("train", *flags)


@pytest.mark.parametrize("family", sorted(path.name for path in (DATA / "models").iterdir() if path.name != "ling"))
def test_every_family_comes_back_from_megatrons_format(braid, tmp_path, family):
    source, ids = DATA / "models" / family, [[5, 9, 2, 44, 17, 3, 90, 1, 12]]
    exported = converted(braid, tmp_path / "megatron", "--model", source, "--to", "megatron")
    found, expected = (
        models.score(braid, tmp_path, ("--model", path, "--fp32"), ids)[0] for path in (exported, source)
    )
    assert found[0] == pytest.approx(expected[0], abs=1e-5)


@pytest.mark.parametrize(
    "flags",
    [
        "--num-layers 2 --mtp-num-layers 2 --num-experts 4",
        "--num-layers 3 --experimental-attention-variant gdn --linear-attention-freq 3 --moe-layer-freq 2",
        "--num-layers 2 --multi-latent-attention --rotary-scaling-factor 4 --original-max-position-embeddings 8",
        "--num-layers 2 --position-embedding-type yarn --rotary-scaling-factor 4 --yarn-beta-fast 2 --yarn-no-truncate",
        "--num-layers 2 --window-size 2,0 --window-attn-skip-freq 2 --disable-bias-linear=false --apply-layernorm-1p",
    ],
)
def test_a_gpt_model_comes_back_and_needs_no_flag_that_megatron_lacks(braid, tmp_path, flags):
    model = ("--preset", "modern", "--hidden-size", 32, "--ffn-hidden-size", 16, "--init-method-std", 0.15)
    model += tuple(flags.split())
    source, output = models.fresh_weights(braid, tmp_path, model), tmp_path / "megatron"
    log = braid("convert", "--model", source, "--to", "megatron", "--megatron-model", "gpt", "--output", output).stderr
    assert "pretrain_gpt.py" in log and "warning" not in log
    printed = shlex.split(log.partition("log_unexpected")[2])
    assert planned_tensors(braid, *printed) == planned_tensors(braid, "--model", output, *printed)
    ids = models.documents([12])
    found, expected = (models.score(braid, tmp_path, ("--model", path), ids) for path in (output, source))
    assert found == expected


def test_what_megatron_could_not_compute_is_said(braid, tmp_path):
    flags = ("convert", "--model", DATA / "models/kimi_linear", "--to", "megatron", "--output", tmp_path / "out")
    assert "Megatron has no flag for" in (log := braid(*flags).stderr) and "--kda-low-rank-gates" in log
    mamba = ("convert", "--model", DATA / "models/mamba2", "--to", "megatron", "--output", tmp_path / "gpt")
    assert "--megatron-model hybrid" in braid.refused(*mamba, "--megatron-model", "gpt")
    assert not (tmp_path / "gpt").exists()
