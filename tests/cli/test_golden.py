"""Every model in tests/data/models against the float64 numbers that transformers gave for it."""

import numpy as np
import pytest
from files import (
    DATA,
    assert_gradients_match,
    read_json,
    read_lines,
    read_tensors,
    read_values,
    whole_norm,
    write_documents,
    write_lines,
)

MODELS = sorted(path.name for path in (DATA / "models").iterdir() if path.is_dir())


def routes_of(document):
    """[token][layer][k], from a fixture's {layer: [token][k]}."""
    by_layer = document.get("experts", {})
    return [list(token) for token in zip(*(by_layer[layer] for layer in sorted(by_layer, key=int)), strict=True)]


class Golden:
    def __init__(self, name, folder):
        self.path = DATA / "models" / name
        self.expected = read_json(self.path / "expected.json")
        self.documents = read_json(self.path / "batch.json")["documents"]
        self.data = write_documents(folder / "batch.jsonl", self.documents)
        self.gradients = read_values(self.path / "grads.safetensors")
        self.logprobs = np.concatenate([document["logprobs"] for document in self.expected["documents"]])
        self.routes = [routes_of(document) for document in self.expected["documents"]]
        self.has_experts = any(self.routes)
        self.folder = folder

    def replay_routes(self):
        pairs = zip(self.documents, self.routes, strict=True)
        write_lines(self.data, [{"input_ids": ids, "routed_experts": routes} for ids, routes in pairs])

    def score(self, braid, *flags):
        grads = self.folder / "grads.safetensors"
        *lines, summary = braid.json_lines(
            "score", "--model", self.path, "--data-path", self.data, "--grads", grads, *flags
        )
        return np.concatenate([line["logprobs"] for line in lines]), summary, read_values(grads)


@pytest.fixture(params=MODELS)
def golden(request, tmp_path):
    return Golden(request.param, tmp_path)


def test_fp32_scores_and_gradients(braid, device, golden):
    logprobs, summary, gradients = golden.score(braid, "--device", device, "--fp32")
    assert np.abs(logprobs - golden.logprobs).max() <= 2e-4
    assert summary["tokens"] == golden.expected["predicted_tokens"]
    assert summary["loss"] == pytest.approx(golden.expected["loss"], abs=1e-5)
    assert summary["grad_norm"] == pytest.approx(golden.expected["grad_norm"], rel=5e-5)
    assert_gradients_match(gradients, golden.gradients)


def test_fp32_chosen_experts(braid, device, golden):
    flags = ("--model", golden.path, "--data-path", golden.data, "--device", device, "--fp32")
    *lines, _ = braid.json_lines("score", *flags, "--return-routed-experts")
    for line, ids, routes in zip(lines, golden.documents, golden.routes, strict=True):
        assert np.sort(line["routed_experts"]).tolist() == (routes or [[]] * len(ids))


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_16_bit_scores_and_gradients(braid, device, golden, precision):
    """Rounding flips some choices of experts, so those of float64 are replayed."""
    if golden.has_experts:
        golden.replay_routes()
    logprobs, summary, gradients = golden.score(braid, "--device", device, precision)
    oracle = golden.expected["bf16_replayed_vs_fp64" if golden.has_experts else "bf16_vs_fp64"]
    difference = {name: gradients[name] - values for name, values in golden.gradients.items()}
    assert np.abs(logprobs - golden.logprobs).mean() <= 2 * oracle["logprob_mean_abs"]
    assert np.abs(logprobs - golden.logprobs).max() <= 1.0
    assert summary["loss"] == pytest.approx(golden.expected["loss"], abs=0.02)
    assert whole_norm(difference) / whole_norm(golden.gradients) <= 2 * oracle["grad_rel_l2"]


def test_five_adamw_steps(braid, device, golden):
    adamw = golden.expected["adamw"]
    metrics = golden.folder / "metrics.jsonl"
    braid(
        *("train", "--model", golden.path, "--data-path", golden.data, "--sft", "--device", device, "--fp32"),
        *("--train-iters", 5, "--lr", adamw["lr"], "--lr-decay-style", "constant", "--clip-grad", 0),
        *("--adam-beta1", adamw["betas"][0], "--adam-beta2", adamw["betas"][1], "--adam-eps", adamw["eps"]),
        *("--weight-decay", adamw["weight_decay"], "--moe-router-bias-update-rate", 0, "--metrics-file", metrics),
    )
    steps = read_lines(metrics)
    assert [step["lm_loss"] for step in steps] == pytest.approx(adamw["losses"], abs=3e-4)
    assert [step["grad_norm"] for step in steps] == pytest.approx(adamw["grad_norms"], rel=1e-3)


def test_greedy_generation_agrees_with_scoring(braid, device, golden):
    model = ("--model", golden.path, "--device", device, "--fp32")
    flags = ("--temperature", 0, "--max-new-tokens", 70, "--ignore-eos", "--max-batch-size", 2, "--json")
    answers = braid.json_lines("generate", *model, "--data-path", golden.data, *flags)
    assert [answer["input_ids"] for answer in answers] == golden.documents
    whole = write_documents(golden.folder / "whole.jsonl", [a["input_ids"] + a["output_ids"] for a in answers])
    for answer, line in zip(answers, braid.json_lines("score", *model, "--data-path", whole), strict=False):
        assert answer["logprobs"] == pytest.approx(line["logprobs"][-70:], abs=2e-4)


def test_goes_out_with_the_same_names_and_bits(braid, golden):
    """P13: tensors that braid does not train, a vision tower among them, are there too."""
    output = golden.folder / "out"
    braid("convert", "--model", golden.path, "--output", output, "--to", "hf")
    assert read_tensors(output) == read_tensors(golden.path)
    assert read_json(output / "config.json") == read_json(golden.path / "config.json")
