"""DeepSeek-V4 beside transformers, in shapes unlike the golden model's."""

import models
import pytest
import torch
from files import read_json
from torch_scores import assert_braid_scores_as
from transformers import AutoModelForCausalLM, DeepseekV4Config

FAMILY_FLAGS = (
    *("--preset", "modern", "--enable-hyper-connections", "--q-lora-rank", 24, "--activation-func-clamp-value", 10),
    *("--moe-router-score-function", "sqrtsoftplus", "--moe-router-enable-expert-bias"),
    *("--moe-ffn-hidden-size", 16, "--moe-shared-expert-intermediate-size", 16),
)


def assert_same_scores(braid, device, folder, model):
    flags = ("--model", folder, "--device", device, "--fp32")
    assert_braid_scores_as(model, braid, folder.parent, flags, models.documents([90, 2, 37]))


def test_a_model_that_transformers_saved(braid, device, tmp_path):
    """With the default kinds of blocks, three streams, odd ratios and a tied head."""
    config = DeepseekV4Config(
        **{"vocab_size": 256, "hidden_size": 40, "num_hidden_layers": 5, "tie_word_embeddings": True},
        **{"num_attention_heads": 3, "head_dim": 24, "q_lora_rank": 20, "o_groups": 3, "o_lora_rank": 6},
        **{"index_n_heads": 24, "index_head_dim": 12, "index_topk": 4, "sliding_window": 5},
        **{"n_routed_experts": 6, "num_experts_per_tok": 3, "moe_intermediate_size": 10, "hc_mult": 3},
        compress_rates={"compressed_sparse_attention": 3, "heavily_compressed_attention": 11},
        hc_sinkhorn_iters=2,
        partial_rotary_factor=0.25,
    )
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").eval()
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(256, 6).argsort()[:, :3])
        else:
            tensor.add_(0.2 * torch.randn_like(tensor))
    model.save_pretrained(tmp_path / "model")
    assert_same_scores(braid, device, tmp_path / "model", model)


@pytest.mark.parametrize(
    ("pattern", "more"),
    [("WE", ()), ("WECEHE", ("--rotary-scaling-factor", 4, "--moe-n-hash-layers", 2)), ("HE", ("--rope-type", "rope"))],
)
def test_a_model_made_from_flags(braid, device, tmp_path, pattern, more):
    shape = ("--hidden-size", 32, "--csa-window-size", 9, "--dsa-indexer-n-heads", 24, "--dsa-indexer-topk", 5)
    flags = (*FAMILY_FLAGS, *shape, "--hybrid-layer-pattern", pattern, "--init-method-std", 0.1, *more)
    models.fresh_weights(braid, tmp_path / "run", flags)
    folder = tmp_path / "run/hf"
    assert read_json(folder / "config.json")["model_type"] == "deepseek_v4"
    assert_same_scores(braid, device, folder, AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval())
