"""Models made from flags, trained a little and exported, beside transformers."""

import math
import shutil

import pytest
import torch
from conftest import ROOT
from family_models import FAMILY_MODELS, SHORT_RUN, train_family_model
from files import DATA, read_json, read_tensors, write_lines, write_tensors
from models import documents, train
from torch_scores import assert_braid_scores_as
from transformers import CONFIG_MAPPING, AutoConfig, AutoModelForCausalLM

DOCUMENTS = documents([70, 5])
KNOWN = [name for name, (model_type, _, _) in FAMILY_MODELS.items() if model_type in CONFIG_MAPPING]


def assert_same_scores(braid, folder, model, export):
    peer, report = AutoModelForCausalLM.from_pretrained(
        export, dtype=torch.float32, attn_implementation="eager", output_loading_info=True
    )
    assert not report["missing_keys"] and not report["mismatched_keys"]
    assert_braid_scores_as(peer.eval(), braid, folder, ("--model", model, "--device", "cpu"), DOCUMENTS)


@pytest.mark.parametrize("name", KNOWN)
def test_an_export_gives_braids_scores(braid, tmp_path, name):
    checkpoint, export = train_family_model(braid, tmp_path / "run", name)
    assert read_json(export / "config.json")["model_type"] == FAMILY_MODELS[name][0]
    assert_same_scores(braid, tmp_path, checkpoint, export)


def test_an_export_of_qwen3_5_moe_gives_braids_scores(braid, tmp_path):
    """From flags this shape is a qwen3_next, so it starts from its config."""
    config = read_json(DATA / "models" / "qwen3_5_moe" / "config.json") | {"mtp_num_hidden_layers": 1}
    config = write_lines(tmp_path / "config.json", [config | {"initializer_range": 0.15}])
    train(braid, tmp_path / "run", "--model", config, *SHORT_RUN)
    assert_same_scores(braid, tmp_path, tmp_path / "run" / "iter_0000002", tmp_path / "run" / "hf")


def test_mimo_without_its_mtp_is_qwen2(braid, tmp_path):
    checkpoint, export = train_family_model(braid, tmp_path / "run", "mimo")
    write_lines(export / "config.json", [read_json(export / "config.json") | {"model_type": "qwen2"}])
    write_tensors(export / "model.safetensors", {k: v for k, v in read_tensors(export).items() if "mtp" not in k})
    assert_same_scores(braid, tmp_path, checkpoint, export)


@pytest.mark.parametrize(
    "rope",
    [
        {"mscale": 0.5},  # ignored without the other
        {"mscale_all_dim": 0.5},  # scales the softmax, but is not in the magnitude
        {"mscale": 1.5, "mscale_all_dim": 0.5, "attention_factor": 1.1},
    ],
)
def test_latent_attention_reads_yarn_as_transformers_does(braid, tmp_path, rope):
    folder = shutil.copytree(DATA / "models" / "deepseek_v3", tmp_path / "model")
    config = read_json(folder / "config.json")
    config["rope_parameters"] = {k: v for k, v in config["rope_parameters"].items() if "mscale" not in k} | rope
    write_lines(folder / "config.json", [config])
    assert_same_scores(braid, tmp_path, folder, folder)


def count_parameters(config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(config).num_parameters()


def test_the_qwen3_next_preset_has_the_released_size(braid):
    """transformers' defaults are the released model's, and it builds no MTP."""
    plan = braid.plan("--preset", "qwen3-next")
    decoder = [tensor["shape"] for tensor in plan["tensors"] if not tensor["name"].startswith("mtp.")]
    assert sum(map(math.prod, decoder)) == count_parameters(AutoConfig.for_model("qwen3_next"))


@pytest.mark.parametrize("path", sorted(ROOT.glob("bench/configs/*/config.json")), ids=lambda path: path.parent.name)
def test_plan_counts_transformers_parameters(braid, path):
    plan = braid.plan("--model", path)
    assert plan["parameters"] == count_parameters(AutoConfig.from_pretrained(path))
