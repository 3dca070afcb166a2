"""`braid check` on healthy models of every kind, and on what it must refuse. scripts/plant_faults.py shows that it
fails on faulty kernels. With -rP, each case prints its errors."""

import json
import signal
import subprocess

import models
import numpy as np
import pytest
from family_models import FAMILY_MODELS
from files import DATA, Stored, read_tensors, write_tensors
from processes import started, wait_for

MODELS = DATA / "models"
QUICK = ("--threads", 1, "--seq-length", 200)
CLAIMS = {
    "packed equals separate",
    "no token sees a later one",
    "the kernels equal the reference",
    "sampling equals scoring",
    "a repeat gives the same bits",
    "a resume gives the same bits",
    "export and reload lose nothing",
}
DROPOUT = ("--hidden-dropout", 0.1, "--attention-dropout", 0.1)
SMALL = ("--mamba-head-dim", 16, "--mamba-state-dim", 16, "--moe-ffn-hidden-size", 16, "--qk-head-dim", 16)
COMPRESSED = ("--o-lora-rank", 8, "--csa-window-size", 9, "--hca-compress-ratio", 7, "--dsa-indexer-topk", 8)
GPT_2 = ("--num-layers", 1, "--hidden-size", 32, "--num-attention-heads", 2, "--vocab-size", 100)


def family(name, *more):
    _, pattern, flags = FAMILY_MODELS[name]
    return models.flags(pattern, *flags.split(), *more)


def real_heads(pattern, *more):
    sizes = ("--ffn-hidden-size", 256, "--moe-ffn-hidden-size", 128, "--mamba-head-dim", 64, "--mamba-state-dim", 128)
    latent = ("--qk-head-dim", 128, "--qk-pos-emb-head-dim", 64, "--v-head-dim", 128, "--kv-lora-rank", 128)
    return models.flags(pattern, *sizes, *latent, *more, head=128, hidden=128)


HEALTHY = {
    "loaded, with a vision tower to carry": ("--model", MODELS / "qwen3_5_vl"),
    "loaded, with routers in MTP": ("--model", MODELS / "deepseek_v3_mtp", "--bf16"),
    "loaded, with an indexer, hashed experts and streams": ("--model", MODELS / "deepseek_v4"),
    "loaded, under LoRA": ("--model", MODELS / "qwen3_next", "--lora-rank", 4, "--bf16"),
    "a checkpoint": ("--load", DATA / "checkpoint_v1/run", "--fp16"),
    "fresh weights that go out in bf16": ("--model", MODELS / "nemotron_h_moe/config.json", "--fp32"),
    "gains that an export centres anew": family("llama with biases and zero-centred gains", "--bf16"),
    "dropout, Muon and recomputation": models.flags(
        "MK+E/*E", *SMALL, *DROPOUT, "--optimizer", "muon", "--recompute-granularity", "full", "--fp16"
    ),
    "LoRA on fresh weights": models.flags("GE", *SMALL, "--lora-rank", 2),
    "Megatron's defaults, whose key bias has no gradient": GPT_2,
    "few learned positions": (*GPT_2, "--seq-length", 8),
}


def check(braid, *flags):
    run = braid("check", *flags, "--json", status=None)
    assert run.stdout, run.stderr
    result = json.loads(run.stdout)
    assert run.returncode == (0 if result["passed"] else 1)
    for stage in result["stages"]:
        print(f"{stage['stage']}, {stage['seconds']:.1f} s: {stage['model']}")
        for row in stage["checks"]:
            print(*(row[key] for key in ("passed", "check", "measure", "error", "limit", "where")), sep=" | ")
    return result


def rows_of(result):
    return [row for stage in result["stages"] for row in stage["checks"]]


def assert_passes(braid, *flags):
    """No limit may be so wide that a gradient of the wrong sign, or a score a nat off, would pass."""
    result = check(braid, *flags)
    assert [row for row in rows_of(result) if not row["passed"]] == []
    assert result["passed"] and {row["check"] for row in rows_of(result)} >= CLAIMS
    assert all(row["limit"] <= 0.4 for row in rows_of(result) if "median" in row["measure"])
    return result


@pytest.mark.parametrize("case", HEALTHY)
def test_a_healthy_model_passes(braid, device, case):
    result = assert_passes(braid, *QUICK, *HEALTHY[case], "--device", device)
    assert result["stages"][0]["model"] == "the whole model"


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
@pytest.mark.parametrize("pattern", ["G-*-", "KE+E/+E", "M*", "CH"])
def test_real_head_sizes_pass(braid, device, pattern, precision):
    if device == "cpu":
        pytest.skip("only a GPU has other kernels for these sizes")
    model = real_heads(pattern, *((*COMPRESSED, "--dsa-indexer-head-dim", 128) if "C" in pattern else ()))
    assert_passes(braid, *model, "--threads", 1, "--seq-length", 300, "--device", device, precision)


def test_routers_that_nearly_tie_raise_no_alarm(braid, device, tmp_path):
    """All of a router's rows are the same but for their last bits, so that rounding decides every choice."""
    checkpoint = models.fresh_weights(braid, tmp_path, models.flags("*E/*E", *SMALL))
    models.edit_weights(checkpoint, lambda name, rows: rows[0] + 1e-6 * rows if "router" in name else None)
    assert_passes(braid, "--model", checkpoint, *QUICK, "--device", device, "--fp32")


def test_a_slice_has_each_kind_of_layer_and_its_own_weights(braid, tmp_path):
    """A window of 4,096 is beyond the reference's documents, so it takes a slice. The weight that is not a number lies
    in the first layer with a window, and so shows whether the slice was given that layer's weights."""
    windows = ("--window-size", "4095,0", "--window-attn-by-block", "--window-attn-skip-freq", "[0,0,1,1]")
    checkpoint = models.fresh_weights(braid, tmp_path, models.flags("*E*E*E*-", *SMALL, *windows))
    flags = ("--model", checkpoint, *QUICK, "--device", "cpu")
    stage = assert_passes(braid, *flags)["stages"][1]
    assert stage["model"].endswith("parameters: *E*E*-, window-size 48,0") and "model's own" in stage["weights"]

    for layer, spoils_the_slice in [(2, False), (4, True)]:
        weights = read_tensors(checkpoint)
        name = f"decoder.layers.{layer}.self_attention.linear_proj.weight"
        spoilt = weights[name].values().copy()
        spoilt[-1, -1] = np.nan if spoils_the_slice else 1e30
        write_tensors(checkpoint / "model.safetensors", weights | {name: Stored.of(spoilt)})
        gradients = check(braid, *flags)["stages"][1]
        assert all(row["passed"] for row in gradients["checks"]) != spoils_the_slice
        write_tensors(checkpoint / "model.safetensors", weights)


def test_a_failure_is_in_the_table_and_the_exit_status(braid, tmp_path):
    checkpoint = models.fresh_weights(braid, tmp_path, models.flags("*-"))
    models.edit_weights(checkpoint, lambda name, _: np.inf if name == "decoder.final_norm.weight" else None)
    result = braid("check", "--model", checkpoint, *QUICK, status=1)
    assert "FAIL  the kernels equal the reference" in result.stdout and "checks failed" in result.stderr


def test_a_runs_flags_are_taken_and_nothing_is_left_behind(braid, tmp_path):
    (scratch := tmp_path / "scratch").mkdir()
    models.fresh_weights(braid, tmp_path / "run", models.flags("G-"))
    before = models.files_of(tmp_path)
    outputs = ("--save", tmp_path / "run", "--metrics-file", tmp_path / "m.jsonl", "--tensorboard-dir", tmp_path / "tb")
    run = ("--data-path", tmp_path / "absent.jsonl", "--train-iters", 10**6, "--tensor-model-parallel-size", 2)
    environment = {"TMPDIR": scratch, "XDG_CACHE_HOME": tmp_path / "cache", "HOME": tmp_path / "home"}
    result = braid("check", *models.flags("G-"), *QUICK, *outputs, *run, env=environment)
    assert "weights: the model's own" in result.stdout and "checks passed" in result.stdout
    assert "--tensor-model-parallel-size is not checked" in result.stderr
    braid("check", *models.flags("-"), *QUICK, "--save", tmp_path / "new", env=environment)
    assert models.files_of(tmp_path) == before and not any(scratch.iterdir()) and not (tmp_path / "new").exists()


def test_ctrl_c_removes_the_temporary_folder(braid, tmp_path):
    command = ("check", *models.flags("G-"), "--threads", 1, "--seq-length", 1100, "--device", "cpu")
    with started(braid, *command, env={"TMPDIR": str(tmp_path)}, stdout=subprocess.PIPE) as run:
        wait_for(run, lambda: any(tmp_path.iterdir()))
        run.send_signal(signal.SIGINT)
        assert "passed" not in run.communicate()[0]
    assert run.returncode > 0 and not any(tmp_path.iterdir())


def test_refusals(braid, tmp_path):
    assert "no model is given" in braid.refused("check")
    assert "learned positions" in braid.refused("check", *GPT_2, "--seq-length", 4)
    checkpoint = models.fresh_weights(braid, tmp_path, models.flags("*-"))
    tensors = read_tensors(checkpoint)
    del tensors["decoder.final_norm.weight"]
    write_tensors(checkpoint / "model.safetensors", tensors)
    assert "has no tensor decoder.final_norm.weight" in braid.refused("check", "--model", checkpoint)


def test_a_launcher_is_refused(braid):
    assert "does not check a layout" in braid.refused("check", *models.flags("*-"), ranks=2)
