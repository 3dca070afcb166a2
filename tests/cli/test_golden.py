"""Every model in tests/data/models against the float64 numbers that transformers or Megatron gave for it."""

import numpy as np
import pytest
from files import (
    DATA,
    assert_gradients_match,
    read_json,
    read_tensors,
    read_values,
    whole_norm,
    write_documents,
    write_lines,
)
from models import assert_decoding_matches_scoring, train_unsaved

MODELS = sorted(path.name for path in (DATA / "models").iterdir() if path.is_dir())
WITH_MTP = [name for name in MODELS if "mtp_loss" in read_json(DATA / "models" / name / "expected.json")]
HUGGING_FACE = [name for name in MODELS if (DATA / "models" / name / "config.json").exists()]


def routes_of(document):
    """[token][layer][k], from a fixture's {layer: [token][k]}."""
    by_layer = document.get("experts", {})
    return [list(token) for token in zip(*(by_layer[layer] for layer in sorted(by_layer, key=int)), strict=True)]


class Golden:
    """A Hugging Face directory, or one file under Megatron's names beside its flags."""

    def __init__(self, name, folder):
        self.path = DATA / "models" / name
        self.model = ("--model", self.path)
        if name not in HUGGING_FACE:
            self.model = ("--model", self.path / "model.safetensors", *(self.path / "flags.txt").read_text().split())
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
        *lines, summary = braid.json_lines("score", *self.model, "--data-path", self.data, "--grads", grads, *flags)
        return np.concatenate([line["logprobs"] for line in lines]), summary, read_values(grads)

    def train(self, braid, device, steps, *flags):
        """The oracle's AdamW, with the routers' biases fixed."""
        adamw = self.expected["adamw"]
        run = (
            *(*self.model, "--data-path", self.data, "--sft", "--device", device, "--fp32"),
            *("--train-iters", steps, "--lr", adamw["lr"], "--lr-decay-style", "constant", "--clip-grad", 0),
            *("--adam-beta1", adamw["betas"][0], "--adam-beta2", adamw["betas"][1], "--adam-eps", adamw["eps"]),
            *("--weight-decay", adamw["weight_decay"], "--moe-router-bias-update-rate", 0),
        )
        return train_unsaved(braid, self.folder, *run, *flags)


@pytest.fixture(params=MODELS)
def golden(request, tmp_path):
    return Golden(request.param, tmp_path)


def test_fp32_scores_and_gradients(braid, device, golden):
    logprobs, summary, gradients = golden.score(braid, "--device", device, "--fp32")
    assert np.abs(logprobs - golden.logprobs).max() <= 2e-4
    assert summary["tokens"] == golden.expected["predicted_tokens"]
    assert summary["loss"] == pytest.approx(golden.expected["loss"], abs=1e-5)
    assert summary["grad_norm"] == pytest.approx(golden.expected["grad_norm"], rel=5e-5)
    assert summary.get("mtp_loss", []) == pytest.approx(golden.expected.get("mtp_loss", []), abs=1e-5)
    assert_gradients_match(gradients, golden.gradients)


def test_fp32_chosen_experts(braid, device, golden):
    flags = (*golden.model, "--data-path", golden.data, "--device", device, "--fp32")
    *lines, _ = braid.json_lines("score", *flags, "--return-routed-experts")
    for line, ids, routes in zip(lines, golden.documents, golden.routes, strict=True):
        assert np.sort(line["routed_experts"]).tolist() == (routes or [[]] * len(ids))


@pytest.mark.parametrize("precision", ["--bf16", "--fp16"])
def test_16_bit_scores_and_gradients(braid, device, golden, precision):
    """Rounding flips some choices of experts, so those of float64 are replayed."""
    if golden.has_experts:
        golden.replay_routes()
    logprobs, summary, gradients = golden.score(braid, "--device", device, precision)
    errors = golden.expected
    if "bf16_vs_fp64" not in errors:  # Ling's oracle never ran in bf16
        errors = read_json(DATA / "models" / "kimi_linear" / "expected.json")
    oracle = errors["bf16_replayed_vs_fp64" if golden.has_experts else "bf16_vs_fp64"]
    difference = {name: gradients[name] - values for name, values in golden.gradients.items()}
    assert np.abs(logprobs - golden.logprobs).mean() <= 2 * oracle["logprob_mean_abs"]
    assert np.abs(logprobs - golden.logprobs).max() <= 1.0
    assert summary["loss"] == pytest.approx(golden.expected["loss"], abs=0.02)
    assert whole_norm(difference) / whole_norm(golden.gradients) <= 2 * oracle["grad_rel_l2"]


def test_five_adamw_steps(braid, device, golden):
    adamw = golden.expected["adamw"]
    steps = golden.train(braid, device, 5, *([] if "mtp_losses" in adamw else ["--mtp-num-layers", 0]))
    mtp_losses = [loss for step in steps for loss in step.get("mtp_loss", [])]
    assert mtp_losses == pytest.approx(np.ravel(adamw.get("mtp_losses", [])).tolist(), abs=3e-4)
    assert [step["lm_loss"] for step in steps] == pytest.approx(adamw["losses"], abs=3e-4)
    assert [step["grad_norm"] for step in steps] == pytest.approx(adamw["grad_norms"], rel=1e-3)


@pytest.mark.parametrize("name", WITH_MTP)
def test_a_step_with_mtp_has_the_gradient_of_the_total_loss(braid, device, tmp_path, name):
    golden = Golden(name, tmp_path)
    (step,) = golden.train(braid, device, 1, "--mtp-loss-scaling-factor", golden.expected["mtp_loss_scaling_factor"])
    assert step["lm_loss"] == pytest.approx(golden.expected["loss"], abs=1e-5)
    assert step["mtp_loss"] == pytest.approx(golden.expected["mtp_loss"], abs=1e-5)
    assert step["grad_norm"] == pytest.approx(golden.expected["total_grad_norm"], rel=5e-5)


def test_every_total_gradient_is_megatrons(braid, device, tmp_path):
    """After one step, Adam's first moment is (1 - beta1) times the gradient."""
    golden = Golden("ling", tmp_path)
    golden.train(braid, device, 1, "--save", tmp_path / "run")
    moments = read_values(tmp_path / "run" / "iter_0000001" / "first_moment.safetensors")
    expected = {}
    for stored, values in read_values(golden.path / "total_grads.safetensors").items():
        name = stored.replace("mtp_model_layer", "transformer_layer").replace("experts.experts.", "experts.")
        stacked = "experts.experts." in stored
        expected |= {f"{name}{expert}": own for expert, own in enumerate(values)} if stacked else {name: values}
    share = 1 - golden.expected["adamw"]["betas"][0]
    assert_gradients_match({name: values / share for name, values in moments.items()}, expected)


def test_greedy_generation_agrees_with_scoring(braid, device, golden):
    model = (*golden.model, "--device", device, "--fp32")
    greedy = ("--temperature", 0, "--max-batch-size", 2)
    answers = assert_decoding_matches_scoring(braid, golden.folder, model, golden.documents, 70, *greedy)
    assert [answer["input_ids"] for answer in answers] == golden.documents


@pytest.mark.parametrize("name", HUGGING_FACE)
def test_goes_out_with_the_same_names_and_bits(braid, tmp_path, name):
    """Tensors that braid does not train, a vision tower among them, are there too."""
    golden, output = Golden(name, tmp_path), tmp_path / "out"
    braid("convert", "--model", golden.path, "--output", output, "--to", "hf")
    assert read_tensors(output) == read_tensors(golden.path)
    assert read_json(output / "config.json") == read_json(golden.path / "config.json")
