"""Adapters beside PEFT: braid's load there, PEFT's load here, and both give the same scores and gradients."""

import numpy as np
import pytest
import torch
from files import DATA, Stored, read_json, read_tensors, read_values, write_lines, write_tensors
from models import documents, gradients, score, train
from peft import LoraConfig, PeftModel, get_peft_model, get_peft_model_state_dict
from torch_scores import logprobs_of
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText

DOCUMENTS = documents([21, 5])
STEPS = ("--mock-data", "--seq-length", 16, "--global-batch-size", 2, "--train-iters", 2, "--eval-iters", 0)
STEPS += ("--device", "cpu", "--threads", 1)
RUN = (*STEPS, "--lr", 0.02, "--lora-rank", 3, "--lora-alpha", 5)


def load(path):
    loader = AutoModelForImageTextToText if "vision_config" in read_json(path / "config.json") else AutoModelForCausalLM
    return loader.from_pretrained(path, dtype=torch.float32, attn_implementation="eager").eval()


def peer_logprobs(model):
    return torch.cat([logprobs_of(model, document) for document in DOCUMENTS])


def own_logprobs(braid, folder, model):
    return np.concatenate(score(braid, folder, ("--model", model, "--device", "cpu", "--threads", 1), DOCUMENTS)[0])


def assert_same_scores_and_gradients(braid, folder, adapter, peer):
    """Returns the scores."""
    found, own_gradients = gradients(braid, folder, ("--model", adapter, "--device", "cpu", "--threads", 1), DOCUMENTS)
    expected = peer_logprobs(peer)
    assert np.concatenate(found) == pytest.approx(expected.detach().numpy(), abs=2e-4)
    (-expected.sum()).backward()
    all_gradients = {k: torch.zeros_like(p) if p.grad is None else p.grad for k, p in peer.named_parameters()}
    peer_gradients = get_peft_model_state_dict(peer, all_gradients, save_embedding_layers=False)

    def by_path(tensors):
        return {name[max(name.find("layers."), name.find("lm_head"), 0) :]: value for name, value in tensors.items()}

    own_gradients, peer_gradients = by_path(own_gradients), by_path(peer_gradients)
    assert own_gradients.keys() == peer_gradients.keys()
    for name, values in peer_gradients.items():
        assert own_gradients[name] == pytest.approx(values.numpy(), abs=1e-3 * values.abs().max().item() + 1e-5), name
    return np.concatenate(found)


@pytest.mark.parametrize(
    "family, targets",
    [
        ("llama", "all-linear"),
        ("qwen3", "q_proj v_proj lm_head"),  # sections of a fused projection, and the head
        ("qwen3_5", "all-linear"),  # q_proj holds the gates, head by head
        ("qwen3_5_vl", "all-linear"),  # under a wrapper, with MTP, which transformers lacks
        ("qwen3_next", "all-linear gate"),  # interleaved recurrent projections, experts and routers
        ("qwen3_moe", "up_proj"),  # half of the experts' first matrix
        ("qwen3_moe", "linear_fc2 linear_k"),  # Megatron's names; the experts' second matrix alone
        ("qwen3_5_moe", "all-linear"),
        ("mamba2", "all-linear"),
        ("nemotron_h_moe", "all-linear"),  # ungated experts in a latent space
        ("deepseek_v3", "shared_experts.down_proj kv_b_proj"),  # PEFT must not take the routed down_proj too
        ("deepseek_v3_mtp", "all-linear"),
        ("deepseek_v4", "all-linear"),  # renamed on loading, with a block-diagonal map
        ("kimi_linear", "all-linear"),
        ("mimo_v2_flash", "*.layers.1.*"),
    ],
)
def test_an_adapter_loads_in_peft_and_gives_braids_scores(braid, tmp_path, family, targets):
    base, run = DATA / "models" / family, tmp_path / "run"
    train(braid, run, "--model", base, *RUN, "--target-modules", *targets.split())
    peer = PeftModel.from_pretrained(load(base), run / "adapter", is_trainable=True).eval()
    adapted = assert_same_scores_and_gradients(braid, tmp_path, run / "adapter", peer)
    assert np.abs(adapted - own_logprobs(braid, tmp_path, base)).max() > 0.01
    if all(tensor.dtype == "F32" for tensor in read_tensors(base).values()):
        with torch.no_grad():
            assert peer_logprobs(load(run / "hf")).numpy() == pytest.approx(adapted, abs=3e-4)


def random_adapter(base, folder, **settings):
    torch.manual_seed(0)
    peer = get_peft_model(load(base), LoraConfig(r=2, lora_alpha=3, task_type="CAUSAL_LM", **settings)).eval()
    for name, parameter in peer.named_parameters():
        if "lora_B" in name:
            torch.nn.init.normal_(parameter, std=0.1)
    peer.save_pretrained(folder)
    return peer


@pytest.mark.parametrize(
    "family, settings",
    [
        ("llama", {"target_modules": ["k_proj", "up_proj", "lm_head"], "use_rslora": True}),  # it saves the head too
        ("qwen3", {"target_modules": "all-linear", "rank_pattern": {"o_proj": 5}, "alpha_pattern": {r"1\..*_proj": 7}}),
        ("qwen3_next", {"target_modules": "all-linear"}),  # PEFT doubles the rank of gate_up_proj
        ("qwen3_5_vl", {"target_modules": ["in_proj_qkv", "in_proj_a", "q_proj"]}),
        ("nemotron_h_moe", {"target_modules": ["in_proj"], "target_parameters": ["experts.up_proj"]}),
        ("kimi_linear", {"target_modules": ["f_b_proj", "down_proj"], "target_parameters": ["experts.down_proj"]}),
    ],
)
def test_pefts_own_adapter_is_a_model(braid, tmp_path, family, settings):
    peer = random_adapter(DATA / "models" / family, tmp_path / "adapter", **settings)
    assert_same_scores_and_gradients(braid, tmp_path, tmp_path / "adapter", peer)


def test_an_adapter_with_a_module_for_each_expert_trains_on(braid, tmp_path):
    """PEFT wrote this form before transformers stacked the experts, and converts it on loading."""
    base, old, run = DATA / "models" / "qwen3_moe", tmp_path / "old", tmp_path / "run"
    generator, tensors = np.random.default_rng(0), {}
    for name, weight in read_values(base).items():
        if ".experts." in name:
            stem = "base_model.model." + name.removesuffix("weight")
            tensors[stem + "lora_A.weight"] = generator.normal(0, 0.2, (2, weight.shape[1]))
            tensors[stem + "lora_B.weight"] = generator.normal(0, 0.2, (weight.shape[0], 2))
    old.mkdir()
    write_tensors(old / "adapter_model.safetensors", {name: Stored.of(values) for name, values in tensors.items()})
    config = {"peft_type": "LORA", "r": 2, "lora_alpha": 3, "target_modules": ["gate_proj", "up_proj", "down_proj"]}
    write_lines(old / "adapter_config.json", [config | {"base_model_name_or_path": str(base)}])
    with torch.no_grad():
        expected = peer_logprobs(PeftModel.from_pretrained(load(base), old))
    assert own_logprobs(braid, tmp_path, old) == pytest.approx(expected.numpy(), abs=2e-4)

    train(braid, run, "--model", old, *STEPS, "--lr", 0.02)
    assert read_json(run / "adapter" / "adapter_config.json")["r"] == 4
    peer = PeftModel.from_pretrained(load(base), run / "adapter", is_trainable=True).eval()
    assert_same_scores_and_gradients(braid, tmp_path, run / "adapter", peer)
