"""The published shapes, at full size and as examples/ scales them."""

import pytest
from conftest import ROOT
from files import DATA, read_json
from models import train


@pytest.mark.parametrize(("preset", "billions"), [("qwen3-next", 81.3), ("nemotron-3-nano", 31.6)])
def test_a_preset_has_the_released_size(braid, preset, billions):
    assert braid.plan("--preset", preset)["parameters"] / 1e9 == pytest.approx(billions, abs=0.05)


def test_ling_has_the_tensors_and_flops_of_megatrons_recipe(braid):
    (case,) = [case for case in read_json(DATA / "flops.json") if case["flags"][1].startswith("K-")]
    router = ("--moe-router-score-function", "sigmoid", "--moe-router-enable-expert-bias")
    own = braid.plan("--preset", "ling-v3-tiny")
    assert own["flops_per_step"] == case["flops_per_step"]
    assert own["tensors"] == braid.plan(*case["flags"], *router)["tensors"]


@pytest.mark.parametrize(
    ("name", "model_type"),
    [("ling-v3-tiny", "bailing_hybrid"), ("qwen3-next", "qwen3_next"), ("nemotron-3-nano", "nemotron_h")],
)
def test_an_example_learns_and_exports_as_its_family(braid, device, tmp_path, name, model_type):
    run = ("--data-path", ROOT / "LICENSE", "--seq-length", 32, "--train-iters", 10, "--eval-iters", 0)
    steps = train(braid, tmp_path, ROOT / "examples" / f"{name}.yaml", *run, "--device", device)
    assert steps[-1]["lm_loss"] < steps[0]["lm_loss"] - 1
    assert read_json(tmp_path / "hf" / "config.json")["model_type"] == model_type


@pytest.mark.parametrize(
    ("name", "parameters"),
    [
        ("cpu-small", pytest.approx(20.5e6, abs=0.05e6)),
        ("qwen3.5-0.8b", pytest.approx(0.75e9, abs=5e6)),
        ("qwen3-next-slice", pytest.approx(2.38e9, abs=5e6)),
        ("nemotron-nano-slice", pytest.approx(1.86e9, abs=5e6)),
        ("ling-tiny-slice", pytest.approx(2.73e9, abs=5e6)),
    ],
)
def test_the_benchmarks_models_have_their_sizes_in_pytorch(braid, name, parameters):
    assert braid.plan("--model", ROOT / "bench" / "configs" / name / "config.json")["parameters"] == parameters
