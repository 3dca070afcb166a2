"""Low-rank adapters, against the merged model, which runs none of their code."""

import shutil

import numpy as np
import pytest
from chats import write_tokenizer
from files import DATA, Stored, read_json, read_lines, read_tensors, read_values, write_lines, write_tensors
from models import documents, files_of, flags, fresh_weights, gradients, score, train

DOCUMENTS = documents([37, 5])
EXPERTS = ("--num-experts", 4, "--moe-router-topk", 2, "--moe-ffn-hidden-size", 24)
ROUTED = (*EXPERTS, "--moe-router-score-function", "sigmoid", "--moe-router-enable-expert-bias")
HYBRID = flags("M*EGK+-/*E", *ROUTED, "--moe-shared-expert-intermediate-size", 16)
ADAPTER_FILE = "adapter_model.safetensors"


def run_flags(device="cpu", steps=2):
    batches = ("--mock-data", "--seq-length", 32, "--global-batch-size", 2, "--train-iters", steps, "--eval-iters", 0)
    return (*batches, "--lr", 0.02, "--device", device, "--threads", 1)


def logprobs(braid, folder, model, *more):
    return np.concatenate(score(braid, folder, ("--model", model, "--threads", 1), DOCUMENTS, *more)[0])


@pytest.fixture(scope="module")
def base(braid, tmp_path_factory):
    """A model of no family, with every kind of linear map."""
    return fresh_weights(braid, tmp_path_factory.mktemp("base"), HYBRID, "--untie-embeddings-and-output-weights")


@pytest.fixture(scope="module")
def adapted(braid, base, tmp_path_factory):
    run = tmp_path_factory.mktemp("adapted")
    train(braid, run, "--model", base, *run_flags(), "--lora-rank", 4)
    return run


@pytest.mark.parametrize(
    "target, changed",
    [
        ("k_proj", "linear_qkv"),  # one section of a fused projection
        ("linear_qkv", "linear_qkv"),
        ("mixer.in_proj", "mixer.in_proj"),
        ("self_attention.out_proj", "self_attention.out_proj"),
        ("kv_b_proj", "linear_kv_up_proj"),
        ("experts.gate_proj", "mlp.experts.linear_fc1"),  # half of each expert's matrix
        ("*.experts.linear_fc2", "mlp.experts.linear_fc2"),
        ("shared_experts.linear_fc1_up", "shared_experts.linear_fc1"),
        ("router", "router"),
        ("lm_head", "output_layer"),
    ],
)
def test_each_adapter_takes_effect_and_merges(braid, base, tmp_path, device, target, changed):
    run, exact = tmp_path / "run", ("--device", device, "--fp32")
    train(braid, run, "--model", base, *run_flags(device), "--lora-rank", 3, "--target-modules", target)
    found = logprobs(braid, tmp_path, run / "adapter", *exact)
    assert np.abs(found - logprobs(braid, tmp_path, base, *exact)).max() > 0.01
    braid("convert", "--model", run / "adapter", "--output", tmp_path / "merged")
    assert found == pytest.approx(logprobs(braid, tmp_path, tmp_path / "merged", *exact), abs=2e-4)
    before, after = read_tensors(base), read_tensors(tmp_path / "merged")
    assert before.keys() == after.keys()
    assert {name for name in before if before[name] != after[name]} <= {name for name in before if changed in name}


def test_gradients_follow_from_the_merged_models(braid, tmp_path, device):
    """With G the gradient of W + s B A, that of A is s B^T G, and that of B is s G A^T."""
    run, merged, scale = tmp_path / "run", tmp_path / "merged", 16 / 8
    model = flags("*E", *EXPERTS, "--add-mlp-bias", "--untie-embeddings-and-output-weights", head=64, hidden=64)
    train(braid, run, *model, *run_flags(), "--lora-rank", 8, "--target-modules", "o_proj,experts,lm_head")
    braid("convert", "--model", run / "adapter", "--output", merged)
    whole = gradients(braid, tmp_path, ("--model", merged, "--device", "cpu"), DOCUMENTS)[1]
    factors = read_values(run / "adapter" / ADAPTER_FILE)
    weights = {
        "decoder.layers.0.self_attention.o_proj": ["decoder.layers.0.self_attention.linear_proj.weight"],
        "decoder.layers.1.mlp.experts.base_layer": [
            f"decoder.layers.1.mlp.experts.linear_fc1.weight{e}" for e in "0123"
        ],
        "decoder.layers.1.mlp.experts": [f"decoder.layers.1.mlp.experts.linear_fc2.weight{e}" for e in "0123"],
        "lm_head": ["output_layer.weight"],
    }
    scoring = ("score", "--model", merged, "--data-path", tmp_path / "score.jsonl", "--device", "cpu")
    routes = [line["routed_experts"] for line in braid.json_lines(*scoring, "--return-routed-experts")[:-1]]
    replayed = [{"input_ids": ids, "routed_experts": own} for ids, own in zip(DOCUMENTS, routes, strict=True)]
    data = write_lines(tmp_path / "replayed.jsonl", replayed)
    scoring = ("score", "--model", run / "adapter", "--data-path", data, "--device", device)
    for precision, tolerance in (("--fp32", 2e-4), ("--bf16", 0.1)):
        summary = braid.json_lines(*scoring, precision, "--grads", tmp_path / "found")[-1]
        found = {name: values * summary["tokens"] for name, values in read_values(tmp_path / "found").items()}
        assert len(found) == 2 * len(weights)
        for module, names in weights.items():
            key_a, key_b = (f"base_model.model.{module}.lora_{factor}.weight" for factor in "AB")
            g = np.stack([whole[name] for name in names])
            a, b = factors[key_a].reshape(len(g), 8, -1), factors[key_b].reshape(-1, 8, len(g))
            for key, product in ((key_a, np.einsum("ore,eoi->eri", b, g)), (key_b, np.einsum("eoi,eri->ore", g, a))):
                expected = scale * product.reshape(found[key].shape)
                assert np.linalg.norm(found[key] - expected) <= tolerance * np.linalg.norm(expected), key


@pytest.mark.parametrize("more", [(), ("--bf16", "--optimizer", "muon", "--recompute-granularity", "full")])
def test_a_run_resumes_bit_for_bit_from_what_trains(braid, base, tmp_path, device, more):
    run = ("--model", base, *run_flags(device, steps=4), "--lora-rank", 4, *more)
    train(braid, tmp_path / "whole", *run)
    train(braid, tmp_path / "parts", *run, "--exit-interval", 2)
    train(braid, tmp_path / "parts", *run)
    for part in ("iter_0000004", "adapter", "hf"):
        assert files_of(tmp_path / "parts" / part) == files_of(tmp_path / "whole" / part)
    stored = [
        name for file in (tmp_path / "whole" / "iter_0000004").glob("*.safetensors") for name in read_tensors(file)
    ]
    assert stored and all("lora_" in name for name in stored)


def test_recomputation_changes_no_bit(braid, base, adapted, tmp_path):
    train(braid, tmp_path, "--model", base, *run_flags(), "--lora-rank", 4, "--recompute-granularity", "full")
    assert files_of(tmp_path / "adapter") == files_of(adapted / "adapter")


def test_all_linear_changes_the_projections_alone(base, adapted):
    before, after = read_tensors(base), read_tensors(adapted / "hf")
    outside = ("word_embeddings", "output_layer", "router")
    projections = {n for n, t in before.items() if len(t.shape) == 2 and not any(word in n for word in outside)}
    assert {name for name in before if before[name] != after[name]} == projections
    assert any(name.startswith("mtp.") for name in projections) and any("expert_bias" in name for name in before)


def test_decoding_has_the_adapters(braid, adapted, tmp_path, device):
    prompts = write_lines(tmp_path / "prompts.jsonl", [{"input_ids": ids} for ids in DOCUMENTS])
    common = ("--data-path", prompts, "--json", "--temperature", 0, "--max-new-tokens", 6, "--device", device, "--fp32")
    own, merged = (braid.json_lines("generate", "--model", adapted / name, *common) for name in ("adapter", "hf"))
    for found, expected in zip(own, merged, strict=True):
        assert found["output_ids"] == expected["output_ids"]
        assert found["logprobs"] == pytest.approx(expected["logprobs"], abs=2e-4)


def test_an_export_keeps_every_frozen_bit_at_any_precision(braid, tmp_path):
    model = DATA / "models" / "qwen3_next"
    train(braid, tmp_path, "--model", model, *run_flags(), "--bf16", "--lora-rank", 2, "--target-modules", "v_proj")
    before, after = read_tensors(model), read_tensors(tmp_path / "hf")
    assert before.keys() == after.keys()
    assert {name for name in before if before[name] != after[name]} == {name for name in before if "v_proj" in name}


def test_an_adapter_on_fresh_weights_is_a_model(braid, tmp_path):
    config = read_json(DATA / "models" / "deepseek_v3_mtp" / "config.json") | {"dtype": "float32"}
    run, model = tmp_path / "run", write_lines(tmp_path / "config.json", [config])
    for source in (flags("G-"), ("--model", model, "--init-method-std", 0.1)):
        shutil.rmtree(run, ignore_errors=True)
        train(braid, run, *source, *run_flags(), "--seed", 7, "--lora-rank", 2)
        expected = score(braid, tmp_path, ("--model", run / "hf"), DOCUMENTS)[1]
        for adapter in (run, run / "adapter"):
            found = score(braid, tmp_path, ("--model", adapter), DOCUMENTS)[1]
            assert found["loss"] == pytest.approx(expected["loss"], abs=1e-5)
            assert found.get("mtp_loss") == pytest.approx(expected.get("mtp_loss"), abs=1e-5)


def test_the_default_rate_is_that_of_adapters(braid, base, tmp_path):
    run = ("--mock-data", "--seq-length", 8, "--train-iters", 1, "--eval-iters", 0, "--lora-rank", 1)
    assert train(braid, tmp_path, "--model", base, *run)[0]["learning_rate"] == pytest.approx(1e-4)


def test_frozen_weights_take_no_more_than_their_own_memory(braid):
    model = ("--preset", "nemotron-3-nano", "--device", "cpu", "--seq-length", 64, "--micro-batch-size", 1)
    plan = braid.plan(*model, "--lora-rank", 8, "--target-modules", "q_proj")
    assert plan["trainable_parameters"] == 6 * 8 * (2688 + 32 * 128)
    assert plan["peak_memory_bytes"] < 4.05 * plan["parameters"]


def test_an_adapter_finds_a_base_that_moved(braid, base, adapted, tmp_path):
    adapter = shutil.copytree(adapted / "adapter", tmp_path / "adapter")
    config = read_json(adapter / "adapter_config.json")
    write_lines(adapter / "adapter_config.json", [config | {"base_model_name_or_path": str(tmp_path / "gone")}])
    assert "--base-model" in braid.refused("generate", "--model", adapter, "--prompt", "a")
    expected = logprobs(braid, tmp_path, adapted / "adapter")
    assert np.array_equal(logprobs(braid, tmp_path, adapter, "--base-model", base), expected)


def test_a_damaged_base_is_refused_under_an_adapter_with_its_own_tokenizer(braid, tmp_path):
    tokenizer = ("--tokenizer-model", write_tokenizer(tmp_path / "tokenizer"))
    base = fresh_weights(braid, tmp_path / "base", flags("*-"), *tokenizer)
    train(braid, tmp_path / "run", "--model", base, *tokenizer, *run_flags(), "--lora-rank", 2)
    assert (tmp_path / "run/adapter/tokenizer.json").exists()
    weights = bytearray((base / "model.safetensors").read_bytes())
    weights[-9] ^= 1
    (base / "model.safetensors").write_bytes(weights)
    assert f"{base} is damaged" in braid.refused("generate", "--model", tmp_path / "run/adapter", "--prompt", "a")


def test_a_stored_run_of_the_first_format_resumes(braid, tmp_path):
    run = shutil.copytree(DATA / "lora_checkpoint_v1", tmp_path / "run")
    expected = read_lines(run / "expected.jsonl")
    lines = train(braid, run, *flags("*E", *EXPERTS, hidden=16, head=8), *run_flags(steps=3), "--lora-rank", 1)
    assert [line["lm_loss"] for line in lines] == pytest.approx([line["lm_loss"] for line in expected[1:]], abs=1e-4)


@pytest.mark.parametrize(
    "more, words",
    [
        (("--lora-rank", 2, "--target-modules", "q_proj", "qq_proj"), "qq_proj names no linear map"),
        (("--lora-rank", 2, "--target-modules", "conv1d"), "conv1d names no linear map"),
        (("--lora-rank", 2, "--target-modules", "q_proj", "--exclude-modules", "q_proj"), "nothing to adapt"),
        (("--lora-rank", 2, "--qk-clip"), "--qk-clip"),
        (("--lora-rank", 2, "--lora-dropout", 0.1), "--lora-dropout"),
        (("--lora-alpha", 8), "--lora-alpha needs --lora-rank"),
        (("--base-model", "elsewhere"), "--base-model"),
    ],
)
def test_flags_that_cannot_be_honoured_are_refused(braid, base, more, words):
    assert words in braid.refused("train", "--model", base, *run_flags(), *more)


def test_another_runs_adapters_are_refused(braid, base, adapted):
    assert "--lora-rank contradicts" in braid.refused("train", "--model", adapted, *run_flags(), "--lora-rank", 2)
    again = ("train", "--model", base, *run_flags(), "--save", adapted)
    assert "--lora-rank was 4" in braid.refused(*again, "--lora-rank", 2)
    assert "from a run with --lora-rank" in braid.refused(*again, "--override-opt-param-scheduler")


def first_b(tensors):
    return next(name for name in tensors if "lora_B" in name)


@pytest.mark.parametrize(
    "config, change, words",
    [
        ({"use_dora": True}, dict, "use_dora"),
        ({"peft_type": "IA3"}, dict, "peft_type is IA3"),
        ({"init_lora_weights": "pissa_niter_4"}, dict, "changes the base"),
        ({"lora_alpha": "many"}, dict, "lora_alpha"),
        ({}, lambda t: {name: v for name, v in t.items() if name != first_b(t)}, "has no lora_B"),
        ({}, lambda t: t | {first_b(t): Stored.of(np.zeros((3, 4)))}, "of the shape [3, 4]"),
        ({}, lambda t: t | {"model.embed_tokens.lora_embedding_A": Stored.of(np.zeros((4, 256)))}, "lora_embedding_A"),
        ({}, lambda t: t | {"lm_head.base_layer.weight": Stored.of(np.ones((256, 32)))}, "lm_head.base_layer"),
        ({}, lambda t: {}, "no tensor for any linear map"),
    ],
)
def test_an_adapter_that_braid_cannot_follow_is_refused(braid, adapted, tmp_path, config, change, words):
    adapter = shutil.copytree(adapted / "adapter", tmp_path / "adapter")
    write_lines(adapter / "adapter_config.json", [read_json(adapter / "adapter_config.json") | config])
    write_tensors(adapter / ADAPTER_FILE, change(read_tensors(adapter / ADAPTER_FILE)))
    assert words in braid.refused("generate", "--model", adapter, "--prompt", "a")
